"""Any read of an MXTensor gives what it gives on the oracle's values, and a write lands or raises."""

import contextlib
import logging
import random

import oracle
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from oracle import assert_identical

from mx_tensor import MXTensor, has_nan, on_fallback, to_mx

FORMATS = ["mxfp8_e4m3", "mxfp6_e2m3", "mxfp4"]


def index(t, *values):
    return torch.tensor(values, device=t.device)


# All take a matrix of 6 rows, and at least 100 columns.
PACKED_VIEWS = {
    "t": lambda t: t.t(),
    "mT": lambda t: t.mT,
    "rows": lambda t: t[1:5:2],
    "whole blocks": lambda t: t[:, 32:96],
    "to the end": lambda t: t[:, 64:],
    "narrow": lambda t: t.narrow(1, 32, 32),
    "transposed blocks": lambda t: t.T[32:64, 1:],
    "row": lambda t: t[-1],
    "split rows": lambda t: t.view(2, 3, -1).permute(2, 0, 1),
    "merged rows": lambda t: t.view(2, 3, -1).flatten(0, 1),
    "split blocks": lambda t: t[:, :96].unflatten(1, (3, 32)),
    "movedim": lambda t: t[:, None].movedim(2, 0).squeeze(),
    "expand": lambda t: t[None].expand(2, -1, -1),
    "split": lambda t: t.split(64, 1)[1],
    "chunk": lambda t: t.chunk(3)[2],
    "tensor_split": lambda t: t.tensor_split([32, 96], 1)[1],
    "unbind rows": lambda t: t.unbind()[4],
    "strided box": lambda t: t.as_strided((32, 2), (1, t.shape[1]), t.shape[1] + 32),
    "detach": lambda t: t.detach(),
    "data": lambda t: t.data,
}
PACKED_COPIES = {
    "no blocks": lambda t: t[:, 64:32],
    "t.contiguous": lambda t: t.t().contiguous(),
    "clone": lambda t: t[2:].clone(),
    "reshape of permuted rows": lambda t: t.view(2, 3, -1).transpose(0, 1).reshape(6, -1),
    "flatten of whole blocks": lambda t: t[:, :96].flatten(),
    "half": lambda t: t.half(),
    "cpu": lambda t: t.cpu(),
    "cat of rows": lambda t: torch.cat([t, t[1:3]]),
    "cat of blocks": lambda t: torch.cat([t[:, 32:64], t], -1),
    "stack": lambda t: torch.stack([t, t, t], 1),
    "stack after the blocks": lambda t: torch.stack([t[:3], t[3:]], -1),
    "index_select": lambda t: t.index_select(0, index(t, 5, 0, 5)),
    "index_select of columns": lambda t: t.t().index_select(-1, index(t, 2)),
    "indexed rows": lambda t: t[index(t, [1, -2], [0, 0])],
    "listed columns": lambda t: t.t()[:, [4, 1]],
}
LAZY_VIEWS = {
    "across rows": lambda t: t[:, :100].view(6, 20, 5),
    "across blocks": lambda t: t[:, 5:40],
    "start of a block": lambda t: t[:, :40].t()[3:],
    "column": lambda t: t[2:, 7],
    "one value": lambda t: t[2, 7],
    "expanded, then cut": lambda t: t.expand(2, -1, -1)[..., 3::2],
    "unbind": lambda t: t.unbind(1)[4],
    "strided across rows": lambda t: t.as_strided((2, 50), (100, 1), 70),
    "diagonal": lambda t: t.diagonal(),
    "unfold": lambda t: t.unfold(1, 10, 7),
}
NO_DEQUANTIZING = {
    "embedding": lambda t: F.embedding(index(t, [5, 0]), t),
    "zeros_like": lambda t: torch.zeros_like(t.t()),
    "full_like": lambda t: torch.full_like(t, 3, dtype=torch.int32),
    "new_ones": lambda t: t.new_ones(2, 3),
    "plain copy_": lambda t: torch.empty(t.shape, device=t.device).copy_(t),
}
FALLBACKS = {
    "reshape": lambda t: t.t().reshape(-1) + 0,
    "add": lambda t: t.t() + 1,
    "subtracted from": lambda t: 1 - t,
    "two MX operands": lambda t: t[:3] * t[3:],
    "added to a plain tensor": lambda t: torch.ones(t.shape, device=t.device).add_(t),
    "pow": lambda t: t**2,
    "abs": abs,
    "comparison": lambda t: t > 0,
    "where": lambda t: torch.where(t > 0, t, -t),
    "clamp": lambda t: t.clamp(-1, 1),
    "masked_fill": lambda t: t.masked_fill(t < 0, 9),
    "mask": lambda t: t[t > 1],
    "sum": lambda t: t.sum(1),
    "mean": lambda t: t.mean(),
    "std": lambda t: t.std(0),
    "norm": lambda t: t.norm(dim=1),
    "max": lambda t: t.max(1).values,
    "argmax": lambda t: t.argmax(0),
    "topk": lambda t: t.topk(3).values,
    "sort": lambda t: t.sort().values,
    "cumsum": lambda t: t.cumsum(0),
    "unique": lambda t: t.unique(),
    "nonzero": lambda t: t.nonzero(),
    "isnan": lambda t: t.isnan(),
    "softmax": lambda t: t.softmax(-1),
    "gelu": F.gelu,
    "layer_norm": lambda t: F.layer_norm(t, t.shape[1:], t[0], t[1]),
    "batch_norm": lambda t: F.batch_norm(t, t[0], t[1].abs()),
    "interpolate": lambda t: F.interpolate(t[None, None], scale_factor=2),
    "times a sparse matrix": lambda t: F.linear(torch.eye(2, t.shape[1], device=t.device).to_sparse(), t),
    "conv1d": lambda t: F.conv1d(torch.ones(1, 1, 200, device=t.device), t[:, None]),
    "attention": lambda t: F.scaled_dot_product_attention(t[None], t[None], t[None]),
    "cat with a plain tensor": lambda t: torch.cat([t, torch.ones(t.shape, device=t.device)]),
    "cat across blocks": lambda t: torch.cat([t[:, :40], t], 1),
    "index_select across blocks": lambda t: t.index_select(1, index(t, 3, 70)),
    "two indices": lambda t: t[index(t, 1, 2), index(t, 3, 70)],
    "gather": lambda t: t.gather(1, index(t, [3, 70])),
    "flip": lambda t: t.flip(1),
    "roll": lambda t: t.roll(3, 1),
    "repeat": lambda t: t.repeat(2, 2),
    "pad": lambda t: F.pad(t, (1, 2)),
    "tril": lambda t: t.tril(),
    "outer": lambda t: torch.outer(t[0], t[1]),
    "int": lambda t: t.int(),
    "float8": lambda t: t.to(torch.float8_e5m2).float(),
    "item": lambda t: torch.tensor([t[1, 2].item(), float(t[0, 0]), bool(t[3, 3])]),
}


def dense(t):
    return t.dequantize() if isinstance(t, MXTensor) else t


def pair(shape, fmt, device="cpu", axis=-1):
    x = torch.randn(shape)
    want = oracle.round_trip(x.movedim(axis, -1), fmt).movedim(-1, axis)
    return to_mx(x.to(device), fmt, axis=axis), want.to(device).clone(memory_format=torch.contiguous_format)


def strides(t):
    """Those of axes of one element mean nothing."""
    return [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1 and t.numel()]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("length", [100, 128])
@pytest.mark.parametrize("fmt", FORMATS)
def test_a_table_of_reads(fmt, length, mode, device):
    t, values = pair((6, length), fmt, device)
    for name, read in (PACKED_VIEWS | PACKED_COPIES | LAZY_VIEWS | NO_DEQUANTIZING | FALLBACKS).items():
        with mode(), on_fallback("allow" if name in FALLBACKS else "raise"):
            got, want = read(t), read(values)
        assert_identical(dense(got), want)
        assert strides(got) == strides(want), name
        if name in PACKED_VIEWS | PACKED_COPIES:
            assert got.scale.ndim == got.qdata.ndim == got.ndim, name
        if name in PACKED_VIEWS | LAZY_VIEWS:
            assert got._data.untyped_storage() is t._data.untyped_storage(), name
        if name in FALLBACKS:
            with mode(), on_fallback("raise"), pytest.raises(RuntimeError, match="no packed form"):
                read(t)


COPYING_STEPS = {"contiguous", "clone", "double", "stack", "cat", "index_select", "index"}


def random_step(generator, t, may_copy):
    """A view or a copy that suits a tensor of this shape, as a name and a function."""
    dim = generator.randrange(t.ndim) if t.ndim else 0
    size, other = (t.shape[dim], generator.randrange(t.ndim)) if t.ndim else (0, 0)
    start, stop = sorted(generator.choice([0, 32, 64, size, generator.randint(0, size)]) for _ in range(2))
    cut = (*[slice(None)] * dim, slice(start, max(stop, start + 1), generator.choice([1, 1, 1, 2])))
    order, factor = generator.sample(range(t.ndim), t.ndim), generator.choice([2, 3, 32])
    picks = [generator.randrange(max(size, 1)) for _ in range(2)]
    steps = {
        "unsqueeze": lambda t: t.unsqueeze(dim),
        "squeeze": lambda t: t.squeeze(),
        "permute": lambda t: t.permute(order),
        "expand": lambda t: t.expand(2, *t.shape),
        "flatten": lambda t: t.reshape(-1),
        "contiguous": lambda t: t.contiguous(),
        "clone": lambda t: t.clone(),
        "double": lambda t: t.double(),
        "stack": lambda t: torch.stack([t, t], dim),
    }
    if size:
        steps |= {
            "slice": lambda t: t[cut],
            "transpose": lambda t: t.transpose(dim, other),
            "select": lambda t: t.select(dim, picks[0]),
            "merge": lambda t: t.flatten(min(dim, other), max(dim, other)),
            "chunk": lambda t: t.chunk(2, dim)[-1],
            "cat": lambda t: torch.cat([t, t[cut]], dim),
            "index_select": lambda t: t.index_select(dim, index(t, *picks)),
            "index": lambda t: t[(*cut[:-1], index(t, picks))],
        }
    if size and size % factor == 0:
        steps["unflatten"] = lambda t: t.unflatten(dim, (-1, factor))
    return generator.choice([step for step in steps.items() if may_copy or step[0] not in COPYING_STEPS])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("fmt", FORMATS)
def test_random_chains(fmt, mode, device):
    generator, packed, reached_base = random.Random(f"{fmt}{mode.__name__}"), 0, 0
    for chain in range(120):
        shape = [generator.choice([1, 2, 3, 6]) for _ in range(generator.randint(1, 3))]
        axis = generator.randrange(len(shape))
        shape[axis] = generator.choice([1, 7, 32, 70, 96, 128])
        bases = got, want = pair(shape, fmt, device, axis)
        history = [shape, axis]
        with mode():
            for _ in range(5):
                name, step = random_step(generator, want, may_copy=chain % 2)
                got, want, history = step(got), step(want), [*history, name]
                assert torch.equal(dense(got), want), history
                assert (got.dtype, strides(got)) == (want.dtype, strides(want)), history
            assert not has_nan(got)
            packed += isinstance(got, MXTensor) and got._spec.window is None
            if want.ndim and want.numel():
                vector = torch.randn(want.shape[-1], dtype=want.dtype, device=device)
                torch.testing.assert_close(got @ vector, want @ vector, rtol=1e-4, atol=1e-4)
            # A write reaches the base exactly where it would in torch, or it raises and changes nothing.
            with contextlib.suppress(RuntimeError):
                got.zero_()
                want.zero_()
                reached_base += want.untyped_storage() is bases[1].untyped_storage()
        assert torch.equal(dense(got), want), history
        assert torch.equal(dense(bases[0]), bases[1]), history
    assert packed > 20
    assert reached_base > 5


def test_writes_land():
    t = to_mx(torch.ones(4, 64))
    clone, window, version = t.clone(), t[:, 5:], t._version
    t[1:, 32:] = torch.full((32,), 3.0)
    t[0] = 2
    t.view(-1)[224:] = to_mx(torch.full((32,), 4.0), "mxfp4")
    t[1:3].copy_(t[2:])  # overlapping
    assert t[:, ::32].tolist() == window[:, 26:28].tolist() == [[2, 2], [1, 3], [1, 4], [1, 4]]
    assert clone.eq(1).all()
    assert t._version > version


def test_writes_that_would_be_rounded_away_or_cut_blocks_raise():
    t = to_mx(torch.ones(4, 64))
    for write in (
        lambda: t.add_(1),
        lambda: t.data.mul_(2),
        lambda: t[:, 5:].copy_(torch.ones(59)),
        lambda: t[:, 3].zero_(),
        lambda: t.__setitem__((0, 0), 5),
        lambda: t.__setitem__(t > 0, 5),
        lambda: t.__setitem__([0, 2], 5),
        lambda: torch.add(t, 1, out=t),
        lambda: torch._foreach_add_([t], 1),
        lambda: torch.nn.init.normal_(t),
        lambda: F.batch_norm(torch.randn(8, 64), t[0], t[1], training=True),
        lambda: torch.empty(0).set_(t),
    ):
        with pytest.raises(RuntimeError, match="write"):
            write()
    assert t.eq(1).all()


def test_a_fallback_can_be_logged_or_refused(caplog):
    t = to_mx(torch.ones(2, 64))
    with caplog.at_level(logging.WARNING, "mx_tensor"):
        t.sum()
        with on_fallback("log"):
            t.t().dequantize()
            t.abs()
            with on_fallback("raise"), pytest.raises(RuntimeError) as error:
                torch.ones(3, 2) @ t
        t.sum()
    with pytest.raises(ValueError) as typo:
        on_fallback("warn")
    assert_expected_inline(
        "\n".join([*caplog.messages, str(error.value), str(typo.value)]),
        """\
aten.abs.default has no packed form for MXTensor(mxfp8_e4m3, shape=(2, 64), dtype=torch.float32, device='cpu', axis=1, block_size=32), so it dequantizes the whole tensor
aten.mm.default has no packed form for MXTensor(mxfp8_e4m3, shape=(2, 64), dtype=torch.float32, device='cpu', axis=1, block_size=32); pass t.dequantize() to it, or use on_fallback("allow")
on_fallback takes "allow", "log" or "raise", not 'warn'""",
    )


@pytest.mark.parametrize(
    ("source", "target"), [(torch.float64, torch.float32), (torch.float32, torch.bfloat16), (torch.float32, torch.half)]
)
def test_a_copy_saturates_what_the_dtype_cannot_hold(source, target):
    values = torch.ones(3, 32, dtype=source)
    values[:, 0] = torch.tensor([torch.finfo(source).max, torch.finfo(source).min, torch.inf], dtype=source)
    got = to_mx(torch.zeros(3, 32, dtype=target), rounding="rceil").copy_(values).dequantize()
    assert got[:2, 0].tolist() == [torch.finfo(target).max, torch.finfo(target).min]
    assert got[:2].isfinite().all() and got[2].isnan().all()

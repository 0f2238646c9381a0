"""What every op on an NVFP4 tensor must keep: its tensor scale, and an activation scale if it has one."""

import copy
import io
import itertools
from pathlib import Path

import oracle
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from nvfp4_layers import as_activations, calibrated, with_uneven_rows
from oracle import assert_identical

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, on_fallback, quantize_, to_mx

FIXTURES = Path(__file__).parents[1] / "fixtures"
WHOLE_BLOCKS = {
    "rows": lambda t: t[1:, ::2],
    "columns": lambda t: t[..., 16:48],
    "no columns": lambda t: t[..., 16:16],
    "expert": lambda t: t[2],
    "transpose": lambda t: t.mT,
    "copy of a transpose": lambda t: t.permute(2, 0, 1).contiguous(),
    "all rows": lambda t: t.view(-1, 64),
    "heads": lambda t: t.view(3, 6, 2, 32),
    "expand": lambda t: t[:, :1].expand(2, 3, 5, 64),
    "gather": lambda t: t[torch.tensor([2, 0, 2])],
    "cat of rows": lambda t: torch.cat([t[0], t[2]]),
    "stack": lambda t: torch.stack([t[2], t[0]]),
    "split and joined": lambda t: torch.cat(t.split(16, 2)[::-1], 2),
    "deepcopy": lambda t: copy.deepcopy(t),
}
ACROSS_BLOCKS = {
    "flat": lambda t: t.view(-1),
    "longer rows": lambda t: t.view(3, 3, 128),
    "shorter rows": lambda t: t.view(-1, 48),
    "part of a block": lambda t: t[..., 3:20],
    "cat of columns": lambda t: torch.cat([t[0], t[1]], 1),
}


def values(t):
    return t.dequantize() if isinstance(t, MXTensor) else t


@pytest.mark.parametrize("name", WHOLE_BLOCKS | ACROSS_BLOCKS)
def test_views_and_joins_have_the_dense_values(name, device):
    t, op = with_uneven_rows(3, 6, 64, device=device), (WHOLE_BLOCKS | ACROSS_BLOCKS)[name]
    with on_fallback("raise" if name in WHOLE_BLOCKS else "allow"):
        got = op(t)
    assert_identical(values(got), op(t.dequantize()))
    assert (isinstance(got, MXTensor) and got._spec.window is None) == (name in WHOLE_BLOCKS)


def test_the_tensor_scale_has_a_value_for_each_row_only_where_rows_differ():
    a, b = (to_mx(torch.full((2, 16), 2688.0 * scale), "nvfp4") for scale in (1, 3))
    assert torch.cat([a, a]).tensor_scale.tolist() == 1
    assert torch.cat([a, b]).tensor_scale.tolist() == [[1], [1], [3], [3]]
    assert torch.stack([a, b]).tensor_scale.tolist() == [[[1]], [[3]]]
    assert to_mx(torch.empty(4, 2, 16, device="meta"), "nvfp4").tensor_scale.shape == (4, 1, 1)


def test_an_embedding_looks_up_packed_rows():
    table, tokens = with_uneven_rows(9, 40), torch.tensor([[8, 0], [3, 3]])
    with on_fallback("raise"):
        assert_identical(F.embedding(tokens, table), table.dequantize()[tokens])


def test_a_write_to_whole_rows_gives_them_their_own_tensor_scale(device):
    t, new = to_mx(torch.randn(6, 64, device=device), "nvfp4"), 100 * torch.randn(2, 64, device=device)
    want = t.dequantize()
    t[2:4], want[2:4] = new, oracle.nvfp4_round_trip(new)
    assert_identical(t.dequantize(), want)
    assert_identical(t.copy_(new[0]).dequantize(), oracle.nvfp4_round_trip(new[:1]).expand(6, 64))


@pytest.mark.parametrize("view", [lambda t: t[:, 16:32], lambda t: t.view(6, 4, 16)[:, 1], lambda t: t.T[16:32].T])
def test_a_write_to_some_columns_leaves_the_others_as_they_are(view):
    t, new = to_mx(torch.randn(6, 64), "nvfp4"), torch.randn(6, 16) / 10
    want = t.dequantize()
    want[:, 16:32] = oracle.nvfp4_round_trip(new, t.tensor_scale)
    view(t).copy_(new)
    view(t).copy_(view(t.clone()))
    with pytest.raises(RuntimeError, match="another tensor scale"):
        view(t).copy_(to_mx(new, "nvfp4"))
    with pytest.raises(RuntimeError, match="too large for the tensor scale that this view shares"):
        view(t).fill_(100)
    assert_identical(t.dequantize(), want)
    assert view(t).clone().fill_(2688).dequantize().unique().tolist() == [2688]


def test_an_activation_scale_survives_writes_and_is_never_mixed_or_dropped_unsaid():
    first, second = (calibrated(to_mx(torch.randn(4, 32), "nvfp4"), scale) for scale in (0.25, 0.5))
    first.copy_(torch.randn(4, 32))
    first.data = torch.randn(4, 32)
    assert first._activation_scale.unique().tolist() == [0.25]
    assert torch.stack([first, second])._activation_scale[:, 0, 0].tolist() == [0.25, 0.5]
    with pytest.raises(RuntimeError, match="no packed form"), on_fallback("raise"):
        torch.cat([first, second])
    with pytest.raises(RuntimeError, match="cannot cast activations"):
        F.linear(torch.ones(2, 32), torch.stack([first, second]).flatten(0, 1))
    with pytest.raises(RuntimeError, match="join them outside the compiled function"):
        torch.compile(lambda w: torch.cat([w, w]), fullgraph=True, backend="aot_eager")(first)
    for target, source in itertools.permutations([as_activations(to_mx(torch.randn(4, 32), "nvfp4")), second]):
        with pytest.warns(UserWarning, match="only one of these two weights has a calibrated"):
            target.copy_(source)
    emptied = torch.empty_like(first.to("meta"), device="cpu").copy_(torch.ones(4, 32))
    assert F.linear(torch.ones(2, 32), emptied).isnan().all()
    assert_expected_inline(
        repr(first),
        """MXTensor(nvfp4, shape=(4, 32), dtype=torch.float32, device='cpu', axis=1, block_size=16, activation=nvfp4/calibrated)""",
    )


@pytest.mark.parametrize("kind", ["weights", "per token", "calibrated"])
def test_compiled_and_exported_layers_and_their_gradients(kind, device):
    torch.compiler.reset()
    layer, weight = torch.nn.Linear(64, 24, device=device), with_uneven_rows(24, 64, device=device)
    weight = {"weights": weight, "per token": as_activations(weight), "calibrated": calibrated(weight, 1e-3)}[kind]
    layer.weight, x = torch.nn.Parameter(weight, False), torch.randn(2, 3, 64, device=device, requires_grad=True)
    want, grad = layer(x), torch.randn(2, 3, 24, device=device)
    exported = torch.export.export(layer, (x,))
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    checkpointed = lambda x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)  # noqa: E731
    for run in (layer, compiled, checkpointed, exported.module(), exported.run_decompositions().module()):
        assert_identical(got := run(x), want)
        oracle.assert_matmul(torch.autograd.grad(got, x, grad)[0], grad.double() @ weight.dequantize(torch.float64))


def test_a_compiled_cast_has_the_same_bits(device):
    def cast(x):
        t = to_mx(x, "nvfp4")
        return t.dequantize(), t[1:, 16:].dequantize(), t.tensor_scale.amax()

    x = torch.randn(5, 48, device=device)
    for pair in zip(torch.compile(cast, fullgraph=True)(x), cast(x), strict=True):
        assert_identical(*pair)


def saved_tensors():
    """What the fixtures of version 2 hold."""
    x = torch.arange(2 * 4 * 40).view(2, 4, 40).float().remainder(23) - 9
    x[1] *= 16
    stack, uneven = to_mx(x, "nvfp4"), torch.cat([to_mx(matrix, "nvfp4") for matrix in x])
    uneven._tensor_scale[0] = -192.0
    return {
        "matrix": to_mx(x[0].T.bfloat16(), "nvfp4", axis=0),
        "uneven": uneven,
        "stack": calibrated(stack, [0.25, -3.0]),
        "mixed": as_activations(to_mx(x[0], "mxfp4")),
    }


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for name, t in want.items():
        assert repr(got[name]) == repr(t) and got[name]._spec == t._spec
        got[name]._parts.map(lambda *pair: assert_identical(*pair) or pair[0], t._parts)


def test_files_of_version_2_open():
    assert_same_tensors(torch.load(FIXTURES / "tensors_v2.pt"), saved_tensors())
    assert_same_tensors(safetensors.torch.load_file(FIXTURES / "save_file_v2.safetensors"), saved_tensors())


def test_the_default_dtype_does_not_reach_the_tensor_scale():
    torch.set_default_dtype(torch.bfloat16)
    try:
        loaded = torch.load(FIXTURES / "tensors_v2.pt")
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_tensors(loaded, saved_tensors())


def test_pickles_and_files_keep_every_part():
    tensors = saved_tensors()
    assert_same_tensors(safetensors.torch.load(safetensors.torch.save(tensors)), tensors)
    tensors |= {"columns": tensors["uneven"][:, 16:], "window": tensors["uneven"][:, 3:]}
    torch.save(tensors, file := io.BytesIO())
    assert_same_tensors(torch.load(io.BytesIO(file.getvalue())), tensors)


@pytest.mark.parametrize(
    ("fields", "version"), [({}, 1), ({"weight": "nvfp4"}, 2), ({"weight": "mxfp4", "activation": "nvfp4"}, 2)]
)
def test_only_what_needs_version_2_has_it(fields, version, tmp_path):
    layer, twin, x = torch.nn.Linear(64, 8), torch.nn.Linear(64, 8), torch.randn(3, 64)
    quantize_(layer, MXInferenceConfig(**fields))
    mx_tensor.save(layer, tmp_path / "layer.safetensors")
    mx_tensor.load(twin, tmp_path / "layer.safetensors")
    assert_identical(twin(x), layer(x))
    with safetensors.safe_open(tmp_path / "layer.safetensors", "pt") as file:
        assert file.metadata()["mx_tensor"].startswith(f'{{"version": {version},')
    assert layer.weight.__reduce_ex__(2)[1][0]["version"] == version

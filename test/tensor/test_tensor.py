import io
from pathlib import Path

import oracle
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from layers import quantized
from oracle import assert_identical

from mx_tensor import Format, MXTensor, Rounding, to_mx

MATMULS = {
    "linear": lambda x, w: F.linear(x, w, x[0, :8]),
    "linear of a vector": lambda x, w: F.linear(x[0], w),
    "linear of a token slice": lambda x, w: F.linear(x.view(2, 3, 70)[:, 1:], w, x[0, :8]),
    "mm": lambda x, w: torch.mm(x, w.t()),
    "weight on the left": lambda x, w: w @ x.T,
    "weight on the left of a batch": lambda x, w: w @ x.view(2, 3, 70).mT,
    "mv": lambda x, w: w @ x[0],
    "matmul of a token slice": lambda x, w: x.view(2, 3, 70)[:, 1:] @ w.T,
    "bmm": lambda x, w: torch.bmm(x.view(2, 3, 70), w.view(2, 4, 70).mT),
    "einsum": lambda x, w: torch.einsum("mk,nk->mn", x, w),
    "addmm": lambda x, w: torch.addmm(x[:, :8], x, w.t(), alpha=3, beta=-0.5),
    "addmm without its addend": lambda x, w: torch.addmm(x[0, :8] * torch.nan, x, w.t(), beta=0),
    "addmm in place": lambda x, w: x[:, :8].clone().addmm_(x, w.t()),
    "mm into out": lambda x, w: torch.mm(x, w.t(), out=x.new_empty(6, 8)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MATMULS)
def test_products_quantize_the_other_operand(name, mode, device):
    weight = quantized(torch.randn(8, 70), None, device, weight="mxfp6", activation="mxfp4").weight
    x = torch.randn(6, 70)
    rounded = oracle.round_trip(x, "mxfp4", "rceil")
    x[:, :8] = rounded[:, :8]  # These columns double as addends, which are not quantized.
    with mode():
        got = MATMULS[name](x.to(device), weight)
    oracle.assert_matmul(
        got, MATMULS[name](oracle.round_trip(x, "mxfp4", "rceil").double(), weight.dequantize().cpu().double())
    )


@pytest.mark.parametrize("rows", [4, 600])
def test_products_of_two_mx_tensors_and_across_blocks(rows, device):
    a, b = (to_mx(torch.randn(n, 96, device=device).half(), fmt) for n, fmt in ((rows, "mxfp8"), (96, "mxfp4")))
    for matmul in (F.linear, torch.mm, lambda a, b: a[:, 3:50] @ b[:, 3:50].T):
        oracle.assert_matmul(matmul(a, b), matmul(a.dequantize().double(), b.dequantize().double()))


def test_a_product_that_cannot_cast_activations_raises():
    weight, x = quantized(torch.ones(8, 64), activation="mxfp4").weight, torch.ones(3, 64)
    for matmul in (lambda: x[:, 5:] @ weight[:, 5:].T, lambda: x @ weight[0], lambda: x[0] @ weight[0]):
        with pytest.raises(RuntimeError, match="cannot cast activations"):
            matmul()


def test_alpha_applies_before_float16_overflows():
    a = torch.full((2, 64), 64.0).half()
    assert torch.addmm(a[:, :2], a, to_mx(a).t(), alpha=1 / 64).eq(64 + 4096).all()


def test_calls_on_raw_memory():
    t = to_mx(torch.ones(4, 64))
    assert f"{t[0, 0]:.1f}" == "1.0"
    for call in (lambda: torch.from_dlpack(t), lambda: t.apply_(abs)):
        with pytest.raises(RuntimeError, match="dense memory"):
            call()


def test_gradients_reach_the_input_and_the_bias(device):
    layer = quantized(torch.ones(16, 40), torch.zeros(16), device, weight="mxfp4")
    layer.bias.requires_grad_()
    x = torch.ones(5, 40, device=device, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert layer.to(device).weight.format == "mxfp4"  # while `out` and its graph are alive
    assert [t.unique().tolist() for t in (out, x.grad, layer.bias.grad)] == [[40], [16], [5]]


def test_autocast(device):
    layer, x = quantized(torch.ones(16, 40), torch.ones(16), device), torch.ones(5, 40, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_identical(layer(x), torch.full((5, 16), 41.0).bfloat16())


def test_names_and_parts():
    x = torch.randn(40, 3)
    for name in ("MXFP8", "mxfp8_e4m3", torch.float8_e4m3fn, Format.mxfp8_e4m3):
        t = to_mx(x, name, "EVEN", axis=0)
        assert (t.format, t.axis, t.block_size) == (Format.mxfp8_e4m3, 0, 32)
        assert torch.equal(t, to_mx(x, rounding=Rounding.RNE, axis=-2))
    assert (t.qdata.dtype, t.qdata.shape) == (torch.float8_e4m3fn, (64, 3))
    assert (t.scale.dtype, t.scale.shape) == (torch.float8_e8m0fnu, (2, 3))
    assert torch.equal(MXTensor.from_parts(t.qdata, t.scale, "mxfp8", x.dtype, x.shape, axis=0), t)


def test_repr():
    weight = quantized(torch.ones(8, 70), weight="mxfp4", activation="mxfp8").weight
    assert_expected_inline(
        f"{weight}\n{to_mx(torch.ones(2, 64))[:, 3:]}",
        """\
MXTensor(mxfp4, shape=(8, 70), dtype=torch.float32, device='cpu', axis=1, block_size=32, activation=mxfp8_e4m3/rceil)
MXTensor(mxfp8_e4m3, shape=(2, 61), dtype=torch.float32, device='cpu', view across blocks, block_size=32)""",
    )


def test_bad_input():
    x, t = torch.ones(4, 64), to_mx(torch.ones(8, 64))
    messages = []
    for call in (
        lambda: to_mx(x.int()),
        lambda: to_mx([1.0]),
        lambda: to_mx(x, "fp5"),
        lambda: to_mx(x, rounding="up"),
        lambda: to_mx(x, axis=2),
        lambda: to_mx(x[0, 0]),
        lambda: to_mx(x, block_size=48),
        lambda: MXTensor.from_parts(t.qdata, t.scale[:, :1], "mxfp8"),
        lambda: MXTensor.from_parts(t.qdata, t.scale, "mxfp8_e5m2"),
        lambda: F.linear(x[:, :60], t),
        lambda: F.linear(x.half(), t),
        lambda: F.linear(x, t.to("meta")),
        lambda: t[:, 3:].qdata,
        lambda: MXTensor(x),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError)) as error:
            call()
        messages.append(f"{error.typename}: {error.value}")
    assert_expected_inline(
        "\n".join(messages),
        """\
TypeError: the tensor given to to_mx must be torch.float32, bfloat16, float16 or float64, not torch.int32
TypeError: to_mx takes a tensor, not list
ValueError: unknown MX format 'fp5'; use one of mxfp8_e4m3 (or mxfp8), mxfp8_e5m2, mxfp6_e2m3 (or mxfp6), mxfp6_e3m2, mxfp4, mxint8, nvfp4
ValueError: unknown rounding 'up'; use one of floor, ceil, rne (or even), rceil
ValueError: axis must be an integer from -2 to 1 for a 2-d tensor, not 2
ValueError: a 0-d tensor has no axis to form blocks along; reshape it to (1,)
ValueError: block_size must be 16, 32, 64 or 128, not 48
ValueError: mxfp8_e4m3 of shape (8, 64), in blocks of 32 along axis 1, needs qdata (8, 64) and scale (8, 2), but got (8, 64) and (8, 1); pad a short last block with zeros, and give scales unswizzled
TypeError: qdata of mxfp8_e5m2 must be torch.float8_e5m2 or torch.uint8, not torch.float8_e4m3fn
RuntimeError: shapes cannot be multiplied: the MX operand sums over 64 values, and the other over 60
RuntimeError: the MX operand has dtype torch.float32 and another torch.float16; convert one with .to(dtype)
RuntimeError: the MX operand is on device meta and another on cpu; move one with .to(device)
RuntimeError: this view cuts across MX blocks, so it has no qdata of its own; use its base, or to_mx(view, ...) to form new blocks
TypeError: make an MXTensor with to_mx or MXTensor.from_parts. If a library is putting a plain value in a packed weight's place, as accelerate's offload to disk does, call dequantize_ first""",
    )


def test_saving_keeps_the_numerics_and_drops_the_backend():
    weight = quantized(torch.randn(8, 70), weight="mxfp6", activation="mxfp4", backend="torch").weight
    file = io.BytesIO()
    torch.save([weight, weight[:, 5:]], file)
    loaded, window = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    x = torch.randn(3, 70)
    assert torch.equal(F.linear(x, loaded), F.linear(x, weight))
    assert torch.equal(window, weight.dequantize()[:, 5:])
    assert isinstance(loaded, torch.nn.Parameter)
    assert "backend" in repr(weight)
    assert "backend" not in repr(loaded)


def test_version_1_still_loads():
    saved = torch.load(Path(__file__).parents[1] / "fixtures" / "tensors_v1.pt", weights_only=True)
    for fmt in oracle.FORMATS:
        assert_identical(saved[fmt].dequantize(), oracle.round_trip(saved["source"], fmt, "rceil"))
    assert "activation=mxfp8_e4m3/rceil" in repr(saved["mxfp4"])


def test_a_newer_version_is_refused():
    rebuild, (state,) = to_mx(torch.ones(32)).__reduce_ex__(2)
    with pytest.raises(RuntimeError, match="upgrade mx_tensor"):
        rebuild(state | {"version": 4})

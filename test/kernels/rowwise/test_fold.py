"""Folding, and the kernel that folds weights as it multiplies."""

import oracle
import pytest
import torch
from layers import check_layer, quantized
from oracle import FLOAT_FORMATS

from mx_tensor import Format, Rounding, kernels
from mx_tensor.kernels.common.heuristics import FP8_TILE
from mx_tensor.numerics.settings import Matmul, Settings

pytestmark = pytest.mark.hopper
kept_packed = pytest.mark.parametrize("fmt", ["mxfp4", "mxfp8_e4m3"])


def fold(x, data, scale, fmt, device, keep_packed=False):
    x, data, scale = (t.to(device) for t in (x, data, scale))
    matmul = Matmul(len(x), len(data), x.shape[1], x.dtype, Settings(Format(fmt), 32, Format(fmt), Rounding.RCEIL))
    plan = kernels.fold.plan(x.device, matmul, (x.stride(0), data.stride(0), scale.stride(0)), keep_packed)
    scratch = plan(x, data, scale).cpu()
    return plan.folded._make(region and region.of(scratch) for region in plan.folded)


def check_rows(elements, row_scale, marked, want):
    """Rows that are not marked keep the promised precision."""
    got = elements.view(torch.float8_e4m3fn).double() * row_scale[:, None]
    errors, peaks = ((t.abs().unflatten(1, (-1, 32)).amax(2)) for t in (got - want, want))
    assert (errors <= 2**-8.8 * peaks)[marked == 0].all()


def one_row_for_each_depth():
    """Row i has a block i binades under the others, and one of zeros."""
    x = torch.randn(32, 256).clamp(-1.5, 1.5)
    x[:, ::32], x[:, 64:96] = 1.5, 0
    x[:, 32:64] *= 2.0 ** -torch.arange(32.0)[:, None]
    return x.bfloat16()


@pytest.mark.parametrize("fmt", FLOAT_FORMATS)
def test_each_depth_is_kept_or_marked(fmt, kernel_device):
    x = one_row_for_each_depth()
    folded = fold(x, *oracle.quantize(x, fmt, "rceil"), fmt, kernel_device)
    want = oracle.round_trip(x, fmt, "rceil").double()
    deepest = {"mxfp4": 14, "mxfp6_e2m3": 11}.get(fmt, 9)
    for elements, rows in ((folded.weights, slice(32)), (folded.inputs, slice(32, 64))):
        check_rows(elements, folded.row_scale[rows], folded.marked[rows], want)
        assert folded.marked[rows].tolist() == [depth > deepest for depth in range(32)]
    assert torch.equal(folded.exact_inputs[deepest + 1 :].double(), want[deepest + 1 :])


def test_a_foreign_block_far_under_its_own_scale_is_marked(kernel_device):
    data, scale = torch.full((2, 64), 0x7E).byte(), torch.tensor([[127, 125], [127, 127]]).byte()
    data[:, 32:] = 1  # 2^-9, which two binades lower is lost
    assert fold(torch.ones(1, 64).bfloat16(), data, scale, "mxfp8_e4m3", kernel_device).marked[:2].tolist() == [1, 0]


@pytest.mark.parametrize("k", [96, 2880])
def test_a_survey_of_a_tall_weight(k, kernel_device, monkeypatch):
    monkeypatch.setattr(kernels.fold, "_TALL", 1)
    scale = torch.randint(120, 127, (150, k // 32)).byte()
    data = torch.full((150, k // 2), 0x11).byte()
    scale[5, -1], scale[140, 1], scale[149, 0], scale[7, -1], data[7, -16:] = 100, 150, 255, 0, 0
    folded = fold(torch.ones(3, k).bfloat16(), data, scale, "mxfp4", kernel_device, keep_packed=True)
    assert folded.marked.nonzero().flatten().tolist() == [5, 140, 149]
    assert torch.equal(folded.row_scale[:149], 2.0 ** (scale[:149].amax(1) - 127.0 - 6))
    assert folded.row_scale[160:].tolist() == [2.0**-8] * 3


@kept_packed
def test_a_survey_finds_what_a_fold_does(fmt, kernel_device):
    x = one_row_for_each_depth()
    data, scale = oracle.quantize(x, fmt)
    scale[3, 5], scale[4] = 255, 200
    whole, packed = (fold(x, data, scale, fmt, kernel_device, keep) for keep in (False, True))
    assert whole.marked[:6].tolist() == [0, 0, 0, 1, 1, 0]
    if fmt != "mxfp4":
        whole.marked[10:15] = 0  # Left to the matmul, since it takes their codes to tell.
    assert torch.equal(packed.marked, whole.marked)
    assert torch.equal(packed.row_scale, whole.row_scale)
    assert torch.equal(packed.inputs[:32], whole.inputs.view(32, 2, 4, 8, 4).transpose(2, 3).flatten(1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k", "fmt", "activation", "dtype"),
    [
        (1, 8, 7, "mxfp4", "mxfp8_e4m3", torch.bfloat16),
        (300, 200, 1100, "mxfp4", "mxfp8_e5m2", torch.float16),
        (257, 136, 16500, "mxfp4", "mxfp4", torch.bfloat16),
        (1500, 6000, 2880, "mxfp4", "mxfp8_e4m3", torch.bfloat16),  # several tiles for each program, in two bands
        (300, 200, 1100, "mxfp6_e2m3", "mxfp8_e4m3", torch.bfloat16),  # by a folded copy
        (1, 8, 64, "mxfp8_e4m3", "mxfp8_e4m3", torch.bfloat16),
        (300, 200, 1120, "mxfp8_e4m3", "mxfp8_e5m2", torch.float16),
        (1500, 6000, 2880, "mxfp8_e4m3", "mxfp8_e4m3", torch.bfloat16),
    ],
    ids=str,
)
def test_packed_matmul(m, n, k, fmt, activation, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,)))
    check_layer(x, weight / 8, fmt, "cuda", bias, activation, backend="triton_fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("height", [128, 192, 256])
@kept_packed
def test_every_height_of_tile(fmt, height, monkeypatch):
    monkeypatch.setattr(kernels.gemm_fp8_sm90, "fp8_tiles", lambda *_: FP8_TILE._replace(m=height))
    x, weight = torch.randn(1300 + height, 2880).bfloat16(), torch.randn(3000, 2880).bfloat16()
    check_layer(x, weight / 8, fmt, "cuda", None, "mxfp8_e4m3", backend="triton_fp8")


def packed_layer(weight, fmt):
    return quantized(weight.bfloat16(), None, "cuda", weight=fmt, activation="mxfp8", backend="triton_fp8")


@pytest.mark.gpu
@kept_packed
def test_packed_matmul_reads_each_weight_exactly_at_each_depth(fmt):
    # Values of two bits, which folding never rounds unless it marks their row.
    weight = oracle.round_trip(one_row_for_each_depth(), "mxfp4", "rceil")
    layer, want = packed_layer(weight, fmt), weight.T.clone()
    layer.weight.scale.view(torch.uint8)[3, 5], want[:, 3] = 255, torch.nan
    got = layer(torch.eye(256).bfloat16().cuda())
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_packed_matmul_marks_a_foreign_block_far_under_its_own_scale():
    layer = packed_layer(torch.full((264, 160), 448.0), "mxfp8_e4m3")
    data, scale = (part.view(torch.uint8) for part in (layer.weight.qdata, layer.weight.scale))
    data[:, 128:], scale[::3, 4] = 1, 125  # 2^-9, which two binades lower is lost
    data[7, 9] = 0x7F
    x = torch.zeros(3000, 160).bfloat16()
    x[:, 128:] = 1
    want = torch.full((3000, 264), 32 * 2.0**-9).bfloat16()
    want[:, ::3], want[:, 7] = 32 * 2.0**-11, torch.nan
    oracle.assert_identical(layer(x.cuda()).cpu(), want)


@pytest.mark.gpu
@pytest.mark.parametrize(("fmt", "k"), [("mxfp4", 90), ("mxfp8_e4m3", 96)])
def test_packed_matmul_at_the_extremes(fmt, k):
    def run(weight, x):
        layer = packed_layer(weight, fmt)
        layer.weight.qdata.view(torch.uint8)[:, k * Format(fmt).bits // 8 :] = 0xFF  # padding, which nothing depends on
        torch.full((1 << 19,), 0xFF, dtype=torch.uint8, device="cuda")  # freed at once, for the route to reuse
        return layer(x.bfloat16().cuda()).cpu()

    ones = torch.ones(40, k)
    # In turn, so that each call finds the marks of the one before it in memory.
    for power in (0, 126, 0, -126):
        assert run(ones * 2.0**power, ones * 2.0**-power).eq(k).all()
    x, want = ones.clone(), torch.full((40, 40), float(k)).bfloat16()
    x[1, 40], want[1] = torch.inf, torch.nan
    oracle.assert_identical(run(ones, x), want)

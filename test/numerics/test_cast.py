"""to_mx and dequantize: plain torch on a CPU, and the kernels on a GPU."""

import functools
import random

import gfloat
import gfloat.formats
import numpy as np
import oracle
import pytest
import torch
from oracle import FORMATS, ROUNDINGS, assert_identical

from mx_tensor import Format, MXInferenceConfig, MXTensor, MXTrainingConfig, quantize_, to_mx

pytestmark = pytest.mark.usefixtures("casts_in_plain_torch")
every_pattern = functools.cache(oracle.every_pattern)


def assert_matches_oracle(x, fmt, rounding, axis=-1, block_size=32):
    t = to_mx(x, fmt, rounding, axis, block_size)
    data, scale = oracle.quantize(x.movedim(axis, -1), fmt, rounding, block_size)
    assert (t.shape, t.dtype, t.device) == (x.shape, x.dtype, x.device)
    assert torch.equal(t.scale.view(torch.uint8).movedim(axis, -1).cpu(), scale)
    assert torch.equal(t.qdata.view(torch.uint8).movedim(axis, -1).cpu(), data)
    assert_identical(t.dequantize().movedim(axis, -1), oracle.dequantize(data, scale, fmt, x.dtype, x.shape[axis]))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_every_bit_pattern(fmt, dtype, rounding, device):
    assert_matches_oracle(every_pattern(dtype).to(device), fmt, rounding)


@pytest.mark.parametrize("fmt", FORMATS)
def test_float32_a_last_place_from_every_tie(fmt, device):
    coarse = every_pattern(torch.bfloat16)[::9].float()
    nudged = coarse.view(torch.int32) + torch.randint(-1, 2, coarse.shape, dtype=torch.int32)
    for rounding in ROUNDINGS:
        assert_matches_oracle(nudged.view(torch.float32).to(device), fmt, rounding)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_every_code_at_every_scale(fmt, dtype, device):
    data, scale = oracle.every_code_and_scale(fmt)
    t = MXTensor.from_parts(data.to(device), scale.to(device), fmt)
    assert_identical(t.dequantize(dtype), oracle.dequantize(data, scale, fmt, dtype))


@pytest.mark.parametrize("fmt", oracle.FLOAT_FORMATS)
def test_floor_matches_gfloat(fmt):
    info = getattr(gfloat.formats, "format_info_" + fmt.replace("mxfp4", "mxfp4_e2m1"))
    x = torch.randn(100, 32) * torch.logspace(-30, 30, 100)[:, None]
    want = np.array([gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()])
    assert torch.equal(to_mx(x, fmt).dequantize(torch.float64), torch.from_numpy(want))


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_axis_strides_and_block_size(seed, device):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 5, 33, 70]) for _ in range(rng.randint(0, 2))] + [rng.randint(1, 300)]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
    x = torch.randn(shape, dtype=torch.float64).to(device, dtype).permute(rng.sample(range(len(shape)), len(shape)))
    x = rng.choice([x, x[..., ::2], x[len(x) // 2 :], x.expand(3, *x.shape)])
    axis, block_size = rng.randrange(-x.ndim, x.ndim), rng.choice([16, 32, 64, 128])
    assert_matches_oracle(x, rng.choice(list(FORMATS)), rng.choice(ROUNDINGS), axis, block_size)


@pytest.mark.parametrize(("shape", "data_shape"), [((0, 64), (0, 48)), ((3, 0), (3, 0)), ((0,), (0,))])
def test_empty(shape, data_shape, device):
    t = to_mx(torch.empty(shape, device=device), "mxfp6")
    assert (t.qdata.shape, t.dequantize().shape) == (data_shape, shape)


@pytest.mark.parametrize(
    ("fmt", "rounding", "peak", "byte", "value"),
    [
        ("mxfp8", "floor", 957, 128, 896),
        ("mxfp8", "ceil", 957, 129, 960),
        ("mxfp8", "floor", 150, 126, 144),
        ("mxfp8", "rceil", 150, 126, 144),
        ("mxfp8", "ceil", 150, 127, 144),
        ("mxfp8", "floor", 500, 127, 448),
        ("mxfp4", "floor", 5.5, 127, 6),
        ("mxfp8", "floor", 0, 0, 0),
        ("mxfp8", "floor", 2**-127, 0, 2**-127),
    ],
)
def test_worked_examples(fmt, rounding, peak, byte, value, device):
    t = to_mx(torch.full((32,), float(peak), device=device), fmt, rounding)
    assert (t.scale.view(torch.uint8).item(), t.tolist()) == (byte, [value] * 32)


def test_fp4_ties_and_packing(device):
    t = to_mx(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6], device=device), "mxfp4")
    assert t.tolist() == [0, 1, 1, 2, 2, 4, 4, -6]
    assert t.qdata.tolist() == [0x20, 0x42, 0x64, 0xF6] + [0] * 12


def test_nan_spoils_only_its_block(device):
    x = torch.ones(64, device=device)
    x[3] = torch.nan
    t = to_mx(x)
    assert t.scale.view(torch.uint8).tolist() == [255, 119]
    assert_identical(t.dequantize(), torch.tensor([torch.nan] * 32 + [1.0] * 32))


def test_largest_float16_stays_finite(device):
    assert to_mx(torch.tensor([65504.0], device=device).half(), rounding="rceil").tolist() == [65504]


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**19 + 64, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = torch.randn(4096)
    t, want = to_mx(x), oracle.round_trip(x[-1], "mxfp8_e4m3")
    assert_identical(t.dequantize()[-1], want)
    for rows in (1, 16):
        inputs = torch.randn(rows, 4096, dtype=torch.bfloat16)
        got = torch.nn.functional.linear(inputs.cuda(), t)[:, -1].cpu().double()
        torch.testing.assert_close(got, inputs.double() @ want.double(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("fmt", FORMATS)
def test_float64_is_rounded_once_over_its_whole_range(fmt, device):
    coarse = every_pattern(torch.bfloat16)[::31].double()
    nudged = (coarse.view(torch.int64) + torch.randint(-1, 2, coarse.shape)).view(torch.float64)
    for rounding, factor in zip(ROUNDINGS * 2, [1] * 4 + [2.0**20, 2.0**-20, 2.0**890, 2.0**-940], strict=True):
        assert_matches_oracle((nudged * factor).to(device), fmt, rounding)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("fmt", FORMATS)
def test_float64_saturates_at_the_largest_scale(fmt, stochastic, device):
    x = torch.tensor([[1e300, 0], [-1.7e308, 2.0**127], [5e-324, -1e-300]], dtype=torch.float64, device=device)
    largest = FORMATS[fmt][2] * 2.0**127
    for rounding in ROUNDINGS:
        t = to_mx(x, fmt, rounding, stochastic=stochastic)
        assert t.tolist() == [[largest, 0], [-largest, 2.0**127], [0, 0]]
        assert t.dequantize(torch.float32).isfinite().all()


def test_float64_just_above_a_tie_rounds_up(device):
    assert to_mx(torch.tensor([6, 2.5 + 1e-12], dtype=torch.float64, device=device), "mxfp4").tolist() == [6, 3]


def test_float64_writes_and_activations_stay_finite(device):
    x, largest = torch.tensor([[1e300, 1]], dtype=torch.float64, device=device), 448 * 2.0**127
    t = to_mx(torch.zeros_like(x))
    assert t.copy_(x).tolist() == [[largest, 0]] and t.fill_(-1e300).tolist() == [[-largest] * 2]
    layer = torch.nn.Linear(2, 1, bias=False).to(x)
    torch.nn.init.ones_(layer.weight)
    quantize_(layer, {"": MXInferenceConfig(activation="mxfp8")})
    assert layer(x).item() == largest


@pytest.mark.parametrize(
    ("fmt", "names"),
    [
        ("mxfp4", ["mxfp4_e2m1", "FP4_E2M1", "e2m1", "float4_e2m1fn", "float4_e2m1fn_x2", torch.float4_e2m1fn_x2]),
        ("mxfp6_e2m3", ["fp6_e2m3", "float6_e2m3fn"]),
        ("mxfp6_e3m2", ["fp6_e3m2", "E3M2"]),
        ("mxfp8_e4m3", ["fp8_e4m3", "fp8_e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn", torch.float8_e4m3fn]),
        ("mxfp8_e5m2", ["fp8_e5m2", "float8_e5m2", torch.float8_e5m2]),
        ("mxint8", ["MXINT8", "torch.int8", torch.int8]),
    ],
)
def test_other_libraries_names_for_a_format(fmt, names):
    for name in names:
        t = to_mx(torch.ones(32), name)
        assert t.format == Format(name) == MXTensor.from_parts(t.qdata, t.scale, name).format == fmt
        assert MXInferenceConfig(weight=name, activation=name) == MXInferenceConfig(weight=fmt, activation=fmt)
        assert MXTrainingConfig(gradient=name).gradient == fmt


@pytest.mark.parametrize("name", ["fp8", "nf4", "fp6_e2m1", "float8_e4m3fnuz", torch.float8_e5m2fnuz, torch.uint8])
def test_names_of_other_schemes_are_refused(name):
    with pytest.raises(ValueError, match="unknown MX format"):
        to_mx(torch.ones(32), name)

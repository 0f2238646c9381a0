"""NVFP4's cast against the oracle, and against values worked out on paper."""

import dataclasses
import pickle

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from oracle import assert_identical

from mx_tensor import Format, MXInferenceConfig, MXQATConfig, MXTensor, MXTrainingConfig, has_nan, to_mx

pytestmark = pytest.mark.usefixtures("casts_in_plain_torch")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def check(x, axes=None):
    t, tensor_scale = to_mx(x, "nvfp4"), oracle.nvfp4_tensor_scale(x, axes)
    data, scale = oracle.nvfp4_quantize(x, tensor_scale)
    assert_identical(t.tensor_scale, torch.tensor(tensor_scale, dtype=torch.float32))
    assert torch.equal(t.scale.view(torch.uint8).cpu(), scale) and torch.equal(t.qdata.cpu(), data)
    for dtype in (x.dtype, torch.float64):
        assert_identical(t.dequantize(dtype), oracle.nvfp4_dequantize(data, scale, tensor_scale, dtype, x.shape[-1]))
    return t


def test_on_paper():
    x = torch.zeros(4, 16)
    x[0, :3], x[1, :4], x[2, 0] = torch.tensor([1344, -224, 560]), torch.tensor([3.2, 1.3, -0.1, 0.9]), 1e-6
    t = to_mx(x, "nvfp4")
    assert (t.format, t.block_size, t.qdata.dtype, t.scale.dtype) == ("nvfp4", 16, torch.uint8, torch.float8_e4m3fn)
    assert (t.tensor_scale.item(), t.scale.float().flatten().tolist()) == (0.5, [448, 1.125, 2**-9, 1])
    # 560 is 2.5 steps, a tie. A step of the second row is 0.5625.
    want = [[1344, -224, 448, 0], [3.375, 1.125, -0.0, 0.84375], [0] * 4, [0] * 4]
    assert_identical(t.dequantize()[:, :4], torch.tensor(want))
    assert to_mx(x, "mxfp4").tensor_scale is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_of_any_size_and_magnitude(dtype, device):
    for power in range(-140, 128, 12) if dtype != torch.float16 else range(-24, 16, 3):
        rows, length = torch.randint(1, 200, (2,)).tolist()
        x = torch.randn(rows, length).double() * 2.0 ** torch.randint(power - 22, power - 1, (rows, 1)).double()
        check(x.to(device, dtype))
    check(torch.tensor([torch.finfo(dtype).max, -torch.finfo(dtype).max, 1], dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_pattern(dtype, device):
    check(oracle.every_pattern(dtype)[:, None].to(device), (1, 2))


def test_zeros_and_empty_tensors(device):
    assert_identical(check(torch.zeros(3, 40, device=device)).dequantize(), torch.zeros(3, 40))
    for shape in ((0, 32), (3, 0), (0, 2, 16), (2, 0, 16)):
        assert to_mx(torch.zeros(shape, device=device), "nvfp4").dequantize().shape == shape


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_nan_or_inf_spoils_only_its_block(value, device):
    x = torch.randn(3, 48, device=device)
    assert not has_nan(to_mx(x, "nvfp4"))
    x[1, 20] = value
    t = check(x)
    assert t.dequantize().isnan().nonzero().tolist() == [[1, column] for column in range(16, 32)]
    assert [bool(has_nan(view)) for view in (t, t[1], t[2], t[:, :16], t[:, 17:19])] == [True, True, False, False, True]


def test_a_stack_has_a_tensor_scale_for_each_matrix(device):
    x = torch.randn(3, 32, 48, device=device) * torch.tensor([1, 1e3, 1e-3], device=device).view(3, 1, 1)
    assert check(x, (1, 2)).tensor_scale.shape == (3, 1, 1)
    assert_identical(to_mx(x.mT, "nvfp4", axis=1).dequantize().mT, to_mx(x, "nvfp4").dequantize())
    assert to_mx(torch.ones(3, 2, 16), "nvfp4").tensor_scale.shape == (3, 1, 1)
    check(x[None])


def test_float64_is_first_narrowed_and_saturates():
    x = torch.randn(4, 32, dtype=torch.float64)
    assert torch.equal(to_mx(x, "nvfp4").qdata, to_mx(x.float(), "nvfp4").qdata)
    x[0, 0] = 1e300
    assert to_mx(x, "nvfp4").dequantize()[0, 0] == pytest.approx(torch.finfo(torch.float32).max)


def test_from_parts_takes_what_the_properties_give():
    for t in (to_mx(torch.randn(5, 32), "nvfp4"), to_mx(torch.randn(3, 32, 3), "nvfp4", axis=1)):
        for tensor_scale in (t.tensor_scale, t.tensor_scale.flatten()):
            twin = MXTensor.from_parts(t.qdata, t.scale, "nvfp4", t.dtype, axis=1, tensor_scale=tensor_scale)
            assert_identical(twin.dequantize(), t.dequantize())


def test_the_names_of_elements_still_mean_mxfp4():
    assert [Format(name) for name in ("e2m1", "fp4_e2m1", "NVFP4")] == ["mxfp4", "mxfp4", "nvfp4"]


def test_a_block_size_that_was_left_out_follows_a_replaced_format():
    config = dataclasses.replace(MXInferenceConfig(weight="mxfp4"), weight="nvfp4")
    assert (config.block_size, dataclasses.replace(config, weight="mxfp4").block_size) == (16, 32)
    assert dataclasses.replace(MXInferenceConfig(block_size=16), weight="mxfp4").block_size == 16
    assert type(pickle.loads(pickle.dumps(config)).block_size) is int


def test_what_does_not_apply_is_refused():
    x = torch.ones(2, 32)
    t, other = to_mx(x, "nvfp4"), to_mx(x, "mxfp4")
    calls = [
        lambda: to_mx(x, "nvfp4", "floor"),
        lambda: to_mx(x, "nvfp4", block_size=32),
        lambda: to_mx(x, "nvfp4", stochastic=True),
        lambda: MXInferenceConfig(weight="nvfp4", activation="nvfp4", rounding="rne"),
        lambda: MXQATConfig(weight="nvfp4", block_size=32),
        lambda: MXTrainingConfig(gradient="nvfp4"),
        lambda: MXTensor.from_parts(t.qdata, t.scale, "nvfp4"),
        lambda: MXTensor.from_parts(t.qdata, t.scale, "nvfp4", tensor_scale=-2.0),
        lambda: MXTensor.from_parts(t.qdata, t.scale, "nvfp4", tensor_scale=torch.ones(3)),
        lambda: MXTensor.from_parts(other.qdata, other.scale, "mxfp4", tensor_scale=1.0),
    ]
    messages = []
    for call in calls:
        with pytest.raises((ValueError, TypeError)) as error:
            call()
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
the rounding floor picks a power of two, and the scales of nvfp4 are always the nearest e4m3; leave rounding out
nvfp4 has blocks of 16, not 32; leave block_size out
nvfp4 has no stochastic rounding, since its scales can clip; use mxfp4, or leave it out
the rounding rne picks a power of two, and the scales of nvfp4 are always the nearest e4m3; leave rounding out
nvfp4 has blocks of 16, not 32; leave block_size out
MXTrainingConfig takes formats with power-of-two scales, not gradient='nvfp4'; use mxfp8 or mxfp4, or MXQATConfig to train a model that will run in nvfp4
nvfp4 needs tensor_scale, as a tensor or a number, not None; give 1.0 if there is none
tensor_scale must be finite and positive, but holds -2.0; quantize the original weight again
tensor_scale must be one value, one for each expert of a stack, or of shape (2, 1), not of shape (3,)
mxfp4 has no tensor scale; leave tensor_scale out""",
    )

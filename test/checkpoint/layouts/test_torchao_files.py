"""Files that torchao writes, against its own reading of them."""

import json

import pytest
import safetensors.torch
import torch
from expecttest import assert_expected_inline
from tiny_experts import tiny_moe
from tiny_models import assert_same, output, tiny, transformers

import mx_tensor
from mx_tensor.cli import main

mx_formats = pytest.importorskip("torchao.prototype.mx_formats")
from torchao.prototype.mx_formats.mx_tensor import MXTensor as TheirTensor  # noqa: E402
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode  # noqa: E402
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, QuantizeTensorToNVFP4Kwargs  # noqa: E402
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict  # noqa: E402
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig  # noqa: E402
from torchao.quantization.quantize_.common import KernelPreference  # noqa: E402

FP8, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2


def saved_by_them(folder, config, model=None, **options):
    (model or tiny("Llama", intermediate_size=160)).save_pretrained(folder / "dense")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "dense", quantization_config=transformers.TorchAoConfig(config)
    )
    theirs.save_pretrained(folder / "theirs", **options)
    return theirs


@pytest.mark.parametrize(
    "dtype, fmt, mode, rounding, shard_size",
    [(FP8, "mxfp8_e4m3", "RCEIL", "rceil", "1GB"), (FP4, "mxfp4", "EVEN", "rne", "8KB")],
)
def test_a_model(tmp_path, capsys, dtype, fmt, mode, rounding, shard_size):
    config = mx_formats.MXDynamicActivationMXWeightConfig(
        activation_dtype=dtype,
        weight_dtype=dtype,
        scaling_mode=ScaleCalculationMode[mode],
        kernel_preference=KernelPreference.EMULATED,
    )
    theirs = saved_by_them(tmp_path, config, max_shard_size=shard_size)
    ours = mx_tensor.from_pretrained(tmp_path / "theirs")
    packed = {name: p for name, p in theirs.named_parameters() if isinstance(p, TheirTensor)}
    assert len(packed) == 14
    for name, want in packed.items():
        got = ours.get_parameter(name)
        assert f"activation={fmt}/{rounding}" in repr(got) and got.format == fmt
        assert torch.equal(got.dequantize(), want.dequantize())
    torch.testing.assert_close(output(ours), output(theirs), atol=0.02, rtol=0)

    main(["inspect", str(tmp_path / "theirs")])
    assert "Layout: torchao. 14 of" in capsys.readouterr().out
    main(["dequantize", str(tmp_path / "theirs"), str(tmp_path / "plain")])
    assert torch.equal(type(ours).from_pretrained(tmp_path / "plain").get_parameter(name), want.dequantize())
    ours.save_pretrained(tmp_path / "ours")
    assert_same(mx_tensor.from_pretrained(tmp_path / "ours"), ours)
    assert isinstance(type(theirs).from_pretrained(tmp_path / "theirs").get_parameter(name), TheirTensor)


def assert_read_exactly(folder, theirs, count):
    ours = mx_tensor.from_pretrained(folder / "theirs")
    packed = {name: p for name, p in theirs.named_parameters() if isinstance(p, TheirTensor | NVFP4Tensor)}
    assert len(packed) == count
    for name, want in packed.items():
        assert torch.equal(ours.get_parameter(name).dequantize(torch.float32), want.dequantize(torch.float32))
    return ours


def test_a_model_in_nvfp4(tmp_path):
    theirs = saved_by_them(tmp_path, mx_formats.NVFP4WeightOnlyConfig())
    torch.testing.assert_close(output(assert_read_exactly(tmp_path, theirs, 14)), output(theirs), atol=0.02, rtol=0)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_experts(tmp_path, family):
    """Mixtral's checkpoints have other names than its modules, and the metadata has the modules'."""
    fp8, fp4 = (
        mx_formats.MXDynamicActivationMXWeightConfig(32, dtype, dtype, KernelPreference.EMULATED)
        for dtype in (FP8, FP4)
    )
    config = FqnToConfig({r"re:.*0\.mlp\.experts\.\w+": fp8, r"re:.*1\.mlp\.experts\.\w+": fp4})
    model = tiny_moe(family, torch.bfloat16, hidden_size=128, intermediate_size=64, moe_intermediate_size=64)
    assert output(assert_read_exactly(tmp_path, saved_by_them(tmp_path, config, model), 4)).isfinite().all()


def one_layer(folder, weight, change=lambda tensors, metadata: None):
    tensors, metadata = flatten_tensor_state_dict({"0.weight": weight})
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata)
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "torchao"}}))
    model = torch.nn.Sequential(torch.nn.Module())
    model[0].weight = torch.nn.Parameter(torch.empty(weight.shape, dtype=torch.bfloat16))
    mx_tensor.load(model, folder)
    return model[0].weight


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize(
    "dtype, shape",
    [
        *[(FP8, (128, 128)), (torch.float8_e5m2, (300, 288)), (FP4, (32, 512))],
        *[("fp6_e2m3", (8, 64)), ("fp6_e3m2", (3, 128, 96)), (FP4, (2, 96, 160))],
    ],
)
def test_scales_go_to_their_own_blocks(tmp_path, dtype, shape, is_swizzled):
    sizes = 2.0 ** torch.randint(-20, 20, (*shape[:-1], shape[-1] // 32)).repeat_interleave(32, -1)
    weight = TheirTensor.to_mx((torch.randn(shape) * sizes).bfloat16(), dtype, is_swizzled_scales=is_swizzled)
    got = one_layer(tmp_path, weight)
    assert torch.equal(got.dequantize(), weight.dequantize()) and "activation" not in repr(got)


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize(
    "shape, scales", [((130, 80), None), ((130, 80), ()), ((2, 96, 80), (2, 1, 1)), ((2, 128, 64), ())]
)
def test_nvfp4(tmp_path, shape, scales, is_swizzled):
    t = None if scales is None else (1 + torch.rand(scales)) / 99
    weight = NVFP4Tensor.to_nvfp4(torch.randn(shape).bfloat16(), per_tensor_scale=t, is_swizzled_scales=is_swizzled)
    got = one_layer(tmp_path, weight)
    assert got.format == "nvfp4" and "activation" not in repr(got)
    assert torch.equal(got.dequantize(torch.float32), weight.dequantize(torch.float32))


@pytest.mark.parametrize("t", [None, torch.tensor(0.01)])
@pytest.mark.parametrize("calibrated", [None, torch.tensor(2.0**-11)])
def test_nvfp4_activations_keep_their_scale(tmp_path, t, calibrated):
    """The calibrated one is so small that some inputs saturate."""
    weight = NVFP4Tensor.to_nvfp4(torch.randn(8, 64), 16, t, calibrated, act_quant_kwargs=QuantizeTensorToNVFP4Kwargs())
    x = torch.randn(5, 64)
    want = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=calibrated).dequantize() @ weight.dequantize().T
    torch.testing.assert_close(torch.nn.functional.linear(x, one_layer(tmp_path, weight).float()), want)


def test_a_scale_for_the_whole_batch_is_named(tmp_path):
    cast = QuantizeTensorToNVFP4Kwargs(use_dynamic_per_tensor_scale=True)
    with pytest.warns(UserWarning) as caught:
        got = one_layer(
            tmp_path, NVFP4Tensor.to_nvfp4(torch.randn(8, 64), 16, None, torch.tensor(1.0), act_quant_kwargs=cast)
        )
    assert "activation=nvfp4" in repr(got) and got._activation_scale is None
    assert_expected_inline(
        str(caught[0].message),
        """torchao gives the inputs of 0.weight one tensor scale; mx_tensor gives each token its own""",
    )


def test_other_tensors_are_refused(tmp_path):
    saved_by_them(tmp_path, Int8WeightOnlyConfig())
    with pytest.raises(ValueError) as error:
        mx_tensor.from_pretrained(tmp_path / "theirs")
    assert_expected_inline(
        str(error.value),
        """model.layers.0.self_attn.q_proj.weight is of type 'Int8Tensor', and of torchao's tensors mx_tensor reads only MX and NVFP4 matrices and stacks; load it with transformers and torchao""",
    )


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tensors, metadata: metadata.clear(), "metadata .* is missing or damaged"),
        (lambda tensors, metadata: metadata.update({"0.weight": "{"}), "metadata .* is missing or damaged"),
        (lambda tensors, metadata: metadata.update(tensor_names="[]"), "does not tell what 0.weight is"),
        (lambda tensors, metadata: tensors.pop("0._weight_scale"), "0._weight_scale is missing"),
        (lambda tensors, metadata: tensors.update({"0.weight": torch.ones(8, 64)}), "both dense and packed"),
        (lambda tensors, metadata: tensors.update({"0._weight_scale": torch.ones(8, 2)}), "must be F8_E4M3"),
    ],
)
def test_a_damaged_file(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        one_layer(tmp_path, TheirTensor.to_mx(torch.randn(8, 64).bfloat16(), FP8), change)


def test_it_is_not_written(tmp_path):
    with pytest.raises(ValueError) as error:
        mx_tensor.export(tiny("Llama"), tmp_path, layout="torchao")
    assert_expected_inline(
        str(error.value), """the layout torchao is only read; use one of mx_tensor, compressed-tensors, gpt-oss, gguf"""
    )

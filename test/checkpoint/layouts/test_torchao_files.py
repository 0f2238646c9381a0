"""Files that torchao writes, against its own reading of them."""

import json

import pytest
import safetensors.torch
import torch
from expecttest import assert_expected_inline
from tiny_models import assert_same, output, tiny, transformers

import mx_tensor
from mx_tensor.cli import main

mx_formats = pytest.importorskip("torchao.prototype.mx_formats")
from torchao.prototype.mx_formats.mx_tensor import MXTensor as TheirTensor  # noqa: E402
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode  # noqa: E402
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict  # noqa: E402
from torchao.quantization import Int8WeightOnlyConfig  # noqa: E402
from torchao.quantization.quantize_.common import KernelPreference  # noqa: E402

FP8, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2


def saved_by_them(folder, config, **options):
    tiny("Llama", intermediate_size=160).save_pretrained(folder / "dense")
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


def one_layer(folder, weight, change=lambda tensors, metadata: None):
    tensors, metadata = flatten_tensor_state_dict({"0.weight": weight})
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata)
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "torchao"}}))
    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[:-3:-1], bias=False, dtype=torch.bfloat16))
    mx_tensor.load(model, folder)
    return model[0].weight


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize("dtype, shape", [(FP8, (128, 128)), (torch.float8_e5m2, (300, 288)), (FP4, (32, 512))])
def test_scales_go_to_their_own_blocks(tmp_path, dtype, shape, is_swizzled):
    sizes = 2.0 ** torch.randint(-20, 20, (shape[0], shape[1] // 32)).repeat_interleave(32, 1)
    weight = TheirTensor.to_mx((torch.randn(shape) * sizes).bfloat16(), dtype, is_swizzled_scales=is_swizzled)
    got = one_layer(tmp_path, weight)
    assert torch.equal(got.dequantize(), weight.dequantize()) and "activation" not in repr(got)


def test_other_tensors_are_refused(tmp_path):
    saved_by_them(tmp_path, Int8WeightOnlyConfig())
    with pytest.raises(ValueError) as error:
        mx_tensor.from_pretrained(tmp_path / "theirs")
    assert_expected_inline(
        str(error.value),
        """model.layers.0.self_attn.q_proj.weight is of type 'Int8Tensor', and of torchao's tensors mx_tensor reads only MX matrices in fp8 or fp4; load it with transformers and torchao""",
    )


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tensors, metadata: metadata.clear(), "metadata .* is missing or damaged"),
        (lambda tensors, metadata: metadata.update({"0.weight": "{"}), "metadata .* is missing or damaged"),
        (lambda tensors, metadata: metadata.update(tensor_names="[]"), "lacks 0.weight"),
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
        str(error.value), """the layout torchao is only read; use one of mx_tensor, compressed-tensors, gpt-oss"""
    )

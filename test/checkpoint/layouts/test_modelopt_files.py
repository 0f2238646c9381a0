"""Files that ModelOpt writes, against its own reading of them. Its release 0.49 imports with torch 2.11, not 2.16."""

import copy

import pytest
import safetensors.torch
import torch
from other_layouts import assert_exact
from tiny_experts import TOKENS, tiny_moe
from tiny_models import edit_config, tiny

import mx_tensor

mtq = pytest.importorskip("modelopt.torch.quantization")
from modelopt.torch.export import export_hf_checkpoint  # noqa: E402
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor  # noqa: E402


def recipe(name, *more):
    found = copy.deepcopy(getattr(mtq, f"{name}_CFG"))
    return found | {"quant_cfg": [*found["quant_cfg"], *more]}


def in_attention(**fields):
    return [{"quantizer_name": f"*self_attn*{role}_quantizer", "cfg": fields} for role in ("weight", "input")]


def decoded_by_them(data, scale, t):
    if data.ndim == 3:
        return torch.stack(
            [decoded_by_them(a.T.contiguous(), b.T.contiguous(), t).T for a, b in zip(data, scale, strict=True)]
        )
    shape = torch.Size([len(data), data.shape[1] * (2 if data.dtype == torch.uint8 else 1)])
    if t is not None:
        return NVFP4QTensor(shape, torch.float32, data).dequantize(scale=scale, double_scale=t, block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        kind = MXFP4QTensor if data.dtype == torch.uint8 else MXFP8QTensor
        return kind(shape, torch.float32, data).dequantize(scale=scale, block_sizes={-1: 32})
    if scale.ndim > 1:
        return FP8QTensor(shape, torch.float32, data).dequantize(scale=scale.squeeze(), block_sizes={-1: 32, -2: 32})
    return FP8QTensor(shape, torch.float32, data).dequantize(scale=scale)


def exported(model, folder, config):
    model.config.architectures = [type(model).__name__]
    export_hf_checkpoint(mtq.quantize(model, config, lambda model: model(TOKENS)), export_dir=folder)
    stored, values = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for name in stored:
        scale = f"{name}_scale" if name.endswith(".weight") else f"{name}_weight_scale"
        if scale in stored:
            values[name] = decoded_by_them(stored[name], stored[scale], stored.get(f"{scale}_2"))
    return stored, values


@pytest.mark.parametrize(
    "family, config, count, warned_of",
    [
        ("Llama", recipe("NVFP4_DEFAULT", *mtq.FP8_KV_CFG["quant_cfg"]), 14, ["k_proj.k_scale"]),
        ("Llama", recipe("W4A16_NVFP4"), 14, []),
        ("Llama", recipe("MXFP8_DEFAULT"), 14, []),
        ("Llama", recipe("MXFP4_DEFAULT"), 14, []),
        ("Qwen3Moe", recipe("NVFP4_DEFAULT"), 12, []),
        ("Qwen3Moe", recipe("MXFP8_DEFAULT"), 12, []),
        ("GptOss", recipe("NVFP4_DEFAULT"), 12, []),
        *(
            (family, recipe("NVFP4_DEFAULT", *in_attention(num_bits=(4, 3), axis=None)), 4, ["kept dense", "not round"])
            for family in ("Qwen3Moe", "Mixtral")
        ),
        (
            "Llama",
            recipe("W4A16_NVFP4", in_attention(num_bits=(4, 3), block_sizes={-1: 32, -2: 32})[0]),
            6,
            ["no power of two"],
        ),
    ],
)
def test_a_model(tmp_path, family, config, count, warned_of):
    model = tiny(family) if family == "Llama" else tiny_moe(family, torch.bfloat16)
    stored, values = exported(model, tmp_path, config)
    for _ in ("both configs", "only its own"):
        packed, messages = assert_exact(tmp_path, values)
        assert len(packed) == count
        assert all(part in message for part, message in zip(warned_of, messages, strict=True))
        edit_config(tmp_path, quantization_config=None)
    for name, p in packed.items():
        if (input_scale := stored.get(name.replace(".weight", ".input_scale"))) is not None and p.ndim == 2:
            assert (p._activation_scale == input_scale).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_our_cast_gives_its_bytes(dtype):
    x = (torch.randn(512, 1024) * 2.0 ** torch.randint(-20, 2, (512, 1))).to(dtype)
    x[3, :16] = 0
    x[x == 0] = 0  # It drops the sign of -0, and we keep it.
    (theirs, scale, t), ours = NVFP4QTensor.quantize(x, 16), mx_tensor.to_mx(x, "nvfp4")
    assert torch.equal(ours.tensor_scale, t) and torch.equal(ours.scale.view(torch.uint8), scale.view(torch.uint8))
    assert torch.equal(ours.qdata, theirs._quantized_data)

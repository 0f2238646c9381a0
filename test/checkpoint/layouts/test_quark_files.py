"""Files that Quark writes, against the values that it computes with. Its release 0.13 cannot export MXFP8."""

import pytest
import torch
from other_layouts import assert_exact, error_of
from tiny_experts import TOKENS, tiny_moe
from tiny_models import tiny

quark = pytest.importorskip("quark.torch")
from quark.torch.quantization.config import config as schemes  # noqa: E402
from quark.torch.utils.llm import preprocess_for_quantization  # noqa: E402


def exported(model, folder, kind, mode="even", **fields):
    """Gives the model that Quark runs."""
    weight, inputs = (
        getattr(schemes, f"OCP_{kind}Spec")(
            ch_axis=-1, is_dynamic=is_dynamic, scale_calculation_mode=mode
        ).to_quantization_spec()
        for is_dynamic in (False, True)
    )
    scheme = schemes.QLayerConfig(weight=weight, input_tensors=inputs)
    quantizer = quark.ModelQuantizer(schemes.QConfig(scheme, exclude=["lm_head", "*.gate", "*.router"], **fields))
    model.config.architectures = [type(model).__name__]
    if model.config.model_type != "llama":
        preprocess_for_quantization(model)
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS)))
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}
    values = {f"{name}.weight": layer.weight.detach().clone() for name, layer in layers.items()}
    x = torch.randn(64, 64, dtype=model.dtype)
    sample = x, layers["model.layers.0.self_attn.q_proj"](x).detach()
    quark.export_safetensors(model, str(folder))
    return values, sample


@pytest.mark.parametrize(
    "kind, mode", [("MXFP4", "even"), ("MXFP4", "floor"), ("MXFP6E2M3", "ceil"), ("MXFP6E3M2", "even")]
)
@pytest.mark.parametrize("family, count", [("Llama", 14), ("Qwen3Moe", 12)])
def test_a_model(tmp_path, family, count, kind, mode):
    values, (x, want) = exported(tiny(family).float() if family == "Llama" else tiny_moe(family), tmp_path, kind, mode)
    packed, messages = assert_exact(tmp_path, values)
    assert len(packed) == count and not messages
    torch.testing.assert_close(torch.nn.functional.linear(x, packed["model.layers.0.self_attn.q_proj.weight"]), want)


def test_fp8_layers_and_cache(tmp_path):
    fp8 = schemes.FP8E4M3PerTensorSpec(observer_method="min_max", is_dynamic=False).to_quantization_spec()
    layers = {f"*{kind}_proj": schemes.QLayerConfig(weight=fp8, input_tensors=fp8, output_tensors=fp8) for kind in "kv"}
    fields = {"layer_quant_config": layers, "kv_cache_quant_config": layers, "kv_cache_group": list(layers)}
    packed, messages = assert_exact(tmp_path, exported(tiny("Llama").float(), tmp_path, "MXFP4", **fields)[0])
    assert len(packed) == 10
    assert all(part in message for part, message in zip(["kept dense", "not round", "KV cache"], messages, strict=True))


def test_gpt_oss_is_refused(tmp_path):
    """Quark stores its experts one by one, which transformers does not join."""
    exported(tiny_moe("GptOss"), tmp_path, "MXFP4")
    assert "stores experts one by one" in error_of(tmp_path)

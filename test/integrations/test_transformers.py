import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_same, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, dequantize_, quantize_
from mx_tensor.integrations import quantizer

FP4 = MXInferenceConfig(weight="mxfp4", activation="mxfp8", rounding="floor")
MIXED = {"*.1": MXInferenceConfig(weight="mxfp6_e3m2", block_size=16), "*": FP4}


def stored_names(folder):
    return {name for file in folder.glob("*.safetensors") for name in load_file(file)}


@pytest.mark.parametrize("shard_size", ["1GB", "3KB"])
@pytest.mark.parametrize("family", ["Llama", "GPT2", "ViT"])
def test_save_pretrained_after_quantize(family, shard_size, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path / "dense")
    quantize_(model, MIXED)
    for name in ("once", "twice"):
        model.save_pretrained(tmp_path / name, max_shard_size=shard_size)
    folder = tmp_path / "twice"
    assert (len(list(folder.glob("*.safetensors"))) > 3) == (shard_size == "3KB")
    assert {name.removesuffix(".scale") for name in stored_names(folder)} == stored_names(tmp_path / "dense")
    for load in (mx_tensor.from_pretrained, type(model).from_pretrained):
        loaded = load(folder)
        assert_same(loaded, model)
        loaded.save_pretrained(tmp_path / "again")
        assert stored_names(tmp_path / "again") == stored_names(folder)
        assert_same(mx_tensor.from_pretrained(tmp_path / "again"), model)

    dequantize_(model)
    model.save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in json.loads((tmp_path / "plain" / "config.json").read_text())
    assert stored_names(tmp_path / "plain") == stored_names(tmp_path / "dense")
    assert_same(mx_tensor.from_pretrained(tmp_path / "plain"), model)


def test_a_packed_embedding_stays_tied_and_options_reach_transformers(tmp_path, device):
    model = tiny("Llama")
    model.generation_config.max_new_tokens = 3
    quantize_(model, FP4, lambda module, name: True)
    model.save_pretrained(tmp_path)
    loaded = mx_tensor.from_pretrained(tmp_path, dtype=torch.float16, device_map=device, use_cache=False)
    head = loaded.lm_head.weight
    assert head is loaded.model.embed_tokens.weight
    assert (head.format, head.dtype, head.device.type, loaded.config.use_cache) == (
        "mxfp4",
        torch.float16,
        device,
        False,
    )
    assert loaded.generate(torch.tensor([[5, 6]], device=device), min_new_tokens=3).shape == (1, 5)


@pytest.mark.parametrize("family", ["Llama", "GPT2", "ViT"])
def test_quantizing_while_loading_holds_one_dense_weight_at_a_time(family, tmp_path, monkeypatch):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    report = quantize_(model, MIXED)
    dense_counts, convert = [], quantizer._Pack.convert

    def counting(self, *args, **context):
        loading = dict(context["model"].named_parameters())
        chosen = [loading[f"{layer.name}.weight"] for layer in report.layers if layer.format]
        dense_counts.append(sum(not (p.is_meta or isinstance(p, MXTensor)) for p in chosen))
        return convert(self, *args, **context)

    monkeypatch.setattr(quantizer._Pack, "convert", counting)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=mx_tensor.MXQuantizationConfig(MIXED))
    assert dense_counts == [0] * sum(bool(layer.format) for layer in report.layers)
    assert_same(loaded, model)
    assert_same(mx_tensor.from_pretrained(tmp_path, quantization_config=MIXED), model)
    loaded.save_pretrained(tmp_path / "packed")
    assert_same(mx_tensor.from_pretrained(tmp_path / "packed"), model)


def test_a_reader_that_knows_nothing_of_mx_fails(tmp_path):
    quantize_(model := tiny("Llama"), MXInferenceConfig(weight="mxfp8"))
    mx_tensor.export(model, tmp_path, layout="mx_tensor")
    assert_same(mx_tensor.from_pretrained(tmp_path), model)
    config = copy.deepcopy(model.config)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, config=config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 128}, "shape of model.layers.0.mlp.down_proj.weight"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "never run"),
        ({"architectures": ["pipeline"]}, "no model class 'pipeline'"),
        ({"quantization_config": {"quant_method": "mx_tensor", "version": 2}}, "upgrade mx_tensor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized by 'gptq'"),
    ],
)
def test_a_config_that_does_not_fit(change, message, tmp_path):
    quantize_(model := tiny("Llama"), FP4)
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        mx_tensor.from_pretrained(tmp_path)


def test_a_missing_scale_is_named_by_both_loaders(tmp_path):
    quantize_(model := tiny("Llama"), FP4)
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {
        name: t.clone() for name, t in load_file(file).items() if name != "model.layers.1.mlp.up_proj.weight.scale"
    }
    save_file(tensors, file, model.hf_quantizer.get_state_dict_and_metadata(model)[1])
    for load in (mx_tensor.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match=r"up_proj\.weight\.scale is missing"):
            load(tmp_path)

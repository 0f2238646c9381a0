import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_same, edit_config, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, dequantize_, quantize_
from mx_tensor.integrations.transformers import quantizer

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


def test_a_reader_that_knows_nothing_of_mx_fails(tmp_path, monkeypatch):
    quantize_(model := tiny("Llama"), MXInferenceConfig(weight="mxfp8"))
    mx_tensor.export(model, tmp_path, layout="mx_tensor")
    assert_same(mx_tensor.from_pretrained(tmp_path), model)
    config = copy.deepcopy(model.config)
    theirs = transformers.PreTrainedModel._load_pretrained_model.__wrapped__
    monkeypatch.setattr(transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(theirs))
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, config=config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 128}, "shape of model.layers.0.mlp.down_proj.weight"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"quantization_config": "mx_tensor"}, '"quant_method": "mx_tensor"'),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "never run"),
        ({"architectures": ["pipeline"]}, "no model class 'pipeline'"),
        ({"quantization_config": {"quant_method": "mx_tensor", "version": 99}}, "upgrade mx_tensor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized by 'gptq'"),
    ],
)
def test_a_config_that_does_not_fit(change, message, tmp_path):
    quantize_(model := tiny("Llama"), FP4)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **change)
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


def test_weights_that_a_checkpoint_joins_stay_packed_or_are_refused(tmp_path):
    quantize_(model := tiny("NomicBert"), FP4)
    model.save_pretrained(tmp_path)
    for load in (mx_tensor.from_pretrained, type(model).from_pretrained):
        assert_same(load(tmp_path), model)
    quantize_(mixed := tiny("NomicBert"), {"*.q_proj": None, "*": FP4})
    for call, message in (
        (lambda: mx_tensor.export(model, tmp_path), "cannot hold .*k_proj"),
        (lambda: mixed.save_pretrained(tmp_path), "k_proj.*could not stay packed"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_variants_subfolders_and_stale_files_never_give_another_model(tmp_path):
    first, second = tiny("Llama"), tiny("Llama")
    first.save_pretrained(tmp_path / "dense")
    second.model.layers[1].mlp.up_proj.weight = second.model.layers[0].mlp.up_proj.weight  # a tie of the user's own
    for model in (first, second):
        quantize_(model, FP4)
    first.save_pretrained(tmp_path)
    second.save_pretrained(tmp_path, variant="b")
    second.save_pretrained(tmp_path / "sub")
    second.save_pretrained(stale := tmp_path / "stale", max_shard_size="20KB")
    (tmp_path / "dense" / "model.safetensors").rename(stale / "model.safetensors")
    for loaded in (
        type(first).from_pretrained(tmp_path, variant="b"),
        mx_tensor.from_pretrained(tmp_path, subfolder="sub"),
    ):
        assert all(torch.equal(loaded.get_parameter(name), t) for name, t in second.state_dict().items())
    for folder, options, message in (
        (tmp_path, {"variant": "b"}, "variant"),
        (tmp_path, {"device_map": {"": "disk"}}, "disk"),
        (stale, {}, "hides the quantized shards"),
    ):
        with pytest.raises(ValueError, match=message):
            mx_tensor.from_pretrained(folder, **options)


@pytest.mark.parametrize("name", ["MXQuantizationConfig", "MXQuantizer", "_Pack"])
def test_the_classes_that_pickled_models_name_are_still_there(name):
    assert pickle.loads(f"cmx_tensor.integrations.quantizer\n{name}\n.".encode()).__name__ == name


def test_the_config_that_a_pickled_submodel_kept_from_its_load():
    """As commit 4411328 left it in the encoder of a T5, with a record for each packed weight."""
    config = pickle.loads((Path(__file__).parents[2] / "fixtures" / "loaded_config_v1.pkl").read_bytes())
    assert pickle.loads(pickle.dumps(config)).to_dict() == {"quant_method": "mx_tensor", "version": 1}


def test_layers_that_a_model_keeps_in_float32_stay_so(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model = mx_tensor.from_pretrained(tmp_path, dtype=torch.float16, quantization_config=FP4)
    model.save_pretrained(tmp_path)
    for loaded in (model, mx_tensor.from_pretrained(tmp_path), type(model).from_pretrained(tmp_path)):
        layer = loaded.encoder.block[0].layer[1].DenseReluDense
        assert (layer.wi.weight.dtype, layer.wo.weight.dtype, layer.wo.weight.format) == (
            torch.float16,
            torch.float32,
            "mxfp4",
        )

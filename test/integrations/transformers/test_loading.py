"""What both loaders, ours and transformers' own, accept and refuse."""

import copy
import itertools
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_experts import packed_names, tiny_moe
from tiny_models import assert_same, edit_config, output, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, MXQATConfig, dequantize_, quantize_

FP4 = MXInferenceConfig(weight="mxfp4")
ON_LOAD = {"quantization_config": mx_tensor.MXQuantizationConfig(FP4)}
CLASSIFIER = transformers.AutoModelForSequenceClassification
LOADERS = mx_tensor.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained


def saved(folder, family="Llama", config=FP4, **changes):
    model = tiny(family, **changes)
    if config is not None:
        quantize_(model, config)
    model.save_pretrained(folder)
    return model


def edit_weights(folder, without=None, extra=None, file="model.safetensors"):
    with safe_open(folder / file, "pt") as opened:
        metadata = opened.metadata()
        tensors = {name: opened.get_tensor(name).clone() for name in opened.offset_keys() if name != without}
    save_file(tensors | (extra or {}), folder / file, metadata)


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_no_weight_is_left_random(name, tmp_path):
    for kind, config in (("packed", FP4), ("dense", None)):
        saved(tmp_path / kind, config=config, tie_word_embeddings=False)
        edit_weights(tmp_path / kind, without=name)
    loads = [(load, *case) for load in LOADERS for case in (("packed", {}), ("dense", ON_LOAD))]
    loads.append((mx_tensor.from_pretrained, "dense", {}))
    if name == "model.norm.weight":
        loads += [(other.from_pretrained, "packed", {}) for other in (CLASSIFIER, transformers.AutoModel)]
    for load, kind, options in loads:
        with pytest.raises(ValueError, match=rf"lacks (model\.)?{name.removeprefix('model.')}, which would be left"):
            load(tmp_path / kind, **options)
    # A load that has nothing to do with us is as tolerant as ever.
    assert LOADERS[1](tmp_path / "dense", output_loading_info=True)[1]["missing_keys"] == {name}


@pytest.mark.parametrize("architectures", [["LlamaForCausalLM"], ["LlamaModel"], None])
def test_no_packed_weight_is_left_unused(architectures, tmp_path):
    saved(tmp_path)
    edit_config(tmp_path, num_hidden_layers=1, architectures=architectures)
    for load in (*LOADERS, CLASSIFIER.from_pretrained):
        with pytest.raises(ValueError, match=r"has the packed model\.layers\.1\.mlp\.down_proj"):
            load(tmp_path)


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4", "gpt-oss"])
def test_an_export_whose_config_lost_its_quantization_is_refused(kind, tmp_path):
    if kind == "gpt-oss":
        quantize_(model := tiny_moe("GptOss"), {"*.experts": FP4})
        mx_tensor.export(model, tmp_path, kind)
    else:
        quantize_(model := tiny("Llama"), MXInferenceConfig(weight=kind))
        mx_tensor.export(model, tmp_path)
    mx_tensor.from_pretrained(tmp_path).config.save_pretrained(tmp_path)
    for load, options in itertools.product(LOADERS, ({}, ON_LOAD)):
        with pytest.raises(ValueError, match="quantization_config"):
            load(tmp_path, **options)


def test_our_files_need_no_word_in_the_config_and_may_hold_more(tmp_path):
    model = saved(tmp_path)
    edit_weights(tmp_path, extra={"mtp.fc.weight": torch.ones(4, 64)})
    model.config.save_pretrained(tmp_path)
    for load in LOADERS:
        assert_same(load(tmp_path), model)
        with pytest.raises(ValueError, match="already quantized"):
            load(tmp_path, **ON_LOAD)


@pytest.mark.parametrize(("family", "head"), [("Llama", "score"), ("Bert", "classifier")])
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_new_head_is_dense_and_trains(family, head, is_packed, tmp_path):
    source = saved(tmp_path, family, FP4 if is_packed else None, pad_token_id=0)
    if not is_packed:
        quantize_(source, FP4)
    model = CLASSIFIER.from_pretrained(tmp_path, **{} if is_packed else ON_LOAD)
    # BERT's pooler is new too, and its packed head is dropped.
    assert packed_names(model) == {name for name in packed_names(source) if not name.startswith("cls.")}
    model(torch.tensor([[1, 2, 3]]), labels=torch.tensor([1])).loss.backward()
    assert model.get_submodule(head).weight.grad.abs().sum() > 0

    (model if is_packed else model.dequantize()).save_pretrained(tmp_path)
    options = {"num_labels": 5} | ({} if is_packed else ON_LOAD)
    for load in (CLASSIFIER.from_pretrained, mx_tensor.from_pretrained):
        with pytest.raises(ValueError, match=f"shape of {head}"):
            load(tmp_path, **options)
        weight = load(tmp_path, ignore_mismatched_sizes=True, **options).get_submodule(head).weight
        assert (type(weight), weight.shape, weight.requires_grad) == (torch.nn.Parameter, (5, 64), True)


def test_what_a_class_never_saves_is_not_missed_by_another(tmp_path):
    sizes = {
        f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 64))
    }
    config = transformers.MarianConfig(vocab_size=96, d_model=64, pad_token_id=0, decoder_start_token_id=0, **sizes)
    quantize_(model := transformers.MarianMTModel(config), FP4)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(loaded.encoder.embed_positions.weight, model.model.encoder.embed_positions.weight)


@pytest.mark.parametrize("config", [FP4, None])
def test_without_architectures_the_weights_tell_the_class(config, tmp_path):
    for is_tied in (True, False):
        model = saved(tmp_path, config=config, tie_word_embeddings=is_tied)
        edit_config(tmp_path, architectures=None)
        assert_same(mx_tensor.from_pretrained(tmp_path), model)
    model.model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=None)
    assert type(mx_tensor.from_pretrained(tmp_path)) is transformers.LlamaModel
    edit_weights(tmp_path, extra={"own_head.weight": torch.ones(3, 64)})
    with pytest.raises(ValueError, match=r'fit LlamaModel, except for own_head\.weight; add "architectures"'):
        mx_tensor.from_pretrained(tmp_path)
    saved(tmp_path, "Bert", config)
    edit_config(tmp_path, architectures=None)
    with pytest.raises(ValueError, match='fit BertForMaskedLM, BertLMHeadModel; add "architectures"'):
        mx_tensor.from_pretrained(tmp_path)


@pytest.mark.parametrize("layout", ["mx_tensor", "compressed-tensors", None])
def test_the_callers_config_is_used_and_left_as_it_was(layout, tmp_path):
    model = saved(folder := tmp_path / "model", config=layout and FP4)
    if layout:
        mx_tensor.export(model, folder, layout)
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.25)
    config.save_pretrained(tmp_path)
    before = copy.deepcopy(config)
    for given in (config, tmp_path, str(tmp_path / "config.json")):
        loaded = mx_tensor.from_pretrained(folder, config=given, use_cache=False)
        assert (loaded.model.norm.variance_epsilon, loaded.config.use_cache) == (0.25, False)
        assert packed_names(loaded) == packed_names(model)
    assert config == before


def test_a_quantization_config_that_is_no_config_gets_the_cure(tmp_path):
    saved(tmp_path, config=None)
    with pytest.raises(TypeError, match=r'such as MXInferenceConfig\(weight="mxfp4"\), not .mx_tensor'):
        mx_tensor.from_pretrained(tmp_path, quantization_config="mx_tensor")
    for fields in ({"quant_method": "mx_tensor"}, ON_LOAD["quantization_config"].to_dict()):
        with pytest.raises(ValueError, match="to quantize a dense one, give"):
            LOADERS[1](tmp_path, quantization_config=fields)


def test_a_loaded_models_config_serves_again(tmp_path):
    model, load = saved(tmp_path / "packed"), LOADERS[1]
    assert_same(load(tmp_path / "packed", config=(config := load(tmp_path / "packed").config)), model)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = load(tmp_path, **ON_LOAD)
    assert len(packed_names(model)) == 14
    assert_same(load(tmp_path, config=model.config), model)


def test_a_packed_pooler_may_be_declined(tmp_path):
    quantize_(model := transformers.BertModel(tiny("Bert").config), FP4)
    model.save_pretrained(tmp_path)
    loaded = transformers.BertModel.from_pretrained(tmp_path, add_pooling_layer=False)
    assert packed_names(model) - packed_names(loaded) == {"pooler.dense.weight"}


def test_however_it_was_loaded_a_model_is_sized_dequantized_and_trained(tmp_path):
    model = saved(tmp_path / "dense", config=None)
    quantize_(model, FP4)
    model.save_pretrained(tmp_path / "packed")
    (assigned := tiny("Llama")).load_state_dict(model.state_dict(), assign=True)
    models = [assigned, *(load(tmp_path / "packed") for load in LOADERS), LOADERS[1](tmp_path / "dense", **ON_LOAD)]
    for loaded in models[1:]:
        # Fourteen matrices at 17 bytes for 32 values, and the embedding and five norms at 2 bytes a value.
        size = 2 * (4 * 64 * 64 + 3 * 64 * 96) * 17 // 32 + 2 * (96 * 64 + 5 * 64)
        assert loaded.get_memory_footprint(return_buffers=False) == size
        assert loaded.get_memory_footprint() == size + sum(buffer.nbytes for buffer in loaded.buffers())
    for loaded in models:
        assert loaded.dequantize(torch.float32) is loaded and loaded.dtype == torch.float32
        assert not packed_names(loaded) and not hasattr(loaded.config, "quantization_config")
        assert all(torch.equal(loaded.get_parameter(name), t.float()) for name, t in model.state_dict().items())
        quantize_(loaded, MXQATConfig())
        loaded(torch.tensor([[1, 2, 3]])).logits.sum().backward()
        assert sum(loaded.get_parameter(name).grad is not None for name in packed_names(model)) == 14


def test_jamba_computes_the_same_after_a_reload(tmp_path):
    model = saved(tmp_path / "dense", "Jamba", None, initializer_range=0.2)
    for name, p in model.named_parameters():
        if name.endswith("dt_proj.bias"):
            torch.nn.init.normal_(p)
    model.save_pretrained(tmp_path / "dense")
    quantize_(model, config := MXInferenceConfig(weight="mxfp4", activation="mxfp8"))
    model.save_pretrained(tmp_path)
    for load in LOADERS:
        assert_same(load(tmp_path), model)
    assert_same(mx_tensor.from_pretrained(tmp_path / "dense", quantization_config=config), model)


@pytest.mark.parametrize(("task", "auto"), [("CAUSAL_LM", transformers.AutoModelForCausalLM), ("SEQ_CLS", CLASSIFIER)])
def test_an_adapters_folder_loads_over_its_packed_base(task, auto, tmp_path):
    peft, folder = pytest.importorskip("peft"), tmp_path / "adapter"
    base = saved(tmp_path / "base", pad_token_id=0)
    lora = peft.LoraConfig(task_type=task, init_lora_weights=False, use_dora=task == "SEQ_CLS")
    tuned = peft.get_peft_model(auto.from_pretrained(tmp_path / "base"), lora, autocast_adapter_dtype=False).eval()
    tuned.save_pretrained(folder)
    # transformers leaves DoRA's magnitudes unread, and older versions an adapter's head, over a dense base too.
    for load in (mx_tensor.from_pretrained, *[auto.from_pretrained] * (task == "CAUSAL_LM")):
        loaded = load(folder)
        assert len(packed_names(loaded)) == len(packed_names(base))
        assert torch.equal(output(loaded), output(tuned))
    dequantize_(tuned)
    assert not any(p.requires_grad for name, p in tuned.named_parameters() if "base_layer" in name)

    file = "adapter_model.safetensors"
    edit_weights(folder, without=max(load_file(folder / file)), file=file)
    with pytest.raises(ValueError, match=r"adapter in .* lacks"):
        mx_tensor.from_pretrained(folder)
    (folder / file).unlink()
    with pytest.raises(ValueError, match=r"give that to peft\.PeftModel\.from_pretrained"):
        mx_tensor.from_pretrained(folder)


@pytest.mark.parametrize("grown", ["num_hidden_layers", "num_local_experts"])
def test_loading_takes_work_in_proportion_to_the_tensors(grown, tmp_path):
    def calls(size):
        quantize_(model := tiny_moe("Mixtral", **{"num_hidden_layers": 1, "num_local_experts": 2, grown: size}), FP4)
        model.save_pretrained(tmp_path)
        count = 0

        def counting(frame, *_):
            nonlocal count
            # The cache of regular expressions overflows at some size, which is a step and not a slope.
            count += frame.f_globals.get("__name__", "").partition(".")[0] not in ("re", "enum")

        sys.setprofile(counting)
        try:
            mx_tensor.from_pretrained(tmp_path)
        finally:
            sys.setprofile(None)
        return count

    _, few, some, many = map(calls, (2, 2, 6, 22))
    assert (many - some) / 16 < 1.1 * (some - few) / 4

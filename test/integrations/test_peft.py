import copy
import pickle
from pathlib import Path

import pytest
import torch
from tiny_models import assert_same, output, tiny, transformers
from torch import nn

import mx_tensor
from mx_tensor import MXInferenceConfig, MXQATConfig, MXTensor, MXTrainingConfig, dequantize_, quantize_

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:.*pin_memory", "ignore:Could not find a config"
)
FP4 = MXInferenceConfig(weight="mxfp4")
TOKENS = torch.arange(8 * 7).view(8, 7)


def lora(**fields):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | fields)


def packed_and_plain(family, device="cpu"):
    """In float32, so that a small change shows; and a twin with the same values, in which PEFT is on its own."""
    quantize_(packed := tiny(family).to(device, torch.float32), FP4)
    dequantize_(plain := copy.deepcopy(packed))
    return packed, plain


def adapted(model, config):
    """With a change that is far smaller than fp4's steps."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config))
    for p in model.parameters():
        if p.requires_grad:
            p.data += 0.002 * torch.randn_like(p)
    return model.eval()


def packed_bytes(model):
    weights = [p for p in model.parameters() if isinstance(p, MXTensor)]
    assert weights and not any(p.requires_grad for p in weights)
    return torch.cat([part.flatten().cpu() for p in weights for part in (p._data, p._scale)])


def assert_near(got, want, unchanged):
    assert (got - want).norm() < 0.02 * (unchanged - want).norm()


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("use_dora", [False, True])
def test_gradients_match_plain_weights_and_no_weight_is_kept_dense(family, use_dora, device):
    ours, theirs = (adapted(model, lora(use_dora=use_dora)) for model in packed_and_plain(family, device))
    tokens, saved = TOKENS[:1, :5].to(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = ours(tokens, labels=tokens).loss
    for each in (loss, theirs(tokens, labels=tokens).loss):
        each.backward()
    got, want = (torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (ours, theirs))
    assert (got - want).norm() < 5e-3 * want.norm()
    assert any(isinstance(t, MXTensor) for t in saved)
    if not use_dora:
        dense = {t.data_ptr() for t in saved if not isinstance(t, MXTensor) and t.numel() >= 64 * 64}
        assert dense == {ours.lm_head.weight.data_ptr()}


@pytest.mark.parametrize(
    ("family", "config", "safe_merge"),
    [
        ("Llama", lora(), False),
        ("GPT2", lora(), True),
        ("Llama", lora(use_dora=True), False),
        ("GPT2", lora(use_dora=True), True),
        ("Llama", peft.IA3Config(), False),
    ],
)
def test_merging_keeps_a_small_change(family, config, safe_merge, device):
    packed, plain = packed_and_plain(family, device)
    unchanged, before = output(packed), packed_bytes(packed)
    want, model = output(adapted(plain, config)), pickle.loads(pickle.dumps(adapted(packed, config)))
    model.merge_adapter(safe_merge=safe_merge)
    assert_near(output(model), want, unchanged)
    model.unmerge_adapter()
    assert torch.equal(packed_bytes(model), before)
    assert_near(output(model.merge_and_unload(safe_merge=safe_merge)), want, unchanged)


@pytest.mark.parametrize("config", [lora(use_dora=True), peft.IA3Config()])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_into_weights_assigned_after_the_adapter(config, safe_merge):
    packed, model = (adapted(each, config) for each in packed_and_plain("Llama"))
    want = output(model)
    with model.disable_adapter():
        unchanged = output(model)
    model.load_state_dict(copy.deepcopy(packed.state_dict()), assign=True)
    model.merge_adapter(safe_merge=safe_merge)
    assert_near(output(model), want, unchanged)
    model.unmerge_adapter()
    assert torch.equal(packed_bytes(model), packed_bytes(packed))


def test_an_older_pickle_of_a_merged_model():
    pytest.importorskip("peft", "0.22", "it was made with this version")
    saved = torch.load(Path(__file__).parents[1] / "fixtures/peft_model_v1.pt", weights_only=False)
    model, x = saved["model"], saved["x"]
    torch.testing.assert_close(model(x), saved["y"])
    model[0].unmerge()
    assert isinstance(model[0].base_layer.weight, MXTensor)
    torch.testing.assert_close(model(x), saved["y"])


def test_a_layer_class_that_is_defined_later_merges_into_a_plain_weight():
    class Nudge(nn.Module, peft.tuners.tuners_utils.BaseTunerLayer):
        def merge(self):
            self.base_layer.weight.data = self.base_layer.weight + 1e-3
            self.merged_adapters = ["default"]

    quantize_(base := nn.Linear(32, 2), FP4)
    want, layer = base.weight.dequantize() + 1e-3, Nudge()
    layer.base_layer = base
    layer.merge()
    assert torch.equal(base.weight, want)


def test_stacked_adapters_are_unmerged_one_by_one():
    quantize_(base := nn.Linear(32, 2), FP4)
    config, before = lora(init_lora_weights=False), base.weight.dequantize()
    inner = peft.tuners.lora.Linear(base, "a", r=4, config=config)
    outer = peft.tuners.lora.Linear(inner, "b", r=4, config=config)
    for step in (inner.merge, outer.merge, inner.unmerge):
        step()
    torch.testing.assert_close(base.weight, before + outer.get_delta_weight("b"))


def test_an_old_peft_is_refused_only_with_packed_weights(monkeypatch):
    monkeypatch.setattr(peft, "__version__", "0.17.1")
    packed, plain = packed_and_plain("Llama")
    adapted(plain, lora()).merge_and_unload()
    with pytest.raises(RuntimeError, match=r"need PEFT 0\.19\.1 or later, and this is 0\.17\.1; pip install"):
        adapted(packed, lora())


def test_two_dora_adapters_merge_and_a_failed_merge_loses_nothing():
    packed, plain = packed_and_plain("Llama")
    unchanged, before = output(packed), packed_bytes(packed)
    ours, theirs = (adapted(model, lora(use_dora=True)) for model in (packed, plain))
    for model in (ours, theirs):
        torch.manual_seed(2)
        model.add_adapter("other", lora(use_dora=True, init_lora_weights=False))
        model.merge_adapter(["default", "other"])
    assert_near(output(ours), output(theirs), unchanged)
    ours.unmerge_adapter()
    packed.model.layers[0].self_attn.q_proj.lora_B["default"].weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs detected"):
        ours.merge_adapter(safe_merge=True)
    assert torch.equal(packed_bytes(ours), before)


def test_from_checkpoint_to_checkpoint(tmp_path):
    quantize_(base := tiny("Llama"), FP4)
    base.save_pretrained(tmp_path / "base")
    model = adapted(mx_tensor.from_pretrained(tmp_path / "base"), lora())
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(mx_tensor.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(output(loaded), output(model)) and torch.equal(packed_bytes(loaded), packed_bytes(base))

    merged = loaded.merge_and_unload()
    merged.save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), merged)
    quantize_(merged, MXInferenceConfig(weight="mxfp8"))
    merged.save_pretrained(tmp_path / "packed")
    assert_same(mx_tensor.from_pretrained(tmp_path / "packed"), merged)


def test_save_pretrained_saves_the_state_dict_that_it_is_given(tmp_path):
    (packed, plain), (other, other_plain) = packed_and_plain("Llama"), packed_and_plain("Llama")
    for index, (model, source) in enumerate([(packed, other), (packed, other_plain), (plain, other), (packed, packed)]):
        model.save_pretrained(folder := tmp_path / str(index), state_dict=source.state_dict())
        assert ("quantization_config" in (folder / "config.json").read_text()) == (source is not other_plain)
        assert_same(mx_tensor.from_pretrained(folder), copy.deepcopy(source))
    assert not hasattr(plain, "hf_quantizer") and not hasattr(plain.config, "quantization_config")


def test_save_pretrained_above_and_below_what_was_quantized(tmp_path):
    model = tiny("Llama")
    quantize_(model.model.layers[1], FP4)
    model.save_pretrained(tmp_path / "whole")
    assert_same(mx_tensor.from_pretrained(tmp_path / "whole"), model)
    type(model).from_pretrained(tmp_path / "whole").model.save_pretrained(tmp_path / "body")
    body = mx_tensor.from_pretrained(tmp_path / "body")
    assert type(body) is type(model.model) and torch.equal(packed_bytes(body), packed_bytes(model))


def test_adapters_that_transformers_added_are_saved_alone(tmp_path):
    model, plain = packed_and_plain("Llama")
    model.add_adapter(lora(init_lora_weights=False))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(output(peft.PeftModel.from_pretrained(plain, tmp_path)), output(model))


@pytest.mark.parametrize("filter_fn", [None, lambda module, name: "layers" in name])
def test_quantizing_after_adding_adapters_leaves_them_trainable(filter_fn):
    model = adapted(tiny("Llama", tie_word_embeddings=False).float(), lora(r=32, modules_to_save=["lm_head"]))
    trainable = [p for p in model.parameters() if p.requires_grad]
    report = quantize_(model, FP4, filter_fn)
    assert {layer.name.rpartition(".")[2] for layer in report.layers if layer.format} == {"base_layer"}
    assert all(a is b for a, b in zip(trainable, (p for p in model.parameters() if p.requires_grad), strict=True))
    want = output(model)
    torch.testing.assert_close(output(model.merge_and_unload()), want)


def test_a_packed_classifier_is_trained_as_a_plain_copy():
    quantize_(model := tiny("ViT").float(), FP4)
    values = model.classifier.weight.dequantize()
    with torch.no_grad():
        model = peft.get_peft_model(model, lora(modules_to_save=["classifier"]))
    model(torch.randn(2, 3, 16, 16)).logits.sum().backward()
    weight = model.classifier.modules_to_save["default"].weight
    assert type(weight) is nn.Parameter and torch.equal(weight, values) and weight.grad.any()


def test_trainable_tokens_of_a_packed_embedding_are_plain():
    quantize_(packed := tiny("Llama", tie_word_embeddings=False).float(), FP4, lambda module, name: True)
    dequantize_(plain := copy.deepcopy(packed))
    unchanged, config = output(packed), lora(trainable_token_indices=list(range(48)))
    ours, theirs = (adapted(model, config) for model in (packed, plain))
    assert_near(output(ours), output(theirs), unchanged)
    assert_near(output(ours.merge_and_unload()), output(theirs), unchanged)


def test_merging_into_a_tied_head_leaves_the_embedding(tmp_path):
    quantize_(model := tiny("Llama").float(), FP4, lambda module, name: True)
    model.save_pretrained(tmp_path)
    unchanged = output(model := mx_tensor.from_pretrained(tmp_path))
    with pytest.warns(UserWarning, match="tie"):
        want = output(model := adapted(model, lora(target_modules=["lm_head"])))
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_near(output(mx_tensor.from_pretrained(tmp_path / "merged")), want, unchanged)


def test_lora_on_torchs_attention():
    quantize_(packed := nn.Sequential(nn.TransformerEncoderLayer(64, 2, 64, 0)), FP4)
    dequantize_(plain := copy.deepcopy(packed))
    x, before = torch.randn(3, 2, 64), packed_bytes(packed)
    unchanged = packed(x)
    ours, theirs = (adapted(model, lora(target_modules=["self_attn"])) for model in (packed, plain))
    assert_near(ours(x), theirs(x), unchanged)
    assert torch.equal(packed_bytes(ours).sort().values, before.sort().values)
    assert_near(ours.merge_and_unload()(x), theirs(x), unchanged)


@pytest.mark.parametrize("method", ["pissa", "pissa_niter_2", "olora"])
def test_initialisations_that_rewrite_the_weight_are_refused(method):
    model, _ = packed_and_plain("Llama")
    before = packed_bytes(model)
    with pytest.raises(RuntimeError, match="add the adapter to the plain model, and call quantize_ after"):
        peft.get_peft_model(model, lora(init_lora_weights=method))
    assert torch.equal(packed_bytes(model), before)


def train(model, folder, device, resume=None):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 8}
    settings |= {"gradient_checkpointing": True, "bf16": True, "use_cpu": device == "cpu", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, report_to=[], logging_steps=1, **settings)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume and str(folder / resume))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_trainer_trains_and_resumes_lora(family, device, tmp_path):
    quantize_(base := tiny(family), FP4)
    prepare = peft.prepare_model_for_kbit_training if family == "GPT2" else lambda model: model
    model, resumed = (peft.get_peft_model(prepare(copy.deepcopy(base)), lora(task_type="CAUSAL_LM")) for _ in range(2))
    losses = train(model, tmp_path, device)
    assert losses[-1] < losses[0] - 0.02
    assert train(resumed, tmp_path, device, "checkpoint-2") == pytest.approx(losses, abs=2e-3)
    assert torch.equal(packed_bytes(model), packed_bytes(base))


@pytest.mark.parametrize(("family", "config"), [("GPT2", MXTrainingConfig()), ("Llama", MXQATConfig(weight="mxfp4"))])
def test_trainer_trains_master_weights_and_saves_them_plain(family, config, device, tmp_path):
    quantize_(model := tiny(family).float(), config)
    losses = train(model, tmp_path, device)
    assert losses[-1] < losses[0] - 0.2
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(saved.to(device).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_loading_takes_no_training_config():
    with pytest.raises(TypeError, match="load the model and then call quantize_"):
        mx_tensor.MXQuantizationConfig({"*": MXQATConfig()})

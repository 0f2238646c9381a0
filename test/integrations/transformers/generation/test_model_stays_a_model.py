"""After optimize_for_generation_, a model is saved, changed and freed like any other."""

import copy
import gc
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from tiny_decoders import assert_as_ordinary, generate, prompt, tiny_decoder
from tiny_models import assert_same

import mx_tensor
from mx_tensor import MXInferenceConfig, dequantize_, optimize_for_generation_, quantize_
from mx_tensor.integrations.transformers.generation import fingerprint, joining, optimize


def attention_layers(model):
    return next(joining.siblings_in(model.model))


@pytest.mark.parametrize("fmt", ["mxfp4", None])
def test_joined_projections_are_held_once_and_saved_as_before(graph_device, tmp_path, fmt):
    model = tiny_decoder("Qwen2", graph_device, torch.bfloat16, fmt)
    before, parameters = copy.deepcopy(model), list(model.parameters())
    q, k, v = (layer.weight for layer in attention_layers(model))
    old = weakref.ref((k._data if fmt else k).untyped_storage())
    optimize_for_generation_(model)
    assert old() is None and all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert v.data_ptr() - k.data_ptr() == (k.data_ptr() - q.data_ptr()) // 2 == 32 * 64 * (0.5 if fmt else 2)
    x = torch.randn(3, 64).to(graph_device, torch.bfloat16)
    apart = torch.cat([layer(x) for layer in attention_layers(before)], 1)
    torch.testing.assert_close(joining.project(x, attention_layers(model)), apart)

    assert len(pickle.dumps(model)) < 1.01 * len(pickle.dumps(before))
    model.save_pretrained(tmp_path)
    safetensors.torch.save_model(model, tmp_path / "other.safetensors") if fmt is None else None
    for twin in (
        mx_tensor.from_pretrained(tmp_path).to(graph_device),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_same(twin, before)
        assert twin not in optimize.ENGINES


def test_what_cannot_be_joined_is_left_as_it_is(graph_device):
    configs = {"*.0.*.k_proj": MXInferenceConfig(weight="mxfp8"), "*": MXInferenceConfig(weight="mxfp4")}
    model = tiny_decoder("Llama", graph_device, quantization=configs)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    report = optimize_for_generation_(model)
    assert report.not_done[0].startswith("2 groups") and report.done[1].startswith("2 groups")
    assert_as_ordinary(model, report, prompt(model, 1), max_new_tokens=2)


def other_weights(model):
    torch.manual_seed(1)
    return tiny_decoder("Llama", model.device, num_hidden_layers=1).state_dict()


def dequantize_and_write(model):
    dequantize_(model)
    attention_layers(model)[1].weight.data.mul_(2)


def quantize_again(model):
    dequantize_(model)
    quantize_(model, MXInferenceConfig(weight="mxfp8", activation="mxfp4"))


def move_and_write(model):
    device = model.device
    model.to("cpu", torch.float64).to(device, torch.float32).load_state_dict(other_weights(model))


CHANGES = {
    "load_state_dict": (lambda model: model.load_state_dict(other_weights(model)), 1),
    "assign": (lambda model: model.load_state_dict(other_weights(model), assign=True), 2),
    "to": (move_and_write, 2),
    "dequantize_": (dequantize_and_write, 2),
    "quantize_": (quantize_again, 2),
    "a setting": (lambda model: setattr(model.model.norm, "variance_epsilon", 1.0), 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_never_served_from_a_stale_graph(graph_device, change):
    model = tiny_decoder("Llama", graph_device, num_hidden_layers=1)
    report, inputs = optimize_for_generation_(model), prompt(model, 1)
    before, (apply, graphs) = generate(model, inputs, max_new_tokens=2), CHANGES[change]
    # Held, so that new weights cannot come to lie where the old ones did.
    old = fingerprint.fingerprint_of(model)
    apply(model)
    after = assert_as_ordinary(model, report, inputs, max_new_tokens=2)
    assert not torch.allclose(after.logits[1], before.logits[1], atol=1e-2)
    keys = [key for key, _ in optimize.ENGINES[model].graphs]
    assert len(keys) == graphs and keys[0] == old.key


def test_adapters_that_come_change_and_go(graph_device):
    peft = pytest.importorskip("peft")
    model = tiny_decoder("Llama", graph_device, num_hidden_layers=1)
    report, inputs, seen = optimize_for_generation_(model), prompt(model, 1), []

    def check(model):
        seen.append(assert_as_ordinary(model, report, inputs, max_new_tokens=2).logits[1])

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    assert optimize_for_generation_(adapted) is report
    check(adapted)
    with adapted.disable_adapter():
        check(adapted)
    attention_layers(model)[2].set_scale("default", 3)
    check(adapted)
    adapted(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.optim.SGD([p for p in adapted.parameters() if p.requires_grad], 0.1).step()
    check(adapted)
    # The optimizer wrote in place.
    assert len(optimize.ENGINES[model].graphs) == 3
    # Only merging leaves the logits as they were.
    check(adapted.merge_and_unload())
    assert [at for at in range(4) if torch.allclose(seen[at], seen[at + 1], atol=1e-3)] == [3]


@pytest.mark.gpu
def test_the_graphs_hold_neither_the_model_nor_its_weights():
    model = tiny_decoder("Llama", "cuda", torch.bfloat16)
    optimize_for_generation_(model)
    generate(model, prompt(model))
    weight = weakref.ref(attention_layers(model)[0].weight._data.untyped_storage())
    [graph] = map(weakref.ref, optimize.ENGINES[model].graphs.values())
    model.cpu()
    assert weight() is None
    del model
    gc.collect()
    assert graph() is None

"""An MXCache under `optimize_for_generation_`."""

import pytest
import torch
from attention_oracle import rounding_cache, values_of
from tiny_decoders import REPLAYED, generate, prompt, tiny_decoder

import mx_tensor
from mx_tensor import optimize_for_generation_
from mx_tensor.integrations.transformers.cache import layer
from mx_tensor.integrations.transformers.generation import rings

pytestmark = pytest.mark.filterwarnings(
    "ignore:`past_key_values` is deprecated"
)  # transformers 5.17 has no other name.


def assert_replayed_as_rounded(model, report, inputs, cache, tolerance, **options):
    """One forward pass scores the tokens that were generated, so that a near tie cannot set the two apart."""
    got = generate(model, inputs, past_key_values=cache, **options)
    assert report.last_call == REPLAYED
    tokens, logits = got.sequences[:, :-1], torch.stack(got.logits, 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, logits.shape[1] - 1), value=1)
    dense, positions = rounding_cache(model.config, *cache.formats), (mask.cumsum(1) - 1).clamp(0)
    with torch.no_grad():
        want = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=dense).logits
    want = want[:, -logits.shape[1] :].float()
    assert ((logits - want).norm(dim=-1) / want.norm(dim=-1)).max() < tolerance
    for ours, theirs in zip(cache.layers, dense.layers, strict=True):
        assert ours.get_seq_length() == tokens.shape[1]
        for t, expected in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
            last = expected[:, :, -3:].cpu().float()
            assert t.shape == expected.shape and (values_of(t)[:, :, -3:] - last).norm() / last.norm() < tolerance
    return {"input_ids": got.sequences, "attention_mask": torch.nn.functional.pad(mask, (0, 1), value=1)}


def test_sinks_a_window_and_padding_as_the_cache_grows_and_is_used_again(graph_device, monkeypatch):
    monkeypatch.setattr(rings, "_LEAST_ROOM", 1)
    monkeypatch.setattr(layer, "_LEAST_ROOM", 0)
    model = tiny_decoder("GptOss", graph_device, quantization=None)
    report, cache = optimize_for_generation_(model), mx_tensor.MXCache(model.config, keys="mxfp6", values="mxfp4")
    inputs = assert_replayed_as_rounded(model, report, prompt(model, length=4), cache, 1e-3, max_new_tokens=4)
    assert_replayed_as_rounded(model, report, inputs, cache, 1e-3, max_new_tokens=2)


def test_each_kind_of_cache_has_its_own_graph(graph_device):
    model = tiny_decoder("Qwen3", graph_device, quantization=None, num_hidden_layers=1)
    report, inputs = optimize_for_generation_(model), prompt(model, batch=1)
    generate(model, inputs, max_new_tokens=2)
    for fmt in ("mxfp8", "mxfp4"):
        assert_replayed_as_rounded(model, report, inputs, mx_tensor.MXCache(model.config, fmt), 1e-3, max_new_tokens=2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
def test_a_long_call_in_16_bits(family):
    sizes = {"head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2, "initializer_range": 0.05}
    model = tiny_decoder(family, "cuda", torch.bfloat16, **sizes)
    report, cache = optimize_for_generation_(model), mx_tensor.MXCache(model.config, "mxint8")
    assert_replayed_as_rounded(model, report, prompt(model, 3, 200), cache, 0.06, max_new_tokens=300)

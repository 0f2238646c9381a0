"""MXCache, against a dense cache that rounds each token as the oracle does."""

import copy
import io
import pickle

import oracle
import pytest
import torch
from attention_oracle import rounding_cache, values_of
from expecttest import assert_expected_inline
from tiny_decoders import WINDOW, generate, prompt, tiny_decoder
from tiny_models import transformers

import mx_tensor
from mx_tensor import on_fallback
from mx_tensor.backends.common import casts

pytestmark = pytest.mark.filterwarnings(
    "ignore:`past_key_values` is deprecated"
)  # transformers 5.17 has no other name.
FORMATS = {"keys": "mxfp6", "values": "mxfp4"}


def cache_for(model):
    return mx_tensor.MXCache(model.config, **FORMATS)


def assert_as_rounded(model, inputs, action="raise", **options):
    want = generate(model, inputs, past_key_values=rounding_cache(model.config, **FORMATS), **options)
    with on_fallback(action):
        got = generate(model, inputs, past_key_values=(cache := cache_for(model)), **options)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(torch.stack(got.logits), torch.stack(want.logits), rtol=1e-3, atol=2e-4)
    return cache


@pytest.mark.parametrize("family, quantization", [("Llama", "mxfp4"), ("Gemma3", None), ("GptOss", None)])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_reads_it_packed(family, quantization, beams, monkeypatch):
    """With left padding, and in two of these a sliding window."""
    model = tiny_decoder(family, quantization=quantization)
    monkeypatch.delattr(mx_tensor.MXTensor, "dequantize")
    assert assert_as_rounded(model, prompt(model), num_beams=beams).get_seq_length() == 10


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "GptOss"])
def test_generate_on_a_gpu(family):
    model = tiny_decoder(family, "cuda", quantization=None)
    assert_as_rounded(model, prompt(model, length=40), num_beams=2)


@pytest.mark.parametrize("family", ["Mistral", "GptOss"])
def test_a_function_of_attention_that_is_not_known_gets_dense_tensors(family):
    model = tiny_decoder(family, quantization=None, attn_implementation="eager")
    assert_as_rounded(model, prompt(model, batch=1), output_attentions=True)


def test_guessed_tokens_are_cropped():
    model = tiny_decoder("Qwen2", quantization=None)
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8] * 3])}
    want = generate(model, inputs, past_key_values=rounding_cache(model.config, **FORMATS), max_new_tokens=8)
    got = generate(model, inputs, past_key_values=cache_for(model), max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert torch.equal(got.sequences, want.sequences)


def test_a_forward_pass_in_pieces_and_in_any_mode():
    model, tokens = tiny_decoder("Qwen2", quantization=None), torch.randint(1, 96, (2, 60))
    want, cache = model(tokens, past_key_values=rounding_cache(model.config, **FORMATS)).logits, cache_for(model)
    got = []
    modes = torch.inference_mode, torch.no_grad, torch.no_grad, torch.enable_grad
    for piece, mode in zip(tokens.split([3, 1, 50, 6], 1), modes, strict=True):
        with mode():
            got.append(model(piece, past_key_values=cache).logits)
        cache = pickle.loads(pickle.dumps(cache)) if len(got) == 2 else cache
    torch.testing.assert_close(torch.cat(got, 1), want, rtol=1e-3, atol=2e-4)
    with pytest.raises(RuntimeError, match="no gradient flows through an MXCache"):
        got[-1].sum().backward()


def test_each_token_is_cast_once_and_takes_its_bits(monkeypatch):
    counts, quantize = [], casts.quantize
    monkeypatch.setattr(casts, "quantize", lambda x, *args: counts.append(x.shape[2]) or quantize(x, *args))
    config = transformers.Qwen2Config(
        num_hidden_layers=2, use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1
    )
    cache, (k, v) = mx_tensor.MXCache(config, "mxfp4", keys="mxfp8"), torch.randn(2, 1, 2, 1100, 64)
    for start, end in [(0, 1000), *((n, n + 1) for n in range(1000, 1100))]:
        for index in range(2):
            cache.update(k[:, :, start:end], v[:, :, start:end], index)
    assert sum(counts) == 4 * 1100
    for layer, kept in zip(cache.layers, (1100, WINDOW - 1), strict=True):
        oracle.assert_identical(values_of(layer.keys), oracle.round_trip(k[:, :, -kept:], "mxfp8_e4m3", "rceil"))
        oracle.assert_identical(values_of(layer.values), oracle.round_trip(v[:, :, -kept:], "mxfp4", "rne"))
    assert 1 < cache.nbytes / (k.numel() * (8.25 + 4.25) / 8) < 1.1
    assert_expected_inline(repr(cache), """MXCache(keys=mxfp8_e4m3, values=mxfp4, layers=2, tokens=1100)""")


def test_cropping_copying_and_choosing_sequences():
    cache, k = (
        mx_tensor.MXCache(transformers.MistralConfig(num_hidden_layers=1, sliding_window=4)),
        torch.randn(2, 1, 9, 32),
    )
    [layer], want = cache.layers, oracle.round_trip(k, "mxfp8_e4m3", "rceil")
    cache.update(k[:, :, :6], k[:, :, :6], 0)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    twin = copy.deepcopy(cache)
    cache.activate_past_recording()
    cache.update(k[:, :, 6:], k[:, :, 6:], 0)
    cache.crop(-2)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    assert torch.equal(values_of(layer.keys), want[[1, 0, 0], :, 4:7]) and layer.get_mask_sizes(1) == (4, 4)
    assert torch.equal(values_of(twin.layers[0].values), want[:, :, 3:6])
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes, layer.keys) == (0, 0, None)


def test_a_copy_takes_more_tokens_in_another_mode_or_on_another_device():
    cache, k = mx_tensor.MXCache(transformers.LlamaConfig(num_hidden_layers=1)), torch.randn(2, 1, 3, 32)
    cache.update(k, k, 0)
    with torch.inference_mode():
        twin = copy.deepcopy(cache)
    assert torch.equal(values_of(twin.update(k, k, 0)[0]), oracle.round_trip(k, "mxfp8_e4m3", "rceil").tile(2, 1))
    torch.save(cache, file := io.BytesIO())
    moved = torch.load(io.BytesIO(file.getvalue()), map_location="meta", weights_only=False)
    assert moved.update(k.to("meta"), k.to("meta"), 0)[0].shape == (2, 1, 6, 32)


def test_a_crop_that_is_refused_changes_no_layer():
    config = transformers.Qwen2Config(
        num_hidden_layers=2, use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1
    )
    cache, k = mx_tensor.MXCache(config), torch.randn(1, 1, 9, 32)
    for index in range(2):
        cache.update(k, k, index)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-2)
    assert [layer.get_seq_length() for layer in cache.layers] == [9, 9]


def test_a_config_whose_layers_differ():
    llama, deepseek = transformers.LlamaConfig(num_hidden_layers=2), transformers.DeepseekV3Config(num_hidden_layers=2)
    llama.per_layer_config, deepseek.per_layer_config = {1: {"num_attention_heads": 64}}, {1: {"kv_lora_rank": 64}}
    assert len(mx_tensor.MXCache(llama)) == 2
    with pytest.raises(ValueError, match="the latent cache of deepseek_v3"):
        mx_tensor.MXCache(deepseek)


def test_refusals():
    cache, k = mx_tensor.MXCache(config := transformers.LlamaConfig()), torch.ones(2, 1, 3, 32)
    cache.update(k, k, 0)
    others = "DeepseekV3", "Mamba", "Qwen3Next", "T5", "Gemma3nText"
    calls = [lambda name=name: mx_tensor.MXCache(getattr(transformers, f"{name}Config")()) for name in others]
    calls += [lambda: mx_tensor.MXCache("mxfp8"), lambda: mx_tensor.MXCache(config, values="nvfp4")]
    calls += [lambda: cache.update(k[:1], k[:1], 0), lambda: cache.update(k, k[0], 1), lambda: cache.crop(2)]
    calls += [lambda: cache.update(k, k, 32), lambda: cache.offload(0)]
    messages = []
    for call in calls:
        with pytest.raises((TypeError, ValueError)) as caught:
            call()
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
an MXCache cannot hold the latent cache of deepseek_v3; use the model's default cache
an MXCache cannot hold the recurrent state of mamba; use the model's default cache
an MXCache cannot hold the recurrent state in the linear_attention layers of qwen3_next; use the model's default cache
an MXCache cannot hold the cross-attention cache of t5; use the model's default cache
an MXCache cannot hold the keys and values that are shared between layers of gemma3n_text; use the model's default cache
MXCache takes a model's config first, not a str; pass model.config
an MXCache cannot hold nvfp4, whose tensor scale would depend on later tokens; use mxfp4
this MXCache takes [2, 1, 3, 32] of torch.float32 on cpu, and got [1, 1, 3, 32] of torch.float32 on cpu; use a new cache for another batch or model, or call reset()
an MXCache holds keys and values of [batch, heads, tokens, width], and this model gives [2, 1, 3, 32] and [1, 3, 32]; use its default cache
crop takes minus the number of tokens to remove, not 2
this MXCache has 32 layers, and the model has more; make one from that model's config
an MXCache cannot be offloaded; use a smaller format, or transformers' offloaded cache""",
    )

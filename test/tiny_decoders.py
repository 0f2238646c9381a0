"""Small decoders of each architecture whose step is captured, and how their calls of generate are compared."""

import torch
from tiny_models import transformers

from mx_tensor import MXInferenceConfig, quantize_

WINDOW = 5
REPLAYED = "replayed a CUDA graph"
_SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1, "tie_word_embeddings": False}
_SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "Llama": {"mlp_bias": True},
    "Mistral": {"sliding_window": WINDOW},
    "Mixtral": _EXPERTS,
    "Qwen2": _MIXED | {"use_sliding_window": True},
    "Qwen3": {},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "GptOss": _MIXED | _EXPERTS,
    "Gemma3Text": _MIXED | {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    "Gemma3": _MIXED,
}


def tiny_decoder(family="Llama", device="cpu", dtype=torch.float32, quantization="mxfp4", **changes):
    fields = _SIZES | FAMILIES[family] | changes
    if family == "Gemma3":
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        fields = {"text_config": fields, "vision_config": vision | {"image_size": 28}, "mm_tokens_per_image": 4}
    config = getattr(transformers, f"{family}Config")(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    with torch.no_grad():
        for name, p in model.named_parameters():
            # They start as constants, which would hide a mix-up.
            if p.ndim == 1 or name.endswith("bias"):
                p += 0.2 * torch.randn_like(p)
    if quantization:
        quantize_(model, MXInferenceConfig(weight=quantization) if isinstance(quantization, str) else quantization)
    return model


def prompt(model, batch=2, length=7):
    """All rows but the first are padded on the left."""
    tokens = torch.randint(1, 96, (batch, length), device=model.device)
    mask = torch.arange(length) >= torch.arange(batch)[:, None] * 3 % length
    return {"input_ids": tokens * mask.to(model.device), "attention_mask": mask.long().to(model.device)}


def generate(model, inputs, seed=0, **options):
    torch.manual_seed(seed)
    options = {"max_new_tokens": 4, "do_sample": False} | options
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **options)


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same_call(got, want):
    """For float32, where rounding is too small to change a token."""
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(torch.stack(got.logits), torch.stack(want.logits), rtol=1e-3, atol=2e-4)
    for ours, theirs in zip(cache_of(got).layers, cache_of(want).layers, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=1e-3, atol=2e-4)


def assert_as_ordinary(model, report, inputs, how=REPLAYED, **options):
    want = generate(model, inputs, disable_compile=True, **options)
    assert "disable_compile" in report.last_call
    got = generate(model, inputs, **options)
    assert how in report.last_call
    assert_same_call(got, want)
    return got

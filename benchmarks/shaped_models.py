"""transformers models with the shapes of real ones, and random weights."""

from typing import Any

import torch
import transformers

from mx_tensor import MXTensor, quantize_

SHAPES = {
    "Llama-3-8B": (
        "llama",
        {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192},
    ),
    "Qwen2.5-7B": (
        "qwen2",
        {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
        | {"num_attention_heads": 28, "num_key_value_heads": 4},
    ),
    # Every other layer sees 128 tokens.
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
}


@torch.no_grad()
def build(name: str, quantization: Any = None, device: str = "cuda", **changes: Any) -> Any:
    """In bfloat16. A quantized one is never dense as a whole."""
    model_type, fields = SHAPES[name]
    config = transformers.AutoConfig.for_model(model_type, **fields | changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if quantization is not None:
        quantize_(model, quantization)
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for key, p in model.named_parameters():
        if isinstance(p, MXTensor):
            p.copy_(torch.empty(p.shape, dtype=p.dtype, device=device).normal_(std=0.02))
        elif key.endswith("norm.weight"):
            p.fill_(1)
        else:
            p.normal_(std=0.02)
    return model.eval()

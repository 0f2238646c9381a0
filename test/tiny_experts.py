"""Small mixture-of-experts models with random weights."""

import copy

import torch
from tiny_models import transformers

from mx_tensor import MXTensor, dequantize_

TOKENS = torch.arange(2 * 7).view(2, 7) * 5
_SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.1}
_FAMILIES = {
    # [E, K, N], with biases.
    "GptOss": {"num_local_experts": 4, "head_dim": 32},
    # [E, N, K], and their checkpoints hold a tensor for each expert.
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 32},
    # An nn.Linear weighs its shared expert.
    "Qwen2Moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    # Its router contains an nn.Linear.
    "HunYuanMoEV1": {"num_experts": 4, "moe_topk": 2, "head_dim": 32},
    # Its experts have no gate, and its config holds an infinity.
    "NemotronH": {"n_routed_experts": 4, "moe_intermediate_size": 32, "layers_block_type": ["attention", "moe"]},
    # Without the decorator. Every expert is given every token.
    "Llama4": {"num_local_experts": 4, "intermediate_size_mlp": 96, "head_dim": 32, "pad_token_id": 0},
}


def tiny_moe(family, dtype=torch.float32, **changes):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**_SIZES | _FAMILIES[family] | changes))
    for name, p in model.named_parameters():
        if name.endswith("_proj_bias"):
            torch.nn.init.normal_(p, std=0.1)
    return model.to(dtype).eval()


def dense_twin(model):
    """The same values, in transformers' loop over the experts."""
    dequantize_(twin := copy.deepcopy(model))
    twin.set_experts_implementation("eager")
    return twin


def packed_names(model):
    return {name for name, p in model.named_parameters() if isinstance(p, MXTensor)}


def logits(model, device="cpu"):
    with torch.no_grad():
        return model(TOKENS.to(device), use_cache=False).logits


def assert_near(got, want, tolerance=3e-3):
    assert (got.float() - want.float()).norm() <= tolerance * want.float().norm()

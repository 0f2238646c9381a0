"""The architectures that are written, and what llama.cpp must be told of their configs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import torch
from transformers import ROPE_INIT_FUNCTIONS


class Family(NamedTuple):
    model_class: str
    architecture: str
    """llama.cpp's name for it."""
    fixed: tuple[tuple[str, Any], ...] = ()
    """Fields of the config for which llama.cpp has only this value."""
    expert_width: str | None = None
    """The config's field for it, in a mixture."""
    takes_tensor_scales: bool = True
    """Whether llama.cpp's graph for it applies NVFP4's."""


_NO_BIAS = ("attention_bias", False)
_ALL_EXPERTS: tuple[tuple[str, Any], ...] = (
    ("norm_topk_prob", True),
    ("decoder_sparse_step", 1),
    ("mlp_only_layers", []),
)
FAMILIES = {
    "llama": Family("LlamaForCausalLM", "llama"),
    "mistral": Family("MistralForCausalLM", "llama"),
    "mixtral": Family("MixtralForCausalLM", "llama", expert_width="intermediate_size"),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2", takes_tensor_scales=False),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3", (_NO_BIAS,)),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen3moe", (_NO_BIAS, *_ALL_EXPERTS), "moe_intermediate_size"),
}
_ROPE_TYPES = ("default", "linear", "yarn")
# llama.cpp has keys for some of these, but reads them only for other architectures.
_ROPE_FIXED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_ROPE_FIXED |= dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"))  # type: ignore[arg-type]
_OTHER_LAYOUT = "use the layout compressed-tensors or mx_tensor"


def family_of(model_class: type, config: Any) -> Family:
    """Raises unless llama.cpp would compute what transformers does."""
    family = FAMILIES.get(config.model_type)
    if family is None or family.model_class not in (base.__name__ for base in model_class.__mro__):
        known = ", ".join(family.model_class for family in FAMILIES.values())
        raise ValueError(f"the gguf layout holds {known}, but not {model_class.__name__}; {_OTHER_LAYOUT}")
    if reason := next(_obstacles(family, config), None):
        raise ValueError(f"the gguf layout cannot hold this model: llama.cpp's {family.architecture} {reason}")
    return family


def _obstacles(family: Family, config: Any) -> Iterator[str]:
    for field, value in (("hidden_act", "silu"), ("is_causal", True), *family.fixed):
        if (found := getattr(config, field, value)) != value:
            yield f"has only {field}={value!r}, not {found!r}; {_OTHER_LAYOUT}"
    if family.architecture == "qwen2" and head_size(config) * config.num_attention_heads != config.hidden_size:
        yield f"has only head_dim=hidden_size / num_attention_heads; {_OTHER_LAYOUT}"

    rope = config.rope_parameters
    types = _ROPE_TYPES + ("llama3",) * (family.architecture == "llama")
    if rope["rope_type"] not in types:
        yield f"is written with the rope types {', '.join(types)}, but not {rope['rope_type']}; {_OTHER_LAYOUT}"
    for field, value in _ROPE_FIXED.items():
        if rope.get(field) not in (None, value):
            yield f"is not written with the rope parameter {field}={rope[field]!r}; {_OTHER_LAYOUT}"

    # Llama ignores the field, and Qwen2 and Qwen3 apply it only to the layers that they list.
    window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
    slides = config.model_type not in ("qwen2", "qwen3") or "sliding_attention" in config.layer_types
    if window and slides and window < config.max_position_embeddings:
        yield (
            f"has no sliding window, and this one's is {window} tokens. It is the same model up to that length, so "
            f"set its config's max_position_embeddings to {window}"
        )


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def add_hyperparameters(writer: gguf.GGUFWriter, family: Family, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_size(config))
    if family.expert_width:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(getattr(config, family.expert_width))

    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"] or config.max_position_embeddings / original)
        writer.add_rope_scaling_orig_ctx_len(original)


def rope_divisors(config: Any) -> torch.Tensor | None:
    """Llama 3's scaling, which llama.cpp takes as a tensor: by how much each frequency is slowed."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, torch.device("cpu"))
    exponents = torch.arange(len(scaled), dtype=torch.float64, device="cpu") / len(scaled)
    return (config.rope_parameters["rope_theta"] ** -exponents / scaled).float()

"""The architectures whose decoding step `step` can spell out, and what tells them apart."""

from typing import Any, Literal, NamedTuple

from ....kernels.generation.arguments import Activation, NormStyle


class Family(NamedTuple):
    windows: Literal["none", "all", "by layer type"]
    """The layers that see only the config's `sliding_window` tokens."""
    norm: NormStyle = "round first"
    decoder: str = "model"
    """The path of the module that holds the layers."""
    router: str | None = None
    """Its name, in an MLP that has experts."""
    has_output_norms: bool = False
    """Then attention and the MLP each have a norm after them too."""
    rotates_by_layer_type: bool = False
    caps_logits: bool = False


_GEMMA_3 = Family("by layer type", "one plus", has_output_norms=True, rotates_by_layer_type=True)
FAMILIES = {
    "LlamaForCausalLM": Family("none"),
    "MistralForCausalLM": Family("all"),
    "MixtralForCausalLM": Family("all", router="gate"),
    "Qwen2ForCausalLM": Family("by layer type"),
    "Qwen3ForCausalLM": Family("by layer type"),
    "Qwen3MoeForCausalLM": Family("all", router="gate"),
    "GptOssForCausalLM": Family("by layer type", "round last", router="router"),
    "Gemma3ForCausalLM": _GEMMA_3._replace(caps_logits=True),
    "Gemma3ForConditionalGeneration": _GEMMA_3._replace(decoder="model.language_model"),
}
ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}
"""By the name of the module's class."""
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
MEMBERS = {
    *("embed_tokens", "rotary_emb", "layers", "norm", "self_attn", "mlp", "weight", "bias"),
    *("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    *(*QKV, "o_proj", "q_norm", "k_norm", "sinks", *GATE_UP, "down_proj", "act_fn"),
    *("gate", "router", "experts", "gate_up_proj", "gate_up_proj_bias", "down_proj_bias"),
}
"""The modules and parameters that a step uses. A decoder that has any other computes something else."""


def family_of(model: Any) -> Family | None:
    """A subclass, or the Hub's own copy of a class, may compute something else."""
    kind = type(model)
    return FAMILIES.get(kind.__name__) if kind.__module__.startswith("transformers.models.") else None


def decoder_of(model: Any) -> Any:
    return model.get_submodule(FAMILIES[type(model).__name__].decoder)


def windows_of(model: Any) -> list[int | None]:
    """How many tokens each layer sees, if not all."""
    decoder, windows = decoder_of(model), FAMILIES[type(model).__name__].windows
    if windows == "by layer type":
        kinds = decoder.config.layer_types
        return [decoder.config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    return [decoder.config.sliding_window if windows == "all" else None] * len(decoder.layers)

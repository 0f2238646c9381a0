"""One decoding step over a model's own modules, in a few kernels a layer. It is run to be captured."""

import functools
from typing import Any

import torch

from .... import kernels
from ....kernels.generation.arguments import Norm, Update
from ....kernels.kv_cache.tiling import Formats
from .families import ACTIVATIONS, FAMILIES, GATE_UP, QKV, Family, decoder_of, windows_of
from .joining import project
from .mixture import mix
from .rings import Inputs

Rotation = tuple[torch.Tensor, torch.Tensor]


def decode(model: Any, inputs: Inputs, compile: bool, formats: Formats | None) -> torch.Tensor:
    """The logits, as [batch, vocabulary]. The new token joins the rings, so a second run gives the same.

    `formats` are those of the rings, if they are packed.
    """
    family, decoder = FAMILIES[type(model).__name__], decoder_of(model)
    wrap = _compiled if compile else lambda function: function
    kinds = decoder.config.layer_types if family.rotates_by_layer_type else [None] * len(decoder.layers)
    residual, rotations = wrap(_embed)(decoder, inputs.tokens, inputs.positions, tuple(dict.fromkeys(kinds)))
    update = None

    for layer, ring, kind, window in zip(decoder.layers, inputs.rings, kinds, windows_of(model), strict=True):
        residual, x = kernels.norm.add_norm(residual, update, _norm(layer.input_layernorm, family))
        update = Update(_attend(x, layer.self_attn, family, rotations[kind], ring, window, formats))
        before_mlp = _norm(layer.post_attention_layernorm, family)
        if family.has_output_norms:
            update, before_mlp = update._replace(norm=before_mlp), _norm(layer.pre_feedforward_layernorm, family)
        residual, x = kernels.norm.add_norm(residual, update, before_mlp)
        if family.router and hasattr(layer.mlp, "experts"):
            update = mix(x, getattr(layer.mlp, family.router), layer.mlp.experts, wrap)
        else:
            update = Update(_feed_forward(x, layer.mlp))
        if family.has_output_norms:
            update = update._replace(norm=_norm(layer.post_feedforward_layernorm, family))

    logits = model.lm_head(kernels.norm.add_norm(residual, update, _norm(decoder.norm, family))[1])
    cap = decoder.config.final_logit_softcapping if family.caps_logits else None
    return logits if cap is None else torch.tanh(logits / cap) * cap


@functools.cache
def _compiled(function: Any) -> Any:
    return torch.compile(function)


def _embed(
    decoder: Any, tokens: torch.Tensor, positions: torch.Tensor, kinds: tuple[str | None, ...]
) -> tuple[torch.Tensor, dict[str | None, Rotation]]:
    x, rotations = decoder.embed_tokens(tokens), {}
    for kind in kinds:
        cos, sin = decoder.rotary_emb(x, positions[:, None], *([kind] if kind else []))
        rotations[kind] = cos.contiguous(), sin.contiguous()
    return x, rotations


def _norm(module: Any, family: Family) -> Norm:
    epsilon = module.eps if family.norm == "one plus" else module.variance_epsilon
    return Norm(module.weight.contiguous(), epsilon, family.norm)


def _attend(
    x: torch.Tensor,
    module: Any,
    family: Family,
    rotation: Rotation,
    ring: torch.Tensor,
    window: int | None,
    formats: Formats | None,
) -> torch.Tensor:
    qkv = project(x, [getattr(module, name) for name in QKV])
    norms = (_norm(module.q_norm, family), _norm(module.k_norm, family)) if hasattr(module, "q_norm") else None
    sinks = module.sinks.contiguous() if hasattr(module, "sinks") else None
    heads = module.head_dim, module.num_key_value_groups, module.scaling
    attend = functools.partial(kernels.packed_attention.attend, formats) if formats else kernels.attention.attend
    return module.o_proj(attend(qkv, rotation, ring, *heads, norms, sinks, window)).contiguous()


def _feed_forward(x: torch.Tensor, mlp: Any) -> torch.Tensor:
    gate_up = project(x, [getattr(mlp, name) for name in GATE_UP])
    return mlp.down_proj(kernels.gate.gate(gate_up, ACTIVATIONS[type(mlp.act_fn).__name__])).contiguous()

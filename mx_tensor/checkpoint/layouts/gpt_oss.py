"""The layout of OpenAI's gpt-oss: experts in MXFP4, and all else dense. Bytes are carried over as they are.

A parameter `name` of shape [E, K, N] is `name_blocks`, uint8 [E, N, K/32, 16], and `name_scales`, uint8 [E, N, K/32].
"""

from typing import Any

import torch

from ...numerics.formats import Format
from ...tensor.core import MXTensor
from ...tensor.spec import Spec
from ..shards import Shards
from .packed import Packed, stored_parts

NAME = "gpt-oss"
QUANT_METHOD = "mxfp4"
_MODEL_TYPE = "gpt_oss"
_BLOCK, _BLOCK_BYTES = 32, 16
_PROJECTIONS = ("gate_up_proj", "down_proj")
_ALWAYS_DENSE = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
_CURE = 'Quantize just the experts (the pattern "*.experts"), to mxfp4 in blocks of 32, or use the layout mx_tensor'


def flatten(name: str, t: MXTensor) -> dict[str, torch.Tensor]:
    data, scale = stored_parts(t)
    return {f"{name}_blocks": data.view(*scale.shape, _BLOCK_BYTES), f"{name}_scales": scale}


def check_model_type(model_type: str) -> None:
    if model_type != _MODEL_TYPE:
        raise ValueError(f"the gpt-oss layout holds only gpt-oss models, not {model_type}; use the layout mx_tensor")


def quantization_config(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """From all of a model's tensors. Raises for what the layout cannot express."""
    for name, t in tensors.items():
        if isinstance(t, MXTensor) and (reason := _why_inexpressible(name, t, tensors)):
            raise ValueError(f"the gpt-oss layout cannot hold {name}: {reason}")
    dense = {
        name.rpartition(".")[0] for name, t in tensors.items() if _is_experts(name) and not isinstance(t, MXTensor)
    }
    return {"quant_method": QUANT_METHOD, "modules_to_not_convert": [*_ALWAYS_DENSE, *sorted(dense)]}


def _is_experts(name: str) -> bool:
    return name.endswith(tuple(f".experts.{projection}" for projection in _PROJECTIONS))


def _why_inexpressible(name: str, t: MXTensor, tensors: dict[str, torch.Tensor]) -> str | None:
    if not _is_experts(name):
        return f"it packs nothing but experts. {_CURE}"
    if t.format != Format.mxfp4:
        return f"it has no {t.format}, only mxfp4. {_CURE}"
    if (t.block_size, t.axis) != (_BLOCK, 1):
        return f"it has only blocks of {_BLOCK} along the input features. {_CURE}"
    if t._spec.activation is not None:
        return "it has no format for activations. Leave that out, or use the layout mx_tensor"
    if t.shape[1] % _BLOCK:
        return f"its {t.shape[1]} input features are not a multiple of {_BLOCK}. Use the layout mx_tensor"
    if not all(isinstance(tensors.get(f"{name.rpartition('.')[0]}.{other}"), MXTensor) for other in _PROJECTIONS):
        return f"it packs both of a layer's projections, or neither. {_CURE}"
    return None


def has_blocks(shards: Shards) -> bool:
    return any(name.endswith("_blocks") and _is_experts(name.removesuffix("_blocks")) for name in shards.tensors)


def read(shards: Shards, dtype: torch.dtype) -> dict[str, Packed]:
    spec = Spec(Format.mxfp4.value, 1, _BLOCK, Format.mxfp4.best_rounding.value)
    packed = {}
    for name in dict.fromkeys(
        part.rpartition("_")[0] for part in shards.tensors if part.endswith(("_blocks", "_scales"))
    ):
        parts = f"{name}_blocks", f"{name}_scales"
        if missing := [part for part in parts if part not in shards.tensors]:
            raise ValueError(f"{missing[0]} is missing from the checkpoint; fetch it again")
        if name in shards.tensors:
            raise ValueError(f"the checkpoint has {name} both dense and packed; remove the stale one")
        blocks, scales = (shards.tensors[part] for part in parts)
        is_shaped = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _BLOCK_BYTES)
        if not is_shaped or (blocks.dtype, scales.dtype) != ("U8", "U8"):
            raise ValueError(
                f"{parts[0]} and its scales must be U8 [E, N, K/32, 16] and U8 [E, N, K/32], but are "
                f"{blocks.dtype} {blocks.shape} and {scales.dtype} {scales.shape}; fetch the checkpoint again"
            )
        experts, outputs, blocks_in_row = scales.shape
        packed[name] = Packed(*parts, spec, dtype, (experts, blocks_in_row * _BLOCK, outputs))
    return packed

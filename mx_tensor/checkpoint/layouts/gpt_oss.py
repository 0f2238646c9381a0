"""The layout of OpenAI's gpt-oss: experts in MXFP4, and all else dense. Bytes are carried over as they are.

A parameter `name` of shape [E, K, N] is `name_blocks`, uint8 [E, N, K/32, 16], and `name_scales`, uint8 [E, N, K/32].
"""

from ...numerics.formats import Format
from ...tensor.core import MXTensor
from ...tensor.spec import Spec
from ..files.shards import CONFIG_FILE, Shards
from .layout import Export, Json, Layout, Packed, Tensors, dtype_of, quantization_of, refuse_dense_twin, stored_parts

_QUANT_METHOD = "mxfp4"
_BLOCK, _BLOCK_BYTES = 32, 16
_PROJECTIONS = ("gate_up_proj", "down_proj")
_ALWAYS_DENSE = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
_CURE = 'Quantize just the experts (the pattern "*.experts"), to mxfp4 in blocks of 32, or use the layout mx_tensor'


def _flatten(name: str, t: MXTensor) -> Tensors:
    data, scale = stored_parts(t)
    return {f"{name}_blocks": data.view(*scale.shape, _BLOCK_BYTES), f"{name}_scales": scale}


def _quantization_config(export: Export) -> Json:
    model_type, tensors = export.model.config.model_type, export.tensors
    if model_type != "gpt_oss":
        raise ValueError(f"the gpt-oss layout holds only gpt-oss models, not {model_type}; use the layout mx_tensor")
    # A checkpoint may have packed tensors that its model does not.
    for name, t in (every := tensors | export.stored).items():
        if isinstance(t, MXTensor) and (reason := _why_inexpressible(name, t, every)):
            raise ValueError(f"the gpt-oss layout cannot hold {name}: {reason}")
    dense = {
        name.rpartition(".")[0] for name, t in tensors.items() if _is_experts(name) and not isinstance(t, MXTensor)
    }
    return {"quant_method": _QUANT_METHOD, "modules_to_not_convert": [*_ALWAYS_DENSE, *sorted(dense)]}


def _is_experts(name: str) -> bool:
    return name.endswith(tuple(f".experts.{projection}" for projection in _PROJECTIONS))


def _why_inexpressible(name: str, t: MXTensor, tensors: Tensors) -> str | None:
    if not _is_experts(name):
        return f"it packs nothing but experts. {_CURE}"
    if t.format != Format.mxfp4:
        return f"it has no {t.format}, only mxfp4. {_CURE}"
    if (t.block_size, t.axis) != (_BLOCK, 1):
        return f"it has only blocks of {_BLOCK} along the input features. {_CURE}"
    if t._spec.activation is not None:
        return "it has no format for activations. Leave that out, or use the layout mx_tensor"
    if t.hadamard is not None:
        return "it has no rotations. Leave hadamard out, or use the layout mx_tensor"
    if t.shape[1] % _BLOCK:
        return f"its {t.shape[1]} input features are not a multiple of {_BLOCK}. Use the layout mx_tensor"
    if not all(isinstance(tensors.get(f"{name.rpartition('.')[0]}.{other}"), MXTensor) for other in _PROJECTIONS):
        return f"it packs both of a layer's projections, or neither. {_CURE}"
    return None


def _recognises(shards: Shards, config: Json) -> bool:
    stacks = (name.removesuffix("_blocks") for name in shards.tensors if name.endswith("_blocks"))
    return bool(config) and any(map(_is_experts, stacks))


def _read(shards: Shards, config: Json) -> tuple[dict[str, Packed], dict[str, str]]:
    if quantization_of(config).get("quant_method") is None:
        raise ValueError(
            f"{shards.path} has experts in the gpt-oss layout, but its {CONFIG_FILE} does not say so; "
            'add "quantization_config": {"quant_method": "mxfp4"}'
        )
    spec = Spec(Format.mxfp4.value, 1, _BLOCK, Format.mxfp4.best_rounding.value)
    packed = {}
    for name in sorted({part.rpartition("_")[0] for part in shards.tensors if part.endswith(("_blocks", "_scales"))}):
        parts = f"{name}_blocks", f"{name}_scales"
        blocks, scales = map(shards.header, parts)
        refuse_dense_twin(name, parts, shards)
        is_shaped = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _BLOCK_BYTES)
        if not is_shaped or (blocks.dtype, scales.dtype) != ("U8", "U8"):
            raise ValueError(
                f"{parts[0]} and its scales must be U8 [E, N, K/32, 16] and U8 [E, N, K/32], but are "
                f"{blocks.dtype} {blocks.shape} and {scales.dtype} {scales.shape}; fetch the checkpoint again"
            )
        experts, outputs, blocks_in_row = scales.shape
        packed[name] = Packed(parts, spec, dtype_of(config), (experts, blocks_in_row * _BLOCK, outputs))
    return packed, {}


LAYOUT = Layout(
    name="gpt-oss",
    help="packs only the experts",
    quant_method=_QUANT_METHOD,
    read=_read,
    flatten=_flatten,
    quantization_config=_quantization_config,
    recognises=_recognises,
    scale_suffixes=("_proj_scales",),
    packs="*.experts",
)

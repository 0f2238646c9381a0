"""What NVIDIA's Model Optimizer exports for transformers' models. It is only read.

A `weight` has a `weight_scale` for each block. In NVFP4, `weight_scale_2` is its tensor scale, and `input_scale` that
of its activations.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ..files.shards import CONFIG_FILE, Shards, read_json
from .layout import Contents, Decoded, Json, Packed, dtype_of, quantization_of, read_only
from .scaled import Wildcards, beside, contents, in_blocks, in_plain_fp8, in_tiles, quantized_weights, spec_of

_OWN_CONFIG = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
_IN_BLOCKS = {
    "NVFP4": spec_of(Format.nvfp4, Format.nvfp4),
    "W4A16_NVFP4": spec_of(Format.nvfp4),
    "MXFP8": spec_of(Format.mxfp8_e4m3, Format.mxfp8_e4m3, Rounding.RCEIL),
    "MXFP4": spec_of(Format.mxfp4, Format.mxfp4, Rounding.RCEIL),
    "W4A16_MXFP4": spec_of(Format.mxfp4),
}
_PLAIN_FP8, _FP8_IN_TILES = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), "FP8_PB_WO"


def _recognises(shards: Shards, config: Json) -> bool:
    """The file alone is not enough, since it outlasts the weights that it describes."""
    has_config = (shards.folder / _OWN_CONFIG).is_file() or "quant_algo" in quantization_of(config)
    return has_config and any(quantized_weights(shards))


def _settings(shards: Shards, config: Json) -> Json:
    """Older releases write only their own file, and some leave the other without the algorithm."""
    own = read_json(shards.folder / _OWN_CONFIG) if (shards.folder / _OWN_CONFIG).is_file() else {}
    settings: Json = {}
    for fields in (own, quantization_of(config)):
        settings |= inner if isinstance(inner := fields.get("quantization"), dict) else fields
    if "quant_algo" not in settings:
        raise ValueError(
            f"neither {CONFIG_FILE} nor {_OWN_CONFIG} gives the quant_algo of {shards.path}; fetch the checkpoint again"
        )
    return settings


def _read(shards: Shards, config: Json) -> Contents:
    return contents(shards, *read_weights(shards, config, quantized_weights(shards)))


def read_weights(
    shards: Shards, config: Json, names: Iterable[str]
) -> tuple[dict[str, Packed | Decoded], list[str], bool]:
    """With those whose activations it rounds otherwise than we do, and whether it quantizes the KV cache."""
    settings, weights, unrounded = _settings(shards, config), {}, []
    by_layer = Wildcards(layers if isinstance(layers := settings.get("quantized_layers"), dict) else {})
    for name in names:
        scheme = _scheme_of(name, by_layer) if settings["quant_algo"] == _MIXED else settings
        weights[name] = _weight(name, scheme, shards, dtype_of(config))
        unrounded += [name] * (scheme["quant_algo"] in _PLAIN_FP8)
    return weights, unrounded, any(settings.get(key) for key in ("kv_cache_quant_algo", "kv_cache_scheme"))


def _scheme_of(name: str, by_layer: Wildcards) -> Json:
    """Experts may be named together, by the module that holds them."""
    layer = name
    while layer := layer.rpartition(".")[0]:
        if isinstance(scheme := by_layer.get(layer), dict):
            return scheme
    raise ValueError(f"{name} is quantized, but is not among the config's quantized_layers; add its layer there")


def _weight(name: str, scheme: Json, shards: Shards, dtype: torch.dtype) -> Packed | Decoded:
    algorithm, parts = str(scheme.get("quant_algo")), (name, beside(name, "weight_scale"))
    group_size: Any = scheme.get("group_size")
    if algorithm in _PLAIN_FP8:
        return in_plain_fp8(shards, parts, dtype)
    if algorithm == _FP8_IN_TILES:
        return in_tiles(shards, parts, [group_size or 128] * 2, spec_of(Format.mxfp8_e4m3), dtype)
    if (spec := _IN_BLOCKS.get(algorithm)) is None or group_size not in (None, spec.block_size):
        what = algorithm if spec is None else f"{algorithm} with a group_size of {group_size!r}"
        raise ValueError(
            f"{name} is in ModelOpt's {what}, and mx_tensor reads {', '.join(_IN_BLOCKS)}, alone or mixed with fp8; "
            "run it with an engine that has that, or quantize the original model"
        )
    tensor_scales = [beside(name, "weight_scale_2")] if spec.format == Format.nvfp4 else []
    if spec.activation == Format.nvfp4 and beside(name, "input_scale") in shards.tensors:
        tensor_scales.append(beside(name, "input_scale"))
    return in_blocks(shards, (*parts, *tensor_scales), spec, dtype)


LAYOUT = read_only(
    "modelopt",
    quant_method="modelopt",
    read=_read,
    recognises=_recognises,
    scale_suffixes=("_weight_scale", ".weight_scale"),
    own_files=(_OWN_CONFIG,),
    # Engines call it these, and people write them into configs.
    other_methods=("modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"),
)

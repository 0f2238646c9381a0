"""What AMD's Quark exports for transformers' models. It is only read.

A `weight` has a `weight_scale` beside it. The config has a scheme for all layers, and others for some.
"""

from typing import Any

import torch

from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ..files.shards import CONFIG_FILE, Shards
from .layout import Contents, Decoded, Json, Packed, dtype_of, quantization_of, read_only
from .scaled import Wildcards, beside, contents, in_blocks, in_plain_fp8, in_tiles, quantized_weights, spec_of

_FORMATS = {
    "fp4": Format.mxfp4,
    "fp6_e2m3": Format.mxfp6_e2m3,
    "fp6_e3m2": Format.mxfp6_e3m2,
    "fp8_e4m3": Format.mxfp8_e4m3,
    "fp8_e5m2": Format.mxfp8_e5m2,
}
_MX = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_ROUNDINGS = {None: Rounding.RNE, "even": Rounding.RNE, "floor": Rounding.FLOOR, "ceil": Rounding.CEIL}
_LEAVE_ONLY_WEIGHTS = ("awq", "smooth", "autosmoothquant", "gptq", "gptaq", "qronos", "autoround", "rotation")
_RUN_TIME_ROTATIONS = ("online_r1_rotation", "r3", "r4")
_CURE = "load it with transformers and Quark, or quantize the original model"


def _read(shards: Shards, model_config: Json) -> Contents:
    try:
        return _contents(shards, quantization_of(model_config), dtype_of(model_config))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"Quark's part of {CONFIG_FILE} is damaged ({error!r}); fetch the checkpoint again") from None


def _contents(shards: Shards, config: Json, dtype: torch.dtype) -> Contents:
    if (found := config["export"]["weight_format"]) != "real_quantized":
        raise ValueError(f"this checkpoint's weight_format is {found!r}; export it again as 'real_quantized'")
    _check_algorithms(config.get("algo_config") or [])
    of_cache, by_name, by_class = (
        config.get(f"{key}_quant_config") or {} for key in ("kv_cache", "layer", "layer_type")
    )
    tables, default = (Wildcards(of_cache), Wildcards(by_name)), by_class.get("Linear") or config["global_quant_config"]
    weights, unrounded = {}, [name for name, s in by_name.items() if s.get("input_tensors") and not s.get("weight")]
    for name in quantized_weights(shards):
        scheme = next(filter(None, (table.get(name.rpartition(".")[0]) for table in tables)), default)
        weights[name] = weight = _weight(name, scheme, shards, dtype)
        if scheme.get("input_tensors") and not (isinstance(weight, Packed) and weight.spec.activation):
            unrounded.append(name)
    has_cache = any(scheme.get("output_tensors") for scheme in (default, *of_cache.values(), *by_name.values()))
    return contents(shards, weights, unrounded, has_cache or bool(config.get("softmax_quant_spec")))


def _check_algorithms(algorithms: Any) -> None:
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if (name := algorithm["name"]) not in _LEAVE_ONLY_WEIGHTS:
            raise ValueError(f"this checkpoint was made with Quark's {name!r}, which mx_tensor cannot apply; {_CURE}")
        if rotations := [key for key in _RUN_TIME_ROTATIONS if algorithm.get(key)]:
            raise ValueError(
                f"this checkpoint rotates activations as it runs ({', '.join(rotations)}), which mx_tensor does not; "
                f"{_CURE}"
            )


def _mx_format(fields: Any) -> Format | None:
    is_mx = isinstance(fields, dict) and _MX.items() <= fields.items()
    return _FORMATS.get(fields["dtype"]) if is_mx else None


def _weight(name: str, scheme: Json, shards: Shards, dtype: torch.dtype) -> Packed | Decoded:
    fields, inputs, parts = scheme["weight"], scheme.get("input_tensors") or {}, (name, beside(name, "weight_scale"))
    activation: tuple[Any, ...] = ()
    if _mx_format(inputs) and inputs["is_dynamic"] and inputs.get("scale_calculation_mode") in _ROUNDINGS:
        activation = _mx_format(inputs), _ROUNDINGS[inputs.get("scale_calculation_mode")]
    if fmt := _mx_format(fields):
        return in_blocks(shards, parts, spec_of(fmt, *activation), dtype)
    if not isinstance(fields, dict):
        what = "several stages of scales" if fields else "no scheme in the config"
    else:
        what = ", ".join(f"{key} {fields.get(key)!r}" for key in ("dtype", *_MX))
        if (fmt := _FORMATS.get(fields["dtype"])) and fmt.bits == 8:
            if fields["qscheme"] == "per_block":
                return in_tiles(shards, parts, fields["block_size"], spec_of(fmt, *activation), dtype)
            if fields["qscheme"] == "per_tensor" or (fields["qscheme"], fields["ch_axis"]) == ("per_channel", 0):
                return in_plain_fp8(shards, parts, dtype)
    raise ValueError(f"{name} has {what}, and of Quark's schemes mx_tensor reads MXFP4, MXFP6, MXFP8 and fp8; {_CURE}")


LAYOUT = read_only("quark", quant_method="quark", read=_read)

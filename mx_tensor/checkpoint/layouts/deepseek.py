"""DeepSeek's fp8, where its scales are powers of two, and its fp4 experts. It is only read.

An e4m3 `weight` has a `weight_scale_inv` for each tile, most often of 128 x 128, which despite its name multiplies it.
V4 calls that `scale`, and keeps its routed experts in MXFP4, as int8. NVIDIA's releases of V4 keep its quant_method,
and have those experts in ModelOpt's NVFP4.
"""

from ...numerics.formats import Format
from ..files.shards import Shards
from . import modelopt
from .layout import Contents, Decoded, Json, Packed, dtype_of, quantization_of, read_only
from .scaled import beside, contents, in_blocks, in_tiles, quantized_weights, spec_of

_CURE = "load it with transformers, with dequantize=True, and then quantize that"


def _read(shards: Shards, model_config: Json) -> Contents:
    config, dtype = quantization_of(model_config), dtype_of(model_config)
    experts = config.get("expert_dtype") or model_config.get("expert_dtype") or "fp8"
    for key, found, wanted in (
        ("scale_fmt", config.get("scale_fmt", "float"), ["ue8m0"]),
        ("activation_scheme", config.get("activation_scheme", "dynamic"), ["dynamic"]),
        ("expert_dtype", experts, ["fp8", "fp4"]),
    ):
        if found not in wanted:
            known = " or ".join(map(repr, wanted))
            raise ValueError(f"this fp8 checkpoint's {key} is {found!r}, and mx_tensor reads only {known}; {_CURE}")
    weights: dict[str, Packed | Decoded] = {}
    stacks = [name for name in shards.tensors if f"{name}_scale_inv" in shards.tensors]
    by_modelopt = []
    for name in dict.fromkeys([*quantized_weights(shards), *stacks]):
        if "quant_algo" in config and beside(name, "weight_scale") in shards.tensors:
            by_modelopt.append(name)
            continue
        parts = name, scale if (scale := beside(name, "scale")) in shards.tensors else f"{name}_scale_inv"
        if experts == "fp4" and shards.tensors[name].dtype == "I8":
            weights[name] = in_blocks(shards, parts, spec_of(Format.mxfp4), dtype)
        else:
            weights[name] = in_tiles(shards, parts, config.get("weight_block_size"), spec_of(Format.mxfp8_e4m3), dtype)
    theirs, unrounded, cache = (
        modelopt.read_weights(shards, model_config, by_modelopt) if by_modelopt else ({}, [], False)
    )
    # Its engines round activations in blocks as wide as the tiles.
    return contents(shards, weights | theirs, [*weights, *unrounded], cache)


LAYOUT = read_only("deepseek", quant_method="fp8", read=_read, own_fields=("expert_dtype",))

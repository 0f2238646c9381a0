"""DeepSeek's fp8, where its scales are powers of two. It is only read.

An e4m3 `weight` has a `weight_scale_inv` for each tile, most often of 128 x 128, which despite its name multiplies it.
Repeated for each row and each 32 columns of the tile, those are exactly the scales of MXFP8.
"""

import functools
import warnings

import torch

from ...numerics.formats import Format
from ...tensor.spec import Spec
from ..files.shards import CONFIG_FILE, Shards
from .layout import Json, Layout, Packed, dtype_of, quantization_of

_BLOCK = 32
_SPEC = Spec(Format.mxfp8_e4m3.value, 1, _BLOCK, Format.mxfp8_e4m3.best_rounding.value)
_CURE = "load it with transformers, with dequantize=True, and then quantize that"


def _read(shards: Shards, model_config: Json) -> tuple[dict[str, Packed], dict[str, str]]:
    config = quantization_of(model_config)
    for key, default, wanted in (
        ("scale_fmt", "float", "ue8m0"),
        ("activation_scheme", "dynamic", "dynamic"),
        ("expert_dtype", model_config.get("expert_dtype", "fp8"), "fp8"),
    ):
        if (found := config.get(key, default)) != wanted:
            raise ValueError(f"this fp8 checkpoint's {key} is {found!r}, and mx_tensor reads only {wanted!r}; {_CURE}")
    # From the config, since the shapes do not tell if the last tile is short.
    match config.get("weight_block_size"):
        case [int(height), int(width)] if height > 0 and width > 0 and width % _BLOCK == 0:
            names = [name for name, stored in shards.tensors.items() if stored.dtype == "F8_E4M3"]
            packed = {name: _packed(name, shards, (height, width), dtype_of(model_config)) for name in names}
        case other:
            raise ValueError(
                f"the weight_block_size in {CONFIG_FILE} is {other!r}, and mx_tensor reads only tiles whose width is "
                f"a multiple of {_BLOCK}; {_CURE}"
            )
    warnings.warn(
        "this checkpoint's own engines round activations to fp8 in blocks of its tiles' width; mx_tensor keeps its "
        "weights exactly, and does not round activations",
        stacklevel=2,
    )
    return packed, {}


def _packed(name: str, shards: Shards, tile: tuple[int, int], dtype: torch.dtype) -> Packed:
    shape = shards.header(name).shape
    if len(shape) != 2 or shape[1] % _BLOCK:
        raise ValueError(f"{name} is {shape}, not a matrix whose rows are whole blocks of {_BLOCK}; {_CURE}")
    scale, wanted = shards.header(f"{name}_scale_inv"), (-(-shape[0] // tile[0]), -(-shape[1] // tile[1]))
    if scale.dtype not in ("F32", "F8_E8M0", "U8") or scale.shape != wanted:
        raise ValueError(
            f"{name}_scale_inv must be F32, F8_E8M0 or U8 {wanted}, but is {scale.dtype} {scale.shape}; "
            "fetch the checkpoint again"
        )
    arrange = functools.partial(_for_each_block, name=name, tile=tile, shape=shape)
    return Packed((name, f"{name}_scale_inv"), _SPEC, dtype, shape, arrange)


def _for_each_block(scale: torch.Tensor, name: str, tile: tuple[int, int], shape: tuple[int, ...]) -> torch.Tensor:
    powers = scale.to(torch.float8_e8m0fnu) if scale.dtype == torch.float32 else scale
    if scale.dtype == torch.float32 and not torch.equal(powers.float(), scale):
        raise ValueError(f"{name} has a scale that is no power of two, though {CONFIG_FILE} says ue8m0; {_CURE}")
    rows, columns = (torch.arange(0, n, step, device=scale.device) for n, step in zip(shape, (1, _BLOCK), strict=True))
    return powers.view(torch.uint8)[rows[:, None] // tile[0], columns // tile[1]]


LAYOUT = Layout(name="deepseek", help="is only read", quant_method="fp8", read=_read)

"""What the layouts that are only read have in common: a tensor of elements, with its scales beside it.

Which layers are quantized is told by their tensors. A config's list of dense layers adds nothing to that, and is often
in a model's names and not its checkpoint's.
"""

import fnmatch
import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from ...common.messages import listed
from ...numerics.formats import Format, as_format
from ...numerics.parts import Parts
from ...numerics.rounding import Rounding
from ...tensor.spec import Spec
from ..files.shards import Shards
from .layout import Contents, Decoded, Packed

FP8 = {"F8_E4M3": Format.mxfp8_e4m3, "F8_E5M2": Format.mxfp8_e5m2}
_FLOATS, _POWERS = ("F32", "BF16", "F16"), ("U8", "F8_E8M0")
_BLOCK = 32
_OF_THE_CACHE = re.compile(r".*\.([kv]_proj\.[kv]_(scale|bias)|\w*attn\.(q|k|v|kv|prob)_scale|(prob_)?output_scale)")
_AT_RUN_TIME = re.compile(r"(.*[._])?(pre_quant_scale|input_(rotation|prescale)|svdquant_lora_\w+|act\w*\.scales)")


def spec_of(weight: Format, activation: Format | None = None, rounding: Rounding | None = None) -> Spec:
    """`rounding` is that of the activations. The axis is left for `in_blocks` to find."""
    spec = Spec(weight.value, 1, 16 if weight.has_tensor_scale else _BLOCK, weight.best_rounding.value)
    if activation is None:
        return spec
    return spec._replace(activation=activation.value, activation_rounding=(rounding or activation.best_rounding).value)


def beside(weight: str, leaf: str) -> str:
    """A layer's own tensors lie in the layer, and a stack's go by the stack's name."""
    return weight.removesuffix("weight") + leaf if _is_a_layers(weight) else f"{weight}_{leaf}"


def _is_a_layers(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def quantized_weights(shards: Shards) -> Iterator[str]:
    """Those of layers, and stacks that have a `weight_scale`."""
    for name, stored in shards.tensors.items():
        is_codes = stored.dtype not in (*_FLOATS, "F64") and len(stored.shape) > 1
        if is_codes and (_is_a_layers(name) or beside(name, "weight_scale") in shards.tensors):
            yield name


class Wildcards:
    """A table by layers' names and shell patterns. It may name every layer, so names are looked up first."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._table = table
        self._patterns = [pattern for pattern in table if set(pattern) & set("*?[")]

    def get(self, layer: str) -> Any:
        if layer in self._table:
            return self._table[layer]
        return next((self._table[p] for p in self._patterns if fnmatch.fnmatchcase(layer, p)), None)


def in_blocks(shards: Shards, parts: tuple[str, ...], spec: Spec, dtype: torch.dtype) -> Packed:
    """Elements that are packed as ours are, a scale for each block, and any tensor scales."""
    fmt, (data, scale) = as_format(spec.format), map(shards.header, parts[:2])
    # Some models keep their stacks as [E, K, N].
    axis = 1 if len(data.shape) == 3 and data.shape[2:] == scale.shape[2:] else len(data.shape) - 1
    wanted = tuple(n * spec.block_size * fmt.bits // 8 if i == axis else n for i, n in enumerate(scale.shape))
    are_elements = FP8.get(data.dtype) == fmt if fmt.bits == 8 else data.dtype in ("U8", "I8")
    are_scales = scale.dtype in (("F8_E4M3",) if fmt.has_tensor_scale else _POWERS)
    if not (are_elements and are_scales and len(wanted) in (2, 3) and data.shape == wanted):
        raise ValueError(
            f"{parts[0]}, {data.dtype} {data.shape}, and its scales, {scale.dtype} {scale.shape}, are not {fmt} in "
            f"blocks of {spec.block_size}, though the config says so; fetch the checkpoint again"
        )
    shape = tuple(n * spec.block_size if i == axis else n for i, n in enumerate(scale.shape))
    check_tensor_scales(shards, parts[2:], shape)
    return Packed(parts, spec._replace(axis=axis), dtype, shape, functools.partial(_block_axis_last, axis))


def check_tensor_scales(shards: Shards, names: Collection[str], shape: tuple[int, ...]) -> None:
    for name in names:
        _, dtype, found = shards.header(name)
        if dtype not in _FLOATS or math.prod(found) not in (1, math.prod(shape[:-2])):
            raise ValueError(
                f"{name} must be one float, or one for each expert, but is {dtype} {found}; fetch the checkpoint again"
            )


def _block_axis_last(axis: int, *stored: torch.Tensor) -> Parts:
    return Parts(*stored).map(lambda part: part.view(torch.uint8).movedim(axis, -1).contiguous())


def in_tiles(shards: Shards, parts: tuple[str, str], tile: Any, spec: Spec, dtype: torch.dtype) -> Packed | Decoded:
    """fp8 with a scale for each tile. Repeated for each block, powers of two are exactly the scales of MXFP8.

    The size of a tile comes from the config, since the shapes do not tell if the last one is short.
    """
    if not (isinstance(tile, list | tuple) and len(tile) == 2 and all(type(n) is int and n > 0 for n in tile)):
        raise ValueError(f"the config gives {parts[0]} tiles of {tile!r}, which is not a height and a width; repair it")
    data, scale = _fp8(shards, parts)
    grid = (*data.shape[:-2], *(-(-n // size) for n, size in zip(data.shape[-2:], tile, strict=True)))
    if [n for n in scale.shape if n != 1] != [n for n in grid if n != 1]:
        raise ValueError(
            f"{parts[1]} must be {grid}, a scale for each tile of {tile[0]} x {tile[1]}, but is {scale.shape}; "
            "fetch the checkpoint again"
        )
    if tile[1] % _BLOCK or data.shape[-1] % _BLOCK:
        reason = f"rows or tiles that are not whole blocks of {_BLOCK}"
    elif scale.dtype in _FLOATS and not _are_powers_of_two(shards.read(parts[1]).float()):
        reason = "a scale that is no power of two"
    else:
        spec = spec._replace(format=FP8[data.dtype].value, axis=len(data.shape) - 1)
        return Packed(parts, spec, dtype, data.shape, functools.partial(_as_blocks, grid, tile))
    return Decoded(parts, dtype, data.shape, functools.partial(_product, grid, tile), reason)


def in_plain_fp8(shards: Shards, parts: tuple[str, str], dtype: torch.dtype) -> Decoded:
    """With a scale for each matrix, or for each row of a lone one."""
    data, scale = _fp8(shards, parts)
    count, tile = math.prod(scale.shape), data.shape[-2:]
    if count not in (1, data.shape[0]) or scale.dtype not in _FLOATS:
        raise ValueError(
            f"{parts[1]} must be one float or {data.shape[0]}, but is {scale.dtype} {scale.shape}; "
            "fetch the checkpoint again"
        )
    is_by_row = count > 1 and len(data.shape) == 2
    decode = functools.partial(_product, (count, *[1] * (len(data.shape) - 1)), (1, tile[1]) if is_by_row else tile)
    return Decoded(parts, dtype, data.shape, decode, f"fp8 with a scale for each {'row' if is_by_row else 'tensor'}")


def _fp8(shards: Shards, parts: tuple[str, str]) -> tuple[Any, Any]:
    data, scale = map(shards.header, parts)
    if data.dtype not in FP8 or len(data.shape) not in (2, 3) or scale.dtype not in (*_FLOATS, *_POWERS):
        raise ValueError(
            f"{parts[0]}, {data.dtype} {data.shape}, and its scales, {scale.dtype} {scale.shape}, are not fp8 "
            "matrices, though the config says so; fetch the checkpoint again"
        )
    return data, scale


def _are_powers_of_two(scale: torch.Tensor) -> bool:
    return torch.equal(scale.to(torch.float8_e8m0fnu).float(), scale)


def _spread(scale: torch.Tensor, tile: Any, shape: torch.Size, step: int) -> torch.Tensor:
    """For each row, and every `step`th column."""
    rows, columns = (torch.arange(0, n, by, device=scale.device) for n, by in zip(shape[-2:], (1, step), strict=True))
    return scale.index_select(-1, columns // tile[1]).index_select(-2, rows // tile[0])


def _as_blocks(grid: tuple[int, ...], tile: Any, data: torch.Tensor, scale: torch.Tensor) -> Parts:
    powers = scale.float().to(torch.float8_e8m0fnu) if scale.element_size() > 1 else scale
    return Parts(data, _spread(powers.view(torch.uint8).view(grid), tile, data.shape, _BLOCK))


def _product(grid: tuple[int, ...], tile: Any, data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float().view(grid)
    return data.float().mul_(scale if grid[-1] == 1 and tile[0] == 1 else _spread(scale, tile, data.shape, 1))


def contents(
    shards: Shards,
    weights: Mapping[str, Packed | Decoded],
    unrounded: Collection[str] = (),
    cache: bool = False,
    known: Collection[str] = (),
) -> Contents:
    """Accounts for every other tensor that a quantizer has left, since transformers would drop it without a word.

    `unrounded` are the layers whose activations the config has rounded in a way that is not MX, and `cache` is whether
    it has a scheme for the KV cache. `known` are tensors that the layout has accounted for, and does not use.
    """
    claimed = {part for weight in weights.values() for part in weight.parts}
    others = [name for name in shards.tensors if name not in claimed]
    of_the_cache = [name for name in others if _OF_THE_CACHE.fullmatch(name)]
    matrices = (name for name, stored in shards.tensors.items() if len(stored.shape) > 1)
    of_inputs = {beside(name, "input_scale"): name for name in matrices}
    of_inputs = {name: of_inputs[name] for name in others if name in of_inputs}
    skipped = {*of_the_cache, *of_inputs, *known}

    layers = {name.removesuffix("weight") for name in weights if _is_a_layers(name)} - {""}

    def is_needed(name: str) -> bool:
        is_in_layer = any(name[: dot.end()] in layers for dot in re.finditer(r"\.", name))
        return (is_in_layer and not name.endswith("bias")) or bool(_AT_RUN_TIME.fullmatch(name))

    if needed := [name for name in others if name not in skipped and is_needed(name)]:
        raise ValueError(
            f"{shards.path} has {listed(needed)}, which mx_tensor cannot apply; use the library that wrote it, or "
            "quantize the original model"
        )
    if bare := [name for name in others if shards.tensors[name].dtype in FP8]:
        raise ValueError(f"{shards.path} has no scales for the fp8 {listed(bare)}; fetch the checkpoint again")

    caveats = []
    if rounded := {*unrounded, *of_inputs.values()}:
        caveats.append(
            f"mx_tensor does not round activations for {listed(rounded)}; this checkpoint's own engines do, by a "
            "scheme that mx_tensor does not apply"
        )
    if cache or of_the_cache:
        unused = f", and does not use {listed(of_the_cache)}" if of_the_cache else ""
        caveats.append(f"this checkpoint quantizes its KV cache; mx_tensor keeps that in high precision{unused}")
    return Contents(weights, {}, skipped, caveats)

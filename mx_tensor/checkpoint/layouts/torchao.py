"""The safetensors in which transformers saves torchao's MX and NVFP4 tensors. They are only read, and without torchao.

`layer.weight` is `layer._weight_qdata`, `layer._weight_scale` and so on, and the files' metadata has JSON for it.
"""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ...common.messages import listed
from ...numerics.formats import Format, as_format, check_block_size
from ...numerics.packing import pack
from ...numerics.parts import Parts
from ...numerics.rounding import Rounding
from ...tensor.spec import Spec
from ..files.shards import Shards
from .layout import Contents, Json, Packed, dtype_of, read_only, refuse_dense_twin
from .scaled import check_tensor_scales, spec_of

_ELEMENTS = {
    "float8_e4m3fn": Format.mxfp8_e4m3,
    "float8_e5m2": Format.mxfp8_e5m2,
    "fp6_e2m3": Format.mxfp6_e2m3,
    "fp6_e3m2": Format.mxfp6_e3m2,
    "float4_e2m1fn_x2": Format.mxfp4,
}
_STORED_AS = {Format.mxfp8_e4m3: "F8_E4M3", Format.mxfp8_e5m2: "F8_E5M2"}
_ROUNDINGS = {"FLOOR": Rounding.FLOOR, "RCEIL": Rounding.RCEIL, "CEIL": Rounding.CEIL, "EVEN": Rounding.RNE}
_TILE_ROWS, _TILE_COLUMNS = 128, 4
_ELEMENTS_NAME = re.compile(r"(.*\.|)_([^.]+)_qdata")
_TENSOR_SCALES = "per_tensor_scale", "act_per_tensor_scale"


def _read(shards: Shards, config: Json) -> Contents:
    weights, by_batch = {}, []
    try:
        for name, entry in _entries(shards):
            weights[name] = _packed(name, entry, shards, dtype_of(config))
            by_batch += [name] * _scales_by_batch(entry["_data"])
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"torchao's metadata in {shards.path} is missing or damaged ({error!r}); fetch or save it again"
        ) from None
    caveat = f"torchao gives the inputs of {listed(by_batch)} one tensor scale; mx_tensor gives each token its own"
    # torchao passes over those too.
    skipped = {_part(name, _TENSOR_SCALES[1]) for name in by_batch}
    return Contents(weights, {}, skipped, [caveat] if by_batch else [])


def _part(name: str, part: str) -> str:
    layer, dot, leaf = name.rpartition(".")
    return f"{layer}{dot}_{leaf}_{part}"


def _entries(shards: Shards) -> Iterator[tuple[str, Json]]:
    """For each quantized tensor that the files hold. A shard that is read alone still describes those of the others."""
    texts = {name: text for fields in shards.metadata.values() for name, text in fields.items()}
    lists = dict.fromkeys(fields.get("tensor_names") or texts["tensor_names"] for fields in shards.metadata.values())
    entries = {name: json.loads(texts[name]) for names in lists for name in json.loads(names)}
    entries = {name: entry for name, entry in entries.items() if entry["_type"] != "Tensor"}
    for name, entry in entries.items():
        if entry["_type"] not in ("MXTensor", "NVFP4Tensor"):
            raise _refusal(name, f"is of type {entry['_type']!r}")
    stored = ["".join(found.groups()) for found in map(_ELEMENTS_NAME.fullmatch, shards.tensors) if found]
    # transformers describes tensors by the model's names, and only then gives them their checkpoint's.
    renamed = defaultdict(list)
    for name in entries.keys() - set(stored):
        renamed[_what_renaming_keeps(name)].append(entries[name])
    for name in stored:
        found = [entries[name]] if name in entries else renamed[_what_renaming_keeps(name)]
        if not found or any(entry != found[0] for entry in found):
            raise ValueError(f"torchao's metadata in {shards.path} does not tell what {name} is; save it again")
        yield name, found[0]


def _what_renaming_keeps(name: str) -> tuple[str, ...]:
    return *(word for word in name.split(".") if word.isdecimal()), name.rpartition(".")[2]


def _scales_by_batch(fields: Json) -> bool:
    cast = fields["act_quant_kwargs"]
    return cast is not None and bool(cast["_data"].get("use_dynamic_per_tensor_scale"))


def _packed(name: str, entry: Json, shards: Shards, dtype: torch.dtype) -> Packed:
    fields, parts = entry["_data"], (_part(name, "qdata"), _part(name, "scale"))
    refuse_dense_twin(name, parts, shards)
    if unknown := set(entry["_tensor_data_names"]) - {"qdata", "scale", *_TENSOR_SCALES}:
        raise _refusal(name, f"also has {listed(unknown)}")
    spec, (data, scale) = _spec(name, fields, entry["_type"] == "NVFP4Tensor"), map(shards.header, parts)
    if len(data.shape) not in (2, 3):
        raise _refusal(name, f"has {len(data.shape)} axes")
    fmt, (*stack, rows, length) = as_format(spec.format), data.shape
    length *= 8 // fmt.bits  # fp6 has a byte for each element.
    shape, plain = (*stack, rows, length), (*stack, rows, length // spec.block_size)
    # The two shapes can be the same, so only the flag tells.
    is_swizzled = fields["is_swizzled_scales"]
    wanted = (*stack, 32 * -(-rows // _TILE_ROWS), 16 * -(-plain[-1] // _TILE_COLUMNS)) if is_swizzled else plain
    dtypes = _STORED_AS.get(fmt, "U8"), "F8_E4M3" if fmt.has_tensor_scale else "F8_E8M0"
    if (data.dtype, scale.dtype, scale.shape) != (*dtypes, wanted) or length % spec.block_size:
        raise ValueError(
            f"{parts[0]} and its scales must be {dtypes[0]} in whole blocks and {dtypes[1]} {wanted}, but are "
            f"{data.dtype} {data.shape} and {scale.dtype} {scale.shape}; fetch the checkpoint again"
        )
    count = fmt.has_tensor_scale + (spec.activation == Format.nvfp4 and not _scales_by_batch(fields))
    implied = tuple(i for i, each in enumerate(_TENSOR_SCALES[:count], 2) if each not in entry["_tensor_data_names"])
    tensor_scales = [_part(name, each) for each in _TENSOR_SCALES[:count] if each in entry["_tensor_data_names"]]
    check_tensor_scales(shards, tensor_scales, shape)
    arrange = functools.partial(_arranged, fmt, plain if is_swizzled else None)
    return Packed((*parts, *tensor_scales), spec._replace(axis=len(shape) - 1), dtype, shape, arrange, implied=implied)


def _spec(name: str, fields: Json, is_nvfp4: bool) -> Spec:
    fmt, block_size = Format.nvfp4 if is_nvfp4 else _elements(name, fields), fields["block_size"]
    check_block_size(block_size)
    if is_nvfp4 and block_size != 16:
        raise _refusal(name, f"is NVFP4 in blocks of {block_size}")
    if fields["act_quant_kwargs"] is None:
        return spec_of(fmt)._replace(block_size=block_size)
    cast = fields["act_quant_kwargs"]["_data"]
    if cast["block_size"] != block_size:
        raise _refusal(name, "casts its input in blocks of another size than its own")
    if is_nvfp4:
        return spec_of(fmt, fmt)
    return spec_of(fmt, _elements(name, cast), _ROUNDINGS[cast["scaling_mode"]["_data"]])._replace(
        block_size=block_size
    )


def _elements(name: str, fields: Json) -> Format:
    found: Any = fields["elem_dtype"]
    if (found := found["_data"] if isinstance(found, dict) else found) not in _ELEMENTS:
        raise _refusal(name, f"has elements of {found!r}")
    return _ELEMENTS[found]


def _refusal(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name} {what}, and of torchao's tensors mx_tensor reads only MX and NVFP4 matrices and stacks; "
        "load it with transformers and torchao"
    )


def _arranged(fmt: Format, plain: tuple[int, ...] | None, data: torch.Tensor, scale: torch.Tensor) -> Parts:
    """`plain` is the shape of the scales, if they are swizzled."""
    return Parts(pack(data, 6) if fmt.bits == 6 else data, _unswizzled(scale, plain) if plain else scale)


def _unswizzled(scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Tiles lie row by row. In each, the scale of row r and column c is byte 16 * (r % 32) + 4 * (r // 32) + c.

    A stack is swizzled as one tall matrix.
    """
    tiles = scale.view(torch.uint8).view(-1, -(-shape[-1] // _TILE_COLUMNS), 32, 4, _TILE_COLUMNS)
    padded = tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    return padded[: math.prod(shape[:-1]), : shape[-1]].clone(memory_format=torch.contiguous_format).view(shape)


LAYOUT = read_only("torchao", quant_method="torchao", read=_read)

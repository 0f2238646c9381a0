"""The safetensors in which transformers saves torchao's MXTensors. They are only read, and without torchao.

`layer.weight` is `layer._weight_qdata` and `layer._weight_scale`, and the files' metadata has JSON under its own name.
"""

import functools
import json
from typing import Any

import torch

from ...numerics.formats import Format, as_format, check_block_size
from ...numerics.rounding import Rounding
from ...tensor.spec import Spec
from ..files.shards import Shards
from .layout import Json, Layout, Packed, dtype_of, refuse_dense_twin

_ELEMENTS = {
    "float8_e4m3fn": (Format.mxfp8_e4m3, "F8_E4M3"),
    "float8_e5m2": (Format.mxfp8_e5m2, "F8_E5M2"),
    "float4_e2m1fn_x2": (Format.mxfp4, "U8"),
}
"""By torchao's elem_dtype: the format, and the dtype in the file."""
_ROUNDINGS = {"FLOOR": Rounding.FLOOR, "RCEIL": Rounding.RCEIL, "CEIL": Rounding.CEIL, "EVEN": Rounding.RNE}
_TILE_ROWS, _TILE_COLUMNS = 128, 4


def _read(shards: Shards, config: Json) -> tuple[dict[str, Packed], dict[str, str]]:
    entries, packed = {name: text for fields in shards.metadata.values() for name, text in fields.items()}, {}
    try:
        for name in json.loads(entries["tensor_names"]):
            if (entry := json.loads(entries[name]))["_type"] != "Tensor":
                packed[name] = _packed(name, entry, shards, dtype_of(config))
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"torchao's metadata in {shards.path} is missing or damaged ({error!r}); fetch or save it again"
        ) from None
    # A shard that is read alone still describes the tensors of the others.
    return {name: each for name, each in packed.items() if each is not None}, {}


def _packed(name: str, entry: Json, shards: Shards, dtype: torch.dtype) -> Packed | None:
    if entry["_type"] != "MXTensor":
        raise _refusal(name, f"is of type {entry['_type']!r}")
    layer, dot, leaf = name.rpartition(".")
    parts = f"{layer}{dot}_{leaf}_qdata", f"{layer}{dot}_{leaf}_scale"
    if shards.tensors.keys().isdisjoint(parts):
        return None
    refuse_dense_twin(name, parts, shards)
    fields, (data, scale) = entry["_data"], map(shards.header, parts)
    spec, stored_as = _spec(name, fields)
    if len(data.shape) != 2:
        raise _refusal(name, f"has {len(data.shape)} axes")
    rows, length = data.shape[0], data.shape[1] * 8 // as_format(spec.format).bits
    plain = rows, length // spec.block_size
    tiles = -(-plain[0] // _TILE_ROWS), -(-plain[1] // _TILE_COLUMNS)
    # The two shapes can be the same, so only the flag tells.
    is_swizzled = fields["is_swizzled_scales"]
    wanted = (32 * tiles[0], 16 * tiles[1]) if is_swizzled else plain
    if (data.dtype, scale.dtype, scale.shape) != (stored_as, "F8_E8M0", wanted) or length % spec.block_size:
        raise ValueError(
            f"{parts[0]} and its scales must be {stored_as} in whole blocks and F8_E8M0 {wanted}, but are "
            f"{data.dtype} {data.shape} and {scale.dtype} {scale.shape}; fetch the checkpoint again"
        )
    arrange = functools.partial(_unswizzled, tiles=tiles, shape=plain) if is_swizzled else None
    return Packed(parts, spec, dtype, (rows, length), arrange)


def _spec(name: str, fields: Json) -> tuple[Spec, str]:
    """With the dtype of the elements in the file."""
    (fmt, stored_as), block_size = _elements(name, fields), fields["block_size"]
    check_block_size(block_size)
    spec = Spec(fmt.value, 1, block_size, fmt.best_rounding.value)
    if fields["act_quant_kwargs"] is None:
        return spec, stored_as
    cast = fields["act_quant_kwargs"]["_data"]
    if cast["block_size"] != block_size:
        raise _refusal(name, "casts its input in blocks of another size than its own")
    activation, rounding = _elements(name, cast)[0], _ROUNDINGS[cast["scaling_mode"]["_data"]]
    return spec._replace(activation=activation.value, activation_rounding=rounding.value), stored_as


def _elements(name: str, fields: Json) -> tuple[Format, str]:
    found: Any = fields["elem_dtype"]
    if (found := found["_data"] if isinstance(found, dict) else found) not in _ELEMENTS:
        raise _refusal(name, f"has elements of {found!r}")
    return _ELEMENTS[found]


def _refusal(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name} {what}, and of torchao's tensors mx_tensor reads only MX matrices in fp8 or fp4; "
        "load it with transformers and torchao"
    )


def _unswizzled(scale: torch.Tensor, tiles: tuple[int, int], shape: tuple[int, int]) -> torch.Tensor:
    """Tiles lie row by row. In each, the scale of row r and column c is byte 16 * (r % 32) + 4 * (r // 32) + c."""
    padded = scale.view(torch.uint8).view(*tiles, 32, 4, _TILE_COLUMNS).permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    return padded[: shape[0], : shape[1]].clone(memory_format=torch.contiguous_format)


LAYOUT = Layout(name="torchao", help="is only read", quant_method="torchao", read=_read)

"""Our own layout, which holds any MXTensor. docs/checkpoints.md specifies it.

Elements keep their tensor's name but gain an axis. A reader that knows nothing of MX then fails on the shape, where it
might otherwise take fp8 elements for the weight, or start a weight that it cannot find at random.
"""

import json
from typing import Any

import torch

from ...numerics.formats import DENSE_DTYPES, as_format, check_block_size
from ...numerics.rounding import as_rounding
from ...tensor.core import MXTensor
from ...tensor.spec import Spec
from ..shards import Shards
from .packed import Packed, stored_parts

NAME = "mx_tensor"
VERSION = 1
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DENSE_DTYPES}


def quantization_config() -> dict[str, Any]:
    return {"quant_method": NAME, "version": VERSION}


def flatten(name: str, t: MXTensor) -> dict[str, torch.Tensor]:
    data, scale = stored_parts(t)
    return {name: data.view(*scale.shape, t.block_size * t.format.bits // 8), f"{name}.scale": scale}


def metadata(tensors: dict[str, torch.Tensor], ties: dict[str, str] | None = None) -> dict[str, str]:
    table = {name: _entry(t) for name, t in tensors.items() if isinstance(t, MXTensor)}
    return {NAME: json.dumps({"version": VERSION, "tensors": table, "ties": ties or {}}), "format": "pt"}


def _entry(t: MXTensor) -> dict[str, Any]:
    settings = {field: value for field, value in t._spec._asdict().items() if field not in ("backend", "window")}
    return settings | {"dtype": str(t.dtype).removeprefix("torch."), "shape": list(t.shape)}


def check_version(version: object, where: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"{where} has format version {version!r}, and this mx_tensor reads {VERSION}; upgrade mx_tensor"
        )


def read(shards: Shards) -> tuple[dict[str, Packed], dict[str, str]]:
    """The packed tensors, and for each name that is tied, the name under which its tensor is stored."""
    packed: dict[str, Packed] = {}
    ties: dict[str, str] = {}
    # save_pretrained gives every shard the table of them all.
    tables = {fields[NAME]: file for file, fields in shards.metadata.items() if NAME in fields}
    for table, file in tables.items():
        try:
            header = json.loads(table)
            version = header["version"]
            tensors, its_ties = (dict(header[key]) if version == VERSION else {} for key in ("tensors", "ties"))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"the mx_tensor metadata of {file} is damaged; fetch or save it again") from None
        check_version(version, file)
        ties |= its_ties
        packed |= {name: _checked(name, entry, shards) for name, entry in tensors.items() if name not in packed}
    for name, source in ties.items():
        if not isinstance(source, str) or source not in shards.tensors:
            raise ValueError(f"{name} is tied to {source}, which the checkpoint lacks; fetch or save it again")
    for name in shards.tensors:
        owner = name.removesuffix(".scale")
        if owner != name and owner in shards.tensors and owner not in packed:
            raise ValueError(
                f"{owner} is packed, but the metadata that gives its format is gone; fetch or save it again"
            )
    return packed, ties


def _checked(name: str, entry: Any, shards: Shards) -> Packed:
    try:
        fmt, shape, axis, block_size = (
            as_format(entry["format"]),
            tuple(entry["shape"]),
            entry["axis"],
            entry["block_size"],
        )
        check_block_size(block_size)
        if not all(type(size) is int and size >= 0 for size in (*shape, axis)) or axis >= len(shape):
            raise ValueError(f"shape {shape} has no axis {axis!r}")
        activation = None if entry["activation"] is None else as_format(entry["activation"]).value
        rounding, activation_rounding = (as_rounding(entry[key]).value for key in ("rounding", "activation_rounding"))
        spec = Spec(fmt.value, axis, block_size, rounding, activation, activation_rounding)
        packed = Packed(name, f"{name}.scale", spec, _DTYPES[entry["dtype"]], shape)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read {name}: {cause}. The file is damaged, or needs a newer mx_tensor") from None
    scale_shape = (*packed.other_axes, packed.lengths[1])
    for part, want in (
        (packed.data_name, (*scale_shape, block_size * fmt.bits // 8)),
        (packed.scale_name, scale_shape),
    ):
        if part not in shards.tensors:
            raise ValueError(f"{part} is missing from the checkpoint; fetch or save it again")
        _, dtype, found = shards.tensors[part]
        if (dtype, found) != ("U8", want):
            raise ValueError(f"{part} must be U8 of shape {want}, but is {dtype} {found}; fetch or save it again")
    return packed

"""Our own layout, which holds any MXTensor. docs/checkpoints.md specifies it.

Elements keep their tensor's name but gain an axis. A reader that knows nothing of MX then fails on the shape, where it
might otherwise take fp8 elements for the weight, or start a weight that it cannot find at random.
"""

import json
from collections.abc import Mapping
from typing import Any

from ...numerics.formats import as_format, block_size_for, check_block_size
from ...numerics.hadamard import check_size
from ...numerics.parts import NAMES
from ...numerics.rounding import as_rounding
from ...numerics.tensor_scale import compact
from ...tensor.core import MXTensor
from ...tensor.spec import Spec
from ..files.shards import CONFIG_FILE, Headers
from .layout import DTYPES, Json, Layout, Packed, Tensors, quantization_of, stored_parts

NAME = "mx_tensor"
VERSIONS = (1, 2, 3)
"""A file has the earliest that can hold its tensors, so that earlier releases read what they can."""
QUANTIZATION_CONFIG = {"quant_method": NAME, "version": 1}
_SETTINGS = ("format", "axis", "block_size", "rounding", "activation", "activation_rounding")


def flatten(name: str, t: MXTensor) -> Tensors:
    data, scale, *floats = stored_parts(t)
    parts = data.view(*scale.shape, t.block_size * t.format.bits // 8), scale, *(compact(p).clone() for p in floats)
    return dict(zip(part_names(name), parts, strict=False))


def part_names(name: str) -> tuple[str, ...]:
    """All that a tensor can have."""
    return name, *(f"{name}.{part}" for part in NAMES[1:])


def metadata(tensors: Tensors, ties: dict[str, str] | None = None) -> dict[str, str]:
    """A file with nothing packed is marked as ours only if it is given `ties`, be they none."""
    table = {name: _entry(t) for name, t in tensors.items() if isinstance(t, MXTensor)}
    header = {"version": version_of(table), "tensors": table, "ties": ties or {}}
    return {NAME: json.dumps(header), "format": "pt"} if table or ties is not None else {}


def quantization_config(tensors: Mapping[str, object]) -> Json:
    """For a folder's config. The formats are there for people and for catalogues: a reader goes by the metadata."""
    specs = [t._spec for t in tensors.values() if isinstance(t, MXTensor)]
    formats = {
        "weight_formats": sorted({spec.format for spec in specs}),
        "activation_formats": sorted({spec.activation for spec in specs if spec.activation}),
    }
    return QUANTIZATION_CONFIG | {key: names for key, names in formats.items() if names}


def version_of(table: dict[str, Json]) -> int:
    specs = (
        Spec(*map(entry.__getitem__, _SETTINGS))._replace(hadamard=entry.get("hadamard")) for entry in table.values()
    )
    return max((spec.stored_version for spec in specs), default=1)


def _entry(t: MXTensor) -> Json:
    settings = {field: getattr(t._spec, field) for field in _SETTINGS}
    settings |= {} if t._activation_scale is None else {"has_activation_scale": True}
    settings |= {} if t.hadamard is None else {"hadamard": t.hadamard}
    return settings | {"dtype": str(t.dtype).removeprefix("torch."), "shape": list(t.shape)}


def check_version(version: object, where: object) -> None:
    if version not in VERSIONS:
        raise ValueError(
            f"{where} has format version {version!r}, and this mx_tensor reads up to {VERSIONS[-1]}; upgrade mx_tensor"
        )


def recognises(shards: Headers, _: Json) -> bool:
    return any(NAME in fields for fields in shards.metadata.values())


def read(shards: Headers, config: Json) -> tuple[dict[str, Packed], dict[str, str]]:
    check_version(quantization_of(config).get("version", 1), f"the {CONFIG_FILE} of {shards.path}")
    packed: dict[str, Packed] = {}
    ties: dict[str, str] = {}
    # save_pretrained gives every shard the table of them all.
    tables = {fields[NAME]: file for file, fields in shards.metadata.items() if NAME in fields}
    for table, file in tables.items():
        try:
            header = json.loads(table)
            version = header["version"]
            tensors, its_ties = (dict(header[key]) if version in VERSIONS else {} for key in ("tensors", "ties"))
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


def _checked(name: str, entry: Any, shards: Headers) -> Packed:
    try:
        fmt, shape = as_format(entry["format"]), tuple(entry["shape"])
        axis, block_size = entry["axis"], entry["block_size"]
        check_block_size(block_size)
        block_size_for(fmt, block_size)
        if not all(type(size) is int and size >= 0 for size in (*shape, axis)) or axis >= len(shape):
            raise ValueError(f"shape {shape} has no axis {axis!r}")
        activation = None if entry["activation"] is None else as_format(entry["activation"]).value
        rounding, activation_rounding = (as_rounding(entry[key]).value for key in ("rounding", "activation_rounding"))
        check_size(hadamard := entry.get("hadamard"), shape[axis])
        spec = Spec(fmt.value, axis, block_size, rounding, activation, activation_rounding, hadamard=hadamard)
        count = 3 + bool(entry.get("has_activation_scale")) if fmt.has_tensor_scale else 2
        packed = Packed(part_names(name)[:count], spec, DTYPES[entry["dtype"]], shape, divides=None)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read {name}: {cause}. The file is damaged, or needs a newer mx_tensor") from None
    scale_shape = (*packed.other_axes, packed.lengths[1])
    for part, want in zip(packed.parts[:2], [(*scale_shape, block_size * fmt.bits // 8), scale_shape], strict=True):
        _, dtype, found = shards.header(part)
        if (dtype, found) != ("U8", want):
            raise ValueError(f"{part} must be U8 of shape {want}, but is {dtype} {found}; fetch or save it again")
    for part in packed.parts[2:]:
        if (dtype := shards.header(part).dtype) != "F32":
            raise ValueError(f"{part} must be F32, but is {dtype}; fetch or save it again")
    return packed


LAYOUT = Layout(
    NAME, "holds every format", NAME, read, flatten, lambda e: quantization_config(e.stored), metadata, recognises
)

"""The formats that compressed-tensors has, and how a group of its config spells them."""

import re
from typing import NamedTuple

from ....numerics.formats import Format, as_format
from ....tensor.core import MXTensor
from ..layout import Json

NAME = "compressed-tensors"
EXPERT = re.compile(r"(?P<experts>.*experts)\.\d+\.[^.]+")
"""The name of a Linear that is one projection of one expert."""


class Spelling(NamedTuple):
    compressor: str
    arguments: Json
    dynamic: bool | str
    """Of activations."""


def _mx(compressor: str, bits: int) -> Spelling:
    blocks = {"type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
    return Spelling(compressor, blocks | {"scale_dtype": "torch.uint8", "num_bits": bits}, True)


FORMATS = {
    Format.mxfp4: _mx("mxfp4-pack-quantized", 4),
    Format.mxfp6_e2m3: _mx("mxfp6-pack-quantized", 6),
    Format.mxfp8_e4m3: _mx("mxfp8-quantized", 8),
    # "local" says that the blocks' scales are found in each call, under a tensor scale that is stored.
    Format.nvfp4: Spelling(
        "nvfp4-pack-quantized",
        _mx("", 4).arguments | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
        "local",
    ),
}


class Scheme(NamedTuple):
    weight: Format
    activation: Format | None

    @property
    def block_size(self) -> int:
        return self.weight.scale_type.block_size

    @property
    def divisors(self) -> tuple[str, ...]:
        """A layer's names for the tensor scales of its weight and of its input, where it has them."""
        names = zip(("weight_global_scale", "input_global_scale"), self, strict=True)
        return tuple(name for name, fmt in names if fmt and fmt.has_tensor_scale)


class PlainFp8(NamedTuple):
    """The scheme of fp8 weights with a float scale for each tensor, row or tile. It is only read."""

    tile: tuple[int, ...] | None
    rounds_activations: bool


def scheme_of(t: MXTensor) -> Scheme:
    return Scheme(t.format, None if t._spec.activation is None else as_format(t._spec.activation))


def group_of_scheme(scheme: Scheme, targets: list[str]) -> Json:
    weights, activations = FORMATS[scheme.weight], scheme.activation and FORMATS[scheme.activation]
    return {
        "targets": targets,
        "weights": weights.arguments | {"dynamic": False},
        "input_activations": activations and activations.arguments | {"dynamic": activations.dynamic},
        "output_activations": None,
        "format": weights.compressor,
    }


def scheme_of_group(group: Json) -> Scheme | PlainFp8 | str:
    """Or why it is none of ours."""
    if group.get("output_activations"):
        return "its outputs are quantized"
    match group["weights"]:
        case {
            "type": "float",
            "num_bits": 8,
            "symmetric": True,
            "strategy": "tensor" | "channel" | "block" as strategy,
        }:
            tile = tuple(group["weights"]["block_structure"]) if strategy == "block" else None
            return PlainFp8(tile, bool(group.get("input_activations")))
    weight = _format_of(group, "weights")
    activation = _format_of(group, "input_activations") if group.get("input_activations") else None
    # A Format is a string too.
    if not isinstance(weight, Format):
        return weight
    if not isinstance(activation, Format | None):
        return activation
    if activation and activation.has_tensor_scale and not weight.has_tensor_scale:
        return f"it has {activation} activations beside {weight} weights"
    return Scheme(weight, activation)


def _format_of(group: Json, role: str) -> Format | str:
    found, differences = group[role] or {}, {}
    for fmt, spelling in FORMATS.items():
        wanted = spelling.arguments | {"dynamic": role != "weights" and spelling.dynamic}
        # Older files do not name the type of the scales. A weight's is checked on the tensors, and nvfp4 has one.
        if role == "weights" or (fmt.has_tensor_scale and not found.get("scale_dtype")):
            del wanted["scale_dtype"]
        differences[fmt] = [(key, value) for key, value in wanted.items() if found.get(key) != value]
    nearest = min(differences, key=lambda fmt: len(differences[fmt]))
    if not differences[nearest]:
        return nearest
    key, value = differences[nearest][0]
    return f"its {role} have the {key} {found.get(key)!r}, where {nearest} has {value!r}"

"""Sizes as people write them, and the bytes that a model's weight files would take with each mix of formats."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real

import torch

from ...numerics.parts import NAMES
from ...tensor.core import MXTensor
from ..weights import stored_bytes

DENSE = "dense"
"""In the place of a format."""
FILE_BYTES = 128
"""What a file takes before its first tensor."""
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
# What a safetensors header has for a tensor, and our metadata for a packed one, besides names, shapes and offsets.
_ENTRY_BYTES, _SETTINGS_BYTES = 48, 200


def size_in_bytes(size: float | str) -> int:
    if isinstance(size, str):
        if found := _SIZE.fullmatch(size.strip()):
            number, prefix, is_binary = found.groups()
            return int(Decimal(number) * (1024 if is_binary else 1000) ** " kmgt".index((prefix or " ").lower()))
    elif isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(f"a size is a number of bytes, or a string such as '4.5GB', not {size!r}")
    elif 0 <= size < math.inf:
        return int(size)
    raise ValueError(f"cannot read the size {size!r}; write it as 4.5GB, 700MB, 2GiB or a number of bytes")


def size_in_words(size: int) -> str:
    """Rounded up, so that it is never too little as a budget."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{-(-size * 100 // 1000**power) / 100:g}{' KMGT'[power].strip()}B"


def bytes_in_file(name: str, t: torch.Tensor, total: int, pieces: int = 1) -> int:
    """At most, header included, in a file of up to `total` bytes. A stack may be stored in so many `pieces`."""
    described = len(json.dumps([name, *t.shape])) + (16 if pieces > 1 else 0)
    entry = described + _ENTRY_BYTES + 2 * len(str(total))
    if not isinstance(t, MXTensor):
        return stored_bytes(t) + pieces * entry
    parts = sum(entry + len(part) for part in NAMES[: len(t._parts)])
    # A file holds a tensor scale once for each matrix.
    floats = len(t._parts.floats) * max(pieces, math.prod(t.shape[:-2])) * torch.float32.itemsize
    return t._data.nbytes + t._scale.nbytes + floats + pieces * (parts + described + _SETTINGS_BYTES)


@dataclass(frozen=True)
class Footprint:
    """The bytes of a model's weight files."""

    layers: Mapping[str, Mapping[str, int]]
    """By the name of each layer whose format is open, and then by format or DENSE."""
    rest: int

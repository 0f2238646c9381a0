"""The MX formats, one row of data each."""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import torch

from . import e4m3, e8m0
from .rounding import Rounding, as_rounding

BLOCK_SIZES = (16, 32, 64, 128)
DENSE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class ScaleType(NamedTuple):
    """What a block's scale byte means."""

    dtype: torch.dtype
    nan: int
    """The byte of a block that holds NaN or Inf."""
    largest: float
    values: Callable[[torch.Tensor], torch.Tensor]
    """Bytes as float32."""
    block_size: int
    """The default."""
    neighbours: tuple[int, ...]
    """What calibration tries adding to the byte that a cast would choose."""


E8M0 = ScaleType(torch.float8_e8m0fnu, e8m0.NAN, 2.0**127, e8m0.scale_values, 32, (0, -1, -2))
E4M3 = ScaleType(torch.float8_e4m3fn, e4m3.NAN, e4m3.LARGEST, e4m3.scale_values, 16, (0, -1, -2, 1, 2, 3, 4, 5, 6))


class Format(str, Enum):
    """An MX format. A member equals its full name: `Format.mxfp4 == "mxfp4"`."""

    # name, bits, mantissa bits, smallest normal exponent, largest value, dtype of qdata, scale type, best rounding
    mxfp8_e4m3 = "mxfp8_e4m3", 8, 3, -6, 448.0, torch.float8_e4m3fn, E8M0, Rounding.RCEIL
    mxfp8_e5m2 = "mxfp8_e5m2", 8, 2, -14, 57344.0, torch.float8_e5m2, E8M0, Rounding.RCEIL
    mxfp6_e2m3 = "mxfp6_e2m3", 6, 3, 0, 7.5, torch.uint8, E8M0, Rounding.RNE
    mxfp6_e3m2 = "mxfp6_e3m2", 6, 2, -2, 28.0, torch.uint8, E8M0, Rounding.RCEIL
    mxfp4 = "mxfp4", 4, 1, 0, 6.0, torch.uint8, E8M0, Rounding.RNE
    # The magnitudes of int8, code / 64, are those of a float with a single binade above its subnormals.
    mxint8 = "mxint8", 8, 6, 0, 127 / 64, torch.int8, E8M0, Rounding.RCEIL
    nvfp4 = "nvfp4", 4, 1, 0, 6.0, torch.uint8, E4M3, Rounding.RNE

    bits: int
    mantissa_bits: int
    emin: int
    emax: int
    largest: float
    storage_dtype: torch.dtype
    scale_type: ScaleType
    best_rounding: Rounding
    is_integer: bool
    has_tensor_scale: bool

    def __new__(
        cls,
        name: str,
        bits: int,
        mantissa_bits: int,
        emin: int,
        largest: float,
        storage_dtype: torch.dtype,
        scale_type: ScaleType,
        best_rounding: Rounding,
    ) -> "Format":
        self = str.__new__(cls, name)
        self._value_ = name
        self.bits = bits
        self.mantissa_bits = mantissa_bits
        self.emin = emin
        self.emax = math.frexp(largest)[1] - 1
        self.largest = largest
        self.storage_dtype = storage_dtype
        self.scale_type = scale_type
        self.best_rounding = best_rounding
        self.is_integer = storage_dtype == torch.int8
        # The range of an e4m3 is too small to do without.
        self.has_tensor_scale = scale_type is E4M3
        return self

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> "Format":
        return as_format(value)  # type: ignore[arg-type]


FormatLike = Format | str | torch.dtype

_BY_DTYPE = {
    torch.float8_e4m3fn: Format.mxfp8_e4m3,
    torch.float8_e5m2: Format.mxfp8_e5m2,
    torch.float4_e2m1fn_x2: Format.mxfp4,
    torch.int8: Format.mxint8,
}


def _names_of(fmt: Format) -> list[str]:
    """Ours, and those that the specification, torchao, Triton, torch and ml_dtypes give it or its elements.

    A bare "fp8", "fp4" or "int8" is not among them: elsewhere those are schemes with other scales.
    """
    names = [fmt.value, *(str(dtype) for dtype, its in _BY_DTYPE.items() if its is fmt)]
    if fmt.is_integer or fmt.has_tensor_scale:
        return names
    fields = f"e{fmt.bits - 1 - fmt.mantissa_bits}m{fmt.mantissa_bits}"
    endings = [fields] if fmt is Format.mxfp8_e5m2 else [fields, f"{fields}fn"]
    starts = ["", *(f"{kind}{fmt.bits}_" for kind in ("mxfp", "fp", "float"))]
    return [*names, *(name.removeprefix("torch.") for name in names), *(a + b for a in starts for b in endings)]


_BY_NAME = {name: fmt for fmt in Format for name in _names_of(fmt)}
_BY_NAME |= {"mxfp8": Format.mxfp8_e4m3, "mxfp6": Format.mxfp6_e2m3}


def as_format(fmt: FormatLike) -> Format:
    """The format with this name, in any letter case, or with elements of this dtype."""
    if isinstance(fmt, Format):
        return fmt
    if isinstance(fmt, str) and fmt.lower() in _BY_NAME:
        return _BY_NAME[fmt.lower()]
    if isinstance(fmt, torch.dtype) and fmt in _BY_DTYPE:
        return _BY_DTYPE[fmt]
    raise ValueError(
        f"unknown MX format {fmt!r}; use one of mxfp8_e4m3 (or mxfp8), mxfp8_e5m2, "
        "mxfp6_e2m3 (or mxfp6), mxfp6_e3m2, mxfp4, mxint8, nvfp4"
    )


def check_block_size(block_size: int) -> None:
    if not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 16, 32, 64 or 128, not {block_size!r}")


def block_size_for(fmt: Format, block_size: int | None) -> int:
    """The one that a user gave, checked, or else the format's own."""
    own = fmt.scale_type.block_size
    if block_size is None:
        return own
    check_block_size(block_size)
    if fmt.has_tensor_scale and block_size != own:
        raise ValueError(f"{fmt} has blocks of {own}, not {block_size}; leave block_size out")
    return block_size


def rounding_for(formats: Sequence[Format], rounding: Rounding | str) -> Rounding:
    """The one that a user gave, which must apply to one of `formats`."""
    rounding = as_rounding(rounding)
    if all(fmt.has_tensor_scale for fmt in formats):
        raise ValueError(
            f"the rounding {rounding} picks a power of two, and the scales of {formats[0]} are always the nearest "
            "e4m3; leave rounding out"
        )
    return rounding


def check_dense_dtype(dtype: torch.dtype, what: str) -> None:
    if dtype not in DENSE_DTYPES:
        raise TypeError(f"{what} must be torch.float32, bfloat16, float16 or float64, not {dtype!r}")

"""The rules that pick a block's scale from its largest magnitude."""

from enum import Enum


class Rounding(str, Enum):
    """How a block's scale is chosen."""

    FLOOR = "floor"
    """The OCP rule: keep the exponent of the largest magnitude, which may then clip."""
    CEIL = "ceil"
    """Round the largest magnitude up to a power of two."""
    RNE = "rne"
    """Round the largest magnitude to the element's precision, then take its exponent."""
    RCEIL = "rceil"
    """The smallest scale that clips nothing."""

    def __str__(self) -> str:
        return self.value


_BY_NAME = {rounding.value: rounding for rounding in Rounding} | {"even": Rounding.RNE}


def as_rounding(rounding: Rounding | str) -> Rounding:
    """The rounding with this name, in any letter case."""
    if isinstance(rounding, Rounding):
        return rounding
    if isinstance(rounding, str) and rounding.lower() in _BY_NAME:
        return _BY_NAME[rounding.lower()]
    raise ValueError(f"unknown rounding {rounding!r}; use one of floor, ceil, rne (or even), rceil")

"""Triton kernels. This is the only package that imports Triton, and each module loads on first use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from .errors import compiling

if TYPE_CHECKING:
    from . import (
        both_ways,
        cast,
        dot_scaled,
        extremes,
        fold,
        fp4_by_fp8,
        fused,
        grouped,
        grouped_portable,
        launch,
        nan,
        portable,
        repair,
        repair_lines,
        staging,
    )

__all__ = [
    "both_ways",
    "cast",
    "dot_scaled",
    "extremes",
    "fold",
    "fp4_by_fp8",
    "fused",
    "grouped",
    "grouped_portable",
    "launch",
    "nan",
    "portable",
    "repair",
    "repair_lines",
    "staging",
]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        with compiling(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Kernels, in Triton but for `cpu`. No other package imports Triton, and `kernels.name` loads a module on first use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from .common.errors import compiling

if TYPE_CHECKING:
    from .cast import activation_cast, nan, quantize  # noqa: F401
    from .common import launch  # noqa: F401
    from .gemm import dot_scaled, grouped_dense, grouped_portable, portable, scale_fixup  # noqa: F401
    from .generation import attention, gate, norm, packed_attention, router  # noqa: F401
    from .kv_cache import sdpa  # noqa: F401
    from .nvidia import gemm_sm90, gemv_mma, grouped_across_sm90, grouped_gemm_sm90  # noqa: F401
    from .rowwise import (  # noqa: F401
        fold,
        gemm_fp8_sm90,
        group_cast,
        grouped_folded,
        repair,
        repair_groups,
        repair_lines,
        row_col_cast,
        strips,
    )

_FOLDERS = {
    "cast": ("activation_cast", "nan", "quantize"),
    "common": ("launch",),
    "gemm": ("dot_scaled", "grouped_dense", "grouped_portable", "portable", "scale_fixup"),
    "generation": ("attention", "gate", "norm", "packed_attention", "router"),
    "kv_cache": ("sdpa",),
    "nvidia": ("gemm_sm90", "gemv_mma", "grouped_across_sm90", "grouped_gemm_sm90"),
    "rowwise": (
        *("fold", "gemm_fp8_sm90", "grouped_folded", "repair", "strips"),
        *("group_cast", "repair_groups", "repair_lines", "row_col_cast"),
    ),
}


def why_none_for(dtype: torch.dtype) -> str | None:
    return "the kernels do not compute in float64" if dtype == torch.float64 else None


def __getattr__(name: str) -> ModuleType:
    for folder, names in _FOLDERS.items():
        if name in names:
            with compiling(path := f"{__name__}.{folder}.{name}"):
                return globals().setdefault(name, importlib.import_module(path))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

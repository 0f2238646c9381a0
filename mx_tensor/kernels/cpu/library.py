"""Loads the C library, and calls it. Nothing here checks a tensor: `calls.py` does."""

import ctypes
import functools
import importlib.util
import os
from typing import Any, NamedTuple

import torch

from ...torch_internals import native_library_path

INTERFACE_VERSION = 2
INSTRUCTION_SETS = ("avx512", "avx2", "neon")
"""The best first, in the order of the enum in mx.h."""
SETTING = "MX_TENSOR_CPU"
# Without these, pip keeps what is installed, or takes the wheel that it built before.
_REINSTALL = "with gcc or clang present, repeat the pip install with --force-reinstall --no-deps --no-cache-dir"


class Plan(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("operation", "instruction_set", "element", "dtype", "tokens", "rows", "length", "block_size"),
            *("dense_stride", "data_stride", "scale_stride", "carry"),
        )
    ]


class Library(NamedTuple):
    run: Any = None
    instruction_set: str | None = None
    parallel: int | None = None
    """The address of the function that runs work on torch's threads."""
    missing_because: str | None = None


@functools.cache
def library() -> Library:
    wanted = os.environ.get(SETTING, "").lower()
    if wanted not in ("", "none", *INSTRUCTION_SETS):
        raise ValueError(f"{SETTING} is {wanted!r}; use one of {', '.join(INSTRUCTION_SETS)} or none, or unset it")
    if wanted == "none":
        return Library(missing_because=f"{SETTING} turns the CPU kernels off")
    if (spec := importlib.util.find_spec(f"{__package__}._compiled")) is None:
        return Library(missing_because=f"the CPU kernels were not built; {_REINSTALL}")
    try:
        loaded = ctypes.CDLL(spec.origin)
    except OSError as error:
        return Library(missing_because=f"the CPU kernels do not load ({error}); {_REINSTALL}")
    if loaded.mx_interface_version() != INTERFACE_VERSION:
        return Library(missing_because=f"the CPU kernels were built from another version; {_REINSTALL}")
    able = [name for index, name in enumerate(INSTRUCTION_SETS) if loaded.mx_supports(index) and wanted in ("", name)]
    if not able:
        needs = f"{wanted}, which {SETTING} asks for" if wanted else "AVX2 or NEON, which the CPU kernels need"
        return Library(missing_because=f"this CPU has no {needs}")
    loaded.mx_run.argtypes = [*[ctypes.c_void_p] * 9, ctypes.c_int]
    # Looking in torch's library finds the OpenMP that it loaded, and no other that the process may have.
    parallel: Any = getattr(ctypes.CDLL(native_library_path()), "GOMP_parallel", None)
    return Library(loaded.mx_run, able[0], ctypes.cast(parallel, ctypes.c_void_p).value)


def run(plan: Plan, *tensors: torch.Tensor | None) -> None:
    """Takes the tables, the dense matrix, the data, the scales, the tensor scale, the bias and the output."""
    function, _, parallel, _ = library()
    addresses = [None if t is None else t.data_ptr() for t in tensors]
    if function(ctypes.addressof(plan), *addresses, parallel, torch.get_num_threads()):
        raise MemoryError(f"there is no memory for {plan.tokens} x {plan.length} inputs in float32; use fewer at once")

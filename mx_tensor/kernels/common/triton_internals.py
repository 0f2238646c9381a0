"""Every name of Triton that is private, experimental or has moved. Other modules take them from here.

Each is looked up when it is first imported, so that a name which only the tuned kernels need cannot break the others.
"""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from .errors import CompileError

_GLUON = "triton.experimental.gluon"
_AMPERE, _HOPPER = f"{_GLUON}.language.nvidia.ampere", f"{_GLUON}.language.nvidia.hopper"

NAMES = {
    "gluon": [_GLUON],
    "gl": [f"{_GLUON}.language"],
    "barrier": [f"{_GLUON}.language:barrier", f"{_GLUON}.language:thread_barrier"],
    "keep_alive": [f"{_GLUON}.language:shared_memory_descriptor._keep_alive"],
    "async_copy": [f"{_AMPERE}:async_copy"],
    "async_load": [f"{_AMPERE}:async_copy.async_load", f"{_AMPERE}:async_copy.async_copy_global_to_shared"],
    "mma_v2": [f"{_AMPERE}:mma_v2"],
    "hopper": [_HOPPER],
    "mbarrier": [f"{_HOPPER}:mbarrier"],
    "tma_load": [f"{_HOPPER}:tma.async_load", f"{_HOPPER}:tma.async_copy_global_to_shared"],
    "tma_store": [f"{_HOPPER}:tma.async_store", f"{_HOPPER}:tma.async_copy_shared_to_global"],
    "tma_store_wait": [f"{_HOPPER}:tma.store_wait"],
    "TensorDescriptor": [f"{_GLUON}.nvidia.hopper:TensorDescriptor"],
    "current_target": ["triton.language.target_info:current_target"],
    "is_interpreting": ["triton:knobs.runtime.interpret"],
    "InterpreterBuilder": ["triton.runtime.interpreter:InterpreterBuilder"],
    "OutOfResources": ["triton.runtime.errors:OutOfResources"],
}
"""Where each name is, the newest place first: Triton 3.9 keeps some old names, as functions that only raise."""

_LAUNCHER_START = ("gridX", "gridY", "gridZ", "stream", "function")
LAUNCHER_PARAMETERS = (
    (*_LAUNCHER_START, "args"),
    (*_LAUNCHER_START, "kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook", "args"),
)
"""The ways in which NVIDIA's launcher has spelled the one order of arguments that `launcher_of` knows."""


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for place in NAMES[name]:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(place)
    raise CompileError(f"Triton {triton.__version__} has no {' or '.join(NAMES[name])}")


def compile_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
    """Without a launch. Under the interpreter it does nothing."""
    return kernel.warmup(*arguments, grid=grid, **options)


def launcher_of(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """A function of the grid, the stream, a header and the arguments; and that header. None if this has changed."""
    try:
        # The three Nones stand for the metadata and hooks of Triton's own profiler.
        launcher, header = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    except AttributeError:
        return None
    return (launcher, header) if tuple(inspect.signature(launcher).parameters) in LAUNCHER_PARAMETERS else None


def mend_interpreter() -> None:
    """Makes it agree with the compiler in two ways. Neither changes a result that was already right."""
    builder = __getattr__("InterpreterBuilder")
    binary_op, subtract = builder.binary_op, tl.constexpr.__sub__

    def typed_binary_op(*arguments: Any) -> Any:
        # A comparison gets the type of its operands, and from 3.9 on, a mask of that type is refused.
        handle = binary_op(*arguments)
        if handle.data.dtype == bool:
            handle.dtype = tl.int1
        return handle

    builder.binary_op = typed_binary_op
    # From 3.8 on, this difference is wrapped in a constexpr, which no later step takes.
    tl.constexpr.__sub__ = lambda a, b: a.value - b if isinstance(b, tl.tensor) else subtract(a, b)

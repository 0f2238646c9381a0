"""Every name of Triton that is private, experimental or has moved. Other modules take them from here.

Each is looked up when it is first imported, so that a name which only the tuned kernels need cannot break the others.
"""

import contextlib
import copy
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    "make_tensordesc_arg": ["triton.backends.nvidia.driver:make_tensordesc_arg"],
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


class Launcher(NamedTuple):
    """Launches one compiled kernel on one grid, and checks nothing."""

    run: Callable[..., None]
    """Takes the raw stream, and then the leading arguments: addresses, Nones and expanded descriptors."""
    expand: Callable[[int, Any], Sequence[Any]]
    """What `run` takes for the descriptor that is the kernel's argument of this index."""


def launcher_of(compiled: Any, grid: Sequence[int], leading: Sequence[Any], bound: tuple[Any, ...]) -> Launcher | None:
    """For arguments like `leading`, followed by `bound`. None if Triton's launcher has changed."""
    try:
        # The three Nones stand for the metadata and hooks of Triton's own profiler.
        launch, header = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    except AttributeError:
        return None
    if tuple(inspect.signature(launch).parameters) not in LAUNCHER_PARAMETERS:
        return None
    try:
        launch, header, is_flat, expand = _beneath_python(launch, header, leading)
    except (AttributeError, CompileError, LookupError, TypeError, ValueError):
        is_flat, expand = True, lambda _, descriptor: (descriptor,)
    x, y, z = grid
    if is_flat:
        return Launcher(lambda stream, *values: launch(x, y, z, stream, *header, *values, *bound), expand)
    return Launcher(lambda stream, *values: launch(x, y, z, stream, *header, values + bound), expand)


def _beneath_python(launcher: Any, header: tuple[Any, ...], leading: Sequence[Any]) -> tuple[Any, ...]:
    """The C function under NVIDIA's launcher, its header, whether the kernel's arguments are flat, and `expand`.

    The Python above that function takes longer than the launch. Raises if it does more than pass arguments on.
    """
    if launcher.global_scratch_size or launcher.profile_scratch_size or getattr(launcher, "gsan_enabled", False):
        raise ValueError("each launch needs memory of its own")
    # A copy shows what it would pass on, and launches nothing.
    probe, marker = copy.copy(launcher), object()
    seen: list[Any] = []
    probe.launch = lambda *arguments: seen.extend(arguments)
    probe(2, 3, 5, 7, *header, marker)
    start, (*header_in_c, last) = seen[:4], seen[4:]
    if start != [2, 3, 5, 7] or last not in (marker, (marker,)):
        raise ValueError("the arguments are in an unknown order")

    function, metadata = launcher.launch, {}
    if places := [index for index, argument in enumerate(leading) if hasattr(argument, "block_shape")]:
        wrapped = inspect.getclosurevars(function).nonlocals
        function, metadata = wrapped["launcher"], dict(zip(places, wrapped["tensordesc_meta"], strict=True))
    if not inspect.isbuiltin(function) or None in metadata.values():
        raise ValueError("the function is wrapped in an unknown way")
    expand = _expander(metadata)
    for index in places:
        expand(index, leading[index])  # So that it fails now, if it is to.
    return function, tuple(header_in_c), last is marker, expand


def _expander(metadata: dict[int, Any]) -> Callable[[int, Any], Sequence[Any]]:
    """A descriptor keeps what it was encoded as, so it must not be changed after a launch."""
    encode = __getattr__("make_tensordesc_arg")
    unused = (None,) * (len(inspect.signature(encode).parameters) == 3)
    names = {index: f"encoded for {each}" for index, each in metadata.items()}

    def expand(index: int, descriptor: Any) -> Sequence[Any]:
        kept = descriptor.__dict__
        return kept.get(names[index]) or kept.setdefault(names[index], encode(descriptor, metadata[index], *unused))

    return expand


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

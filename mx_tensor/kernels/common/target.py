"""What the GPU being compiled for has, as constants for kernels."""

import triton

from .triton_internals import current_target, is_interpreting, mend_interpreter

INTERPRETED = bool(is_interpreting)
if INTERPRETED:
    mend_interpreter()


@triton.constexpr_function
def nvidia_capability() -> int:
    """Such as 90 for Hopper. It is 0 for other GPUs and under the interpreter."""
    if INTERPRETED:
        return 0
    target = current_target()
    return target.arch if target.backend == "cuda" else 0

"""What the GPU being compiled for has, as constants for kernels."""

import triton
from triton.language.target_info import current_target

INTERPRETED = bool(triton.knobs.runtime.interpret)


@triton.constexpr_function
def nvidia_capability() -> int:
    """Such as 90 for Hopper. It is 0 for other GPUs and under the interpreter."""
    if INTERPRETED:
        return 0
    target = current_target()
    return target.arch if target.backend == "cuda" else 0

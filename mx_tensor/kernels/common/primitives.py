"""Steps that some GPUs or Triton's interpreter lack or get wrong, each with a stand-in."""

import triton
import triton.language as tl

from .triton_internals import current_target, is_interpreting, mend_interpreter

INTERPRETED = tl.constexpr(bool(is_interpreting))
if is_interpreting:
    mend_interpreter()


@triton.constexpr_function
def nvidia_capability() -> int:
    """Of the GPU being compiled for, such as 90 for Hopper. It is 0 for other GPUs and under the interpreter."""
    if INTERPRETED:
        return 0
    target = current_target()
    return target.arch if target.backend == "cuda" else 0


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return as_float(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32, to nearest, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = as_bits(x)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The float32 that `x` would be after a stay in `dtype`."""
    return widen(narrow(x, dtype))


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """Hides from LLVM that these int32 are bytes. It would add them by add.s16x2, which an assembler gets wrong."""
    if nvidia_capability() >= 90:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
    else:
        return x


@triton.jit
def plain_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED or a.dtype == tl.float32:
        return tl.dot(widen(a), widen(b), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """For an `a` that is computed in registers."""
    total = plain_dot(a, b, total)
    if nvidia_capability() == 90:
        # Triton 3.6 leaves wgmma instructions in flight at the end of a loop's body, and the next turn then
        # overwrites the registers that they read. The results are wrong at random.
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)
    return total


@triton.jit
def wait_for_inputs() -> None:
    """From Hopper on, a kernel launched with launch_pdl starts while the one before it still runs.

    A program calls this before it touches memory, unless the kernel before it waits first and only then lets it start.
    At least one program must call it in any case, so that kernels finish in order.
    """
    if nvidia_capability() >= 90:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_kernel_start() -> None:
    if nvidia_capability() >= 90:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(at: tl.tensor) -> None:
    """Into the L2 cache, which every write goes through. So it may come before `wait_for_inputs`."""
    if nvidia_capability():
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [at.to(tl.int64)], tl.int32, False, 1)

"""Starts and awaits wgmma on e4m3, where several instructions in flight read the same registers.

Triton copies such an operand for each matmul, and from 3.9 on its assembler keeps the copies. They leave too few
registers for the totals, which costs up to a third of the speed. So where Gluon lets assembly name shared memory, as
from that release, the instructions are written out here.
"""

import triton

from ..common.permute import split4
from ..common.triton_internals import gl, gluon, hopper

_WRITTEN_OUT = gl.constexpr(hasattr(gl, "inline_asm"))
# A thread's words of a [64, 128] operand, four for each instruction.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[8, 0], [0, 4], [0, 8], [0, 16]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 32],
    )
)
_TIED = gl.constexpr(",".join(["=f"] * 32 + [str(index) for index in range(32)]))


@triton.constexpr_function
def _start_constraints(reuses: bool) -> str:
    return ",".join(["=f"] * 32 + ["r"] * 18 + [str(index) for index in range(32 if reuses else 0)])


@triton.constexpr_function
def _start_ptx(reuses: bool, label: int) -> str:
    """A descriptor has the address in units of 16 bytes, 1024 bytes between groups of 8 rows, and a swizzle of 128."""

    def operands(first: int, count: int) -> str:
        return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"

    steps = "".join(
        f"""mov.b64 tile, {{at, 0x40000040}}; add.u32 at, at, 2; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3
        {operands(0, 32)}, {operands(32 + 4 * step, 4)}, tile, {1 if step else "keep" if reuses else 0}, 1, 1;"""
        for step in range(4)
    )
    return f"""{{ /* {label} */ .reg .b32 at; .reg .b64 tile; .reg .pred keep; bfe.u32 at, $48, 4, 14;
        setp.ne.u32 keep, $49, 0; wgmma.fence.sync.aligned; {steps} wgmma.commit_group.sync.aligned; }}"""


@triton.constexpr_function
def _wait_ptx(in_flight: int, label: int) -> str:
    return f"wgmma.wait_group.sync.aligned {in_flight}; /* {label} */"


@gluon.jit
def start(
    weights: gl.tensor, x: gl.base_value, old: gl.tensor, never: gl.tensor, REUSES: gl.constexpr, LABEL: gl.constexpr
) -> gl.base_value:
    """`weights @ x.T` for two [64, 128] operands, laid out as `old`, and if REUSES, in its registers.

    `never` is false, but not to the compiler, which would otherwise take another set of registers and spill. Each
    branch has its own LABEL, or the compiler would share their first instructions, and branch with those in flight.
    """
    if _WRITTEN_OUT:
        a, b, c, d = split4(weights.to(gl.uint8, bitcast=True).to(gl.uint32))
        words = gl.convert_layout(a | (b << 8) | (c << 16) | (d << 24), _WORDS, assert_trivial=True)
        operands = (words, x, never.to(gl.int32), old) if REUSES else (words, x, never.to(gl.int32))
        return gl.inline_asm(_start_ptx(REUSES, LABEL), _start_constraints(REUSES), operands, old.type)
    else:
        return hopper.warpgroup_mma(weights, x.permute((1, 0)), old, use_acc=never if REUSES else False, is_async=True)


@gluon.jit
def wait(started: gl.base_value, IN_FLIGHT: gl.constexpr, LABEL: gl.constexpr) -> gl.tensor:
    if _WRITTEN_OUT:
        return gl.inline_asm(_wait_ptx(IN_FLIGHT, LABEL), _TIED, [started], started.type)
    else:
        return hopper.warpgroup_mma_wait(IN_FLIGHT, (started,))

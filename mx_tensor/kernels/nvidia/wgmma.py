"""Starts and awaits wgmma, for a tile of the input that is whole, or in pieces of 64 rows.

Triton gives each piece a matmul of its own, and copies their common operand for each. From 3.9 on its assembler keeps
the copies, which cost up to a third of the speed. So where Gluon lets assembly name shared memory, as from that
release, the instructions are written out here. One can span three pieces, though a tensor's sides are powers of two.
"""

import triton

from ..common.permute import split4
from ..common.triton_internals import gl, gluon, hopper

WRITTEN_OUT = gl.constexpr(hasattr(gl, "inline_asm"))
_TYPES = {"fp8e4nv": "k32.f32.e4m3.e4m3", "bf16": "k16.f32.bf16.bf16", "fp16": "k16.f32.f16.f16"}


@triton.constexpr_function
def _word_layout(warps: int) -> gl.DistributedLinearLayout:
    """Of a left operand with 128 bytes in a row: a thread has four words for each instruction."""
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], [0, 4], [0, 8], [0, 16]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << bit, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16 * warps, 32],
    )


@triton.constexpr_function
def _constraints(pieces: int, words: int, is_tied: bool) -> str:
    return ",".join(["=f"] * 32 * pieces + ["r"] * words + [str(index) for index in range(32 * pieces * is_tied)])


@triton.constexpr_function
def _start_ptx(dtype: gl.dtype, pieces: int, reuses: bool, label: int) -> str:
    """A descriptor has the address in units of 16 bytes, 1024 bytes between groups of 8 rows, and a swizzle of 128."""

    def operands(first: int, count: int) -> str:
        return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"

    sums, signs = 32 * pieces, "1, 1" if dtype.primitive_bitwidth == 8 else "1, 1, 0"
    steps = "".join(
        f"""mov.b64 tile, {{at, 0x40000040}}; add.u32 at, at, 2;
        wgmma.mma_async.sync.aligned.m64n{64 * pieces}{_TYPES[dtype.name]} {operands(0, sums)},
        {operands(sums + 4 * step, 4)}, tile, {1 if step else "keep" if reuses else 0}, {signs};"""
        for step in range(4)
    )
    return f"""{{ /* {label} */ .reg .b32 at; .reg .b64 tile; .reg .pred keep; bfe.u32 at, ${sums + 16}, 4, 14;
        setp.ne.u32 keep, ${sums + 17}, 0; wgmma.fence.sync.aligned; {steps} wgmma.commit_group.sync.aligned; }}"""


@triton.constexpr_function
def _wait_ptx(in_flight: int, label: int) -> str:
    return f"wgmma.wait_group.sync.aligned {in_flight}; /* {label} */"


@gluon.jit
def _words(weights: gl.tensor) -> gl.tensor:
    if weights.dtype.primitive_bitwidth == 8:
        a, b, c, d = split4(weights.to(gl.uint8, bitcast=True).to(gl.uint32))
        words = a | (b << 8) | (c << 16) | (d << 24)
    else:
        a, b = weights.to(gl.uint16, bitcast=True).to(gl.uint32).reshape(weights.shape[0], 32, 2).split()
        words = a | (b << 16)
    return gl.convert_layout(words, _word_layout(gl.num_warps()), assert_trivial=True)


@gluon.jit
def start(
    weights: gl.tensor, x: gl.base_value, old: gl.tensor, never: gl.tensor, REUSES: gl.constexpr, LABEL: gl.constexpr
) -> gl.base_value:
    """`weights @ x.T` for one piece, laid out as `old`, and if REUSES, in its registers.

    `never` is false, but not to the compiler, which would otherwise take another set of registers and spill. Each
    branch has its own LABEL, or the compiler would share their first instructions, and branch with those in flight.
    """
    if WRITTEN_OUT:
        operands = (_words(weights), x, never.to(gl.int32)) + ((old,) if REUSES else ())
        return gl.inline_asm(
            _start_ptx(weights.dtype, 1, REUSES, LABEL), _constraints(1, 18, REUSES), operands, old.type
        )
    else:
        return hopper.warpgroup_mma(weights, x.permute((1, 0)), old, use_acc=never if REUSES else False, is_async=True)


@gluon.jit
def wait(started: gl.base_value, IN_FLIGHT: gl.constexpr, LABEL: gl.constexpr) -> gl.tensor:
    if WRITTEN_OUT:
        return gl.inline_asm(_wait_ptx(IN_FLIGHT, LABEL), _constraints(1, 0, True), [started], started.type)
    else:
        return hopper.warpgroup_mma_wait(IN_FLIGHT, (started,))


@gluon.jit
def resumed(totals: gl.tuple) -> gl.tuple:
    """Totals that `add` takes, from those that are whole."""
    if WRITTEN_OUT and len(totals) > 1:
        return totals
    else:
        started: gl.tuple = ()
        for piece in gl.static_range(len(totals)):
            started += (hopper.warpgroup_mma_init(totals[piece]),)
        return started


@gluon.jit
def wait_for_all(totals: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    if len(totals) == 1:
        return (hopper.warpgroup_mma_wait(IN_FLIGHT, totals),)
    elif WRITTEN_OUT:
        PIECES: gl.constexpr = len(totals)
        return gl.inline_asm(_wait_ptx(IN_FLIGHT, 0), _constraints(PIECES, 0, True), totals, (totals[0].type,) * PIECES)
    else:
        return hopper.warpgroup_mma_wait(IN_FLIGHT, totals)


@gluon.jit
def add(weights: gl.tensor, xs: gl.tuple, totals: gl.tuple) -> gl.tuple:
    """Starts to add `weights @ x.T` to each piece's total, and waits for the call before.

    If WRITTEN_OUT, each piece must follow the one before it in shared memory.
    """
    PIECES: gl.constexpr = len(totals)
    if WRITTEN_OUT and PIECES > 1:
        PTX: gl.constexpr = _start_ptx(weights.dtype, PIECES, True, 0)
        operands = (_words(weights), xs[0], gl.to_tensor(1)) + totals  # noqa: RUF005 (Triton cannot unpack here)
        started = gl.inline_asm(PTX, _constraints(PIECES, 18, True), operands, (totals[0].type,) * PIECES)
        return wait_for_all(started, 1)
    else:
        started = ()
        for piece in gl.static_range(PIECES):
            started += (hopper.warpgroup_mma(weights, xs[piece].permute((1, 0)), totals[piece], is_async=True),)
        return resumed(wait_for_all(started, PIECES))

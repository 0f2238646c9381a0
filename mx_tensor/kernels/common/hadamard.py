"""The twin of `numerics.hadamard`, as a device function."""

import triton
import triton.language as tl

from .primitives import as_bits, as_float, narrow, nvidia_capability, widen


@triton.jit
def _narrow_in_pairs(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Where each result is widened again, the assembler would convert them one by one, on a unit that is far slower."""
    if dtype == tl.float32 or nvidia_capability() < 80:
        return narrow(x, dtype)
    else:
        PTX: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == tl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return tl.inline_asm_elementwise(PTX, "=r,f,f", [x], dtype.value, True, 2)


@triton.jit
def rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A tile of any shape whose values, in order, are whole groups. It keeps its dtype. A SIZE of None leaves it."""
    if SIZE is not None:
        values = widen(x)
        signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
        for level in tl.static_range(7):
            if (1 << level) < SIZE:
                pairs = values.reshape(x.numel >> (level + 1), 2, 1 << level)
                # The integer sum and difference cancel as they compile. What is left is the partner's register, or
                # one shuffle, where `tl.split` would move the tile through shared memory.
                bits = as_bits(pairs)
                partners = as_float(tl.sum(bits, 1, keep_dims=True) - bits)
                # The product is exact, so it is all the same whether it is fused with the sum.
                values = (pairs * signs + partners).reshape(x.shape)
        x = _narrow_in_pairs(values * SIZE**-0.5, x.dtype)
    return x

"""Pass an MXTensor to a Triton kernel of your own: here, the length of each row of an MXFP4 matrix.

    python tutorials/write_a_kernel.py

It needs Triton. Without a GPU, it runs under Triton's interpreter.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import triton
import triton.language as tl

from mx_tensor import MXTensor, as_bytes, to_mx


@triton.jit
def scale_value(byte: tl.tensor) -> tl.tensor:
    """A scale byte is a float32's exponent field, except at its ends: 0 is 2^-127, not zero, and 255 is NaN."""
    bits = tl.maximum(byte.to(tl.int32) << 23, 1 << 22)
    return tl.where(byte == 255, 0x7FC00000, bits).to(tl.float32, bitcast=True)


@triton.jit
def fp4_magnitude(code: tl.tensor) -> tl.tensor:
    """Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Bit 3 is the sign."""
    # The fields line up with a float32's, subnormals too, and only the exponent's bias differs.
    return ((code.to(tl.int32) & 7) << 22).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def row_norms_kernel(
    DATA: tl.tensor,
    SCALE: tl.tensor,
    OUT: tl.tensor,
    length: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)[:, None]
    # A block of 32 values is 16 bytes and one scale. The even value of each pair is in the low nibble.
    byte = block * 16 + tl.arange(0, 16)[None, :]
    pairs = tl.load(DATA + row * data_stride + byte, 2 * byte < length, 0)
    scale = scale_value(tl.load(SCALE + row * scale_stride + block, 32 * block < length, 127))
    even = fp4_magnitude(pairs) * scale
    odd = tl.where(2 * byte + 1 < length, fp4_magnitude(pairs >> 4) * scale, 0.0)
    tl.store(OUT + row, tl.sqrt(tl.sum(even * even + odd * odd)))


def row_norms(t: MXTensor) -> torch.Tensor:
    if (t.format, t.ndim, t.axis, t.block_size) != ("mxfp4", 2, 1, 32):
        raise ValueError("row_norms takes an mxfp4 matrix with blocks of 32 along its rows")
    # Triton refuses t.scale, whose dtype is float8_e8m0fnu. as_bytes views it, and leaves t as it is.
    data, scale = as_bytes(t.qdata).contiguous(), as_bytes(t.scale).contiguous()
    out = torch.empty(len(t), dtype=torch.float32, device=t.device)
    blocks = triton.next_power_of_2(scale.shape[1])
    row_norms_kernel[(len(t),)](data, scale, out, t.shape[1], data.stride(0), scale.stride(0), blocks)
    return out


if __name__ == "__main__":
    torch.manual_seed(0)
    weight = to_mx(torch.randn(4, 1001, device="cuda" if torch.cuda.is_available() else "cpu"), "mxfp4")
    weight.scale.view(torch.uint8)[3, 0] = 255
    ours, theirs = row_norms(weight), weight.dequantize().norm(dim=1)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    print("from the packed bytes:", *(f"{value:.3f}" for value in ours))
    print("from dequantize():    ", *(f"{value:.3f}" for value in theirs))

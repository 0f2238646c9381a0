"""The CPU kernels on tensors. Each checks every device, dtype, shape and stride before it passes an address."""

import functools
import math
from collections.abc import Sequence

import torch

from ...numerics.e8m0 import exponent_carry
from ...numerics.formats import Format, block_size_for
from ...numerics.parts import Parts, block_size_of, empty_parts, stored_lengths
from ...numerics.rounding import Rounding
from ...numerics.settings import Matmul
from ...numerics.tiled import row_tiles
from ...torch_internals import has_values
from ..common.arguments import PackedCall
from . import library
from .tables import tables

# In the order of the enums in mx.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LINEAR, _QUANTIZE, _DEQUANTIZE = range(3)
_ELEMENTS = ((4, 1), (6, 3), (6, 2), (8, 3), (8, 2), (8, 6))
"""Bits, and mantissa bits."""


def _checked(t: torch.Tensor | None, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Contiguous. A copy is made only of a view, which costs no more than reading it."""
    if t is None or t.dtype is not dtype or t.shape != shape or not t.is_cpu:
        found = None if t is None else f"{t.dtype} of shape {tuple(t.shape)} on {t.device}"
        raise RuntimeError(f"{name} must be {dtype} of shape {shape} on the CPU, not {found}")
    if not (stored := t.untyped_storage().nbytes()):
        raise RuntimeError(f"{name} has no memory, as after FSDP2 has freed it; call the module that was sharded")
    if not has_values(t):
        # Autograd's unstored zero claims a storage, at address 0.
        return torch.zeros(shape, dtype=dtype, device="cpu")
    if t.is_neg() or not t.is_contiguous():
        return t.resolve_neg().contiguous()
    if stored < (needed := t.storage_offset() * dtype.itemsize + t.nbytes):
        raise RuntimeError(f"{name} needs {needed} bytes, but its storage was resized to {stored}; load it again")
    return t


class Kernel:
    """An operation on a packed matrix of [rows, length] and a dense one of [..., length]. Neither is empty."""

    def __init__(
        self,
        operation: int,
        rows: int,
        dense_shape: tuple[int, ...],
        dtype: torch.dtype,
        fmt: Format,
        block_size: int,
        carry: int = 0,
    ) -> None:
        length, block_size = dense_shape[-1], block_size_for(fmt, block_size)
        sizes = math.prod(dense_shape[:-1]), rows, length
        if min(sizes) < 1:
            raise ValueError(f"the CPU kernels take no empty matrix, as in {sizes}")
        lengths, element = stored_lengths(length, fmt, block_size), _ELEMENTS.index((fmt.bits, fmt.mantissa_bits))
        kinds = operation, library.INSTRUCTION_SETS.index(library.library().instruction_set), element
        self._plan = library.Plan(
            *kinds, DTYPES.index(dtype), *sizes, block_size, length * dtype.itemsize, *lengths, carry
        )
        self._tables, self._dtype, self._dense_shape = tables(fmt, dtype), dtype, dense_shape
        self._part_shapes = (rows, lengths[0]), (rows, lengths[1]), (rows, 1) if fmt.has_tensor_scale else None

    def run(
        self,
        dense: torch.Tensor,
        parts: Sequence[torch.Tensor],
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> None:
        """Whatever it writes to must be new."""
        data_shape, scale_shape, floats_shape = self._part_shapes
        tensor_scale = parts[2] if len(parts) > 2 else None
        library.run(
            self._plan,
            self._tables,
            _checked(dense, "the input", self._dtype, self._dense_shape),
            _checked(parts[0], "qdata", torch.uint8, data_shape),
            _checked(parts[1], "the scales", torch.uint8, scale_shape),
            floats_shape and _checked(tensor_scale, "the tensor scale", torch.float32, floats_shape),
            None if bias is None else _checked(bias, "the bias", self._dtype, data_shape[:1]),
            out,
        )


_kernel = functools.lru_cache(maxsize=1024)(Kernel)


def prepare_linear(matmul: Matmul, batch: tuple[int, ...]) -> PackedCall:
    """For an input of [*batch, k], which has m rows. It casts none."""
    kernel, shape = (
        Kernel(_LINEAR, matmul.n, (*batch, matmul.k), matmul.dtype, *matmul.settings[:2]),
        (*batch, matmul.n),
    )

    def linear(x: torch.Tensor, parts: Sequence[torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
        out = x.new_empty(shape)
        kernel.run(x, parts, bias, out)
        return out

    return linear


def quantize(
    x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int, tensor_scale: torch.Tensor | None
) -> Parts:
    """The blocks of a matrix."""
    parts, (rows, length) = empty_parts(x, fmt, block_size), x.shape
    # A tile at a time, if its rows have to be copied first.
    for tile in [slice(None)] if x.is_contiguous() else row_tiles(rows, length, x.device):
        own = x[tile]
        kernel = _kernel(_QUANTIZE, len(own), tuple(own.shape), x.dtype, fmt, block_size, exponent_carry(fmt, rounding))
        kernel.run(own, Parts(*parts, tensor_scale).at(tile))
    return parts


def dequantize(parts: Parts, fmt: Format, length: int, dtype: torch.dtype) -> torch.Tensor:
    """The first `length` values of each row of a packed matrix."""
    out = parts.data.new_empty((rows := parts.data.shape[0], length), dtype=dtype)
    data_length, blocks = stored_lengths(length, fmt, block_size := block_size_of(parts, fmt))
    if blocks < parts.scale.shape[1]:
        parts = Parts(parts.data[:, :data_length], parts.scale[:, :blocks], parts.tensor_scale)
    _kernel(_DEQUANTIZE, rows, (rows, length), dtype, fmt, block_size).run(out, parts)
    return out

"""Matmuls with a stack of packed matrices, as the experts of a mixture have."""

from typing import Any

import torch

from ...backends import ops
from ...torch_internals import GROUPED_MM
from ..core import MXTensor
from ..table import implements
from .operands import check_operands, is_packed_along, matmul_spec


def times_stack(x: torch.Tensor, stack: Any, offsets: torch.Tensor | None) -> torch.Tensor:
    """Each group of the rows of `x` times its own matrix of `stack`, whose blocks run along axis 1 or 2."""
    check_operands(x, stack, None)
    spec = matmul_spec(x, stack)
    x = x.dequantize() if isinstance(x, MXTensor) else x
    parts = stack._parts.map(lambda part: part.movedim(spec.axis, 2))
    # Autograd has already recorded the matmul that this stands for.
    with torch.no_grad():
        if spec.axis == 1:
            return ops.grouped_linear(x, *parts.blocks, offsets, *spec.named_settings, *parts.floats)
        settings = spec.tagged_format, spec.block_size, spec.backend
        return ops.grouped_across_blocks(x, *parts.blocks, offsets, stack.shape[2], *settings, parts.tensor_scale)


def _is_stack(t: torch.Tensor) -> bool:
    return t.ndim == 3 and (is_packed_along(t, 1) or is_packed_along(t, 2))


@implements(GROUPED_MM.default)
def _grouped_mm(
    op: Any,
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """With whole blocks it takes any widths, strides and float dtype. A lazy view falls back to torch's own."""
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if a.ndim == b.ndim == 3 and offs is None:
        return torch.bmm(a, b)
    if a.ndim == 2 and _is_stack(b):
        return times_stack(a, b, _checked(offs, b))
    if b.ndim == 2 and _is_stack(a):
        return times_stack(b.t(), a.mT, _checked(offs, a)).t().contiguous()
    return NotImplemented


def _checked(offsets: torch.Tensor | None, stack: torch.Tensor) -> torch.Tensor:
    if (
        offsets is None
        or offsets.shape != stack.shape[:1]
        or (offsets.dtype, offsets.device) != (torch.int32, stack.device)
    ):
        found = None if offsets is None else f"{offsets.dtype} of shape {tuple(offsets.shape)} on {offsets.device}"
        raise RuntimeError(
            f"offs must be {stack.shape[0]} values of torch.int32 on {stack.device}, the end of each group, not {found}"
        )
    return offsets

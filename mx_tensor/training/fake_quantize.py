"""A cast to train through: plain tensors in and out, and a straight-through gradient."""

from typing import Any

import torch

from ..numerics.formats import FormatLike
from ..numerics.rounding import Rounding
from ..numerics.stochastic import draw_seeds
from ..tensor.convert import own_tensor_scale, spec_for
from ..tensor.core import MXTensor
from .recipe import Cast


def fake_quantize(
    x: torch.Tensor,
    format: FormatLike = "mxfp8",
    rounding: Rounding | str | None = None,
    axis: int = -1,
    block_size: int | None = None,
    *,
    stochastic: bool = False,
) -> torch.Tensor:
    """A plain tensor with the values of `to_mx(x, ...).dequantize()`, whose arguments and defaults it has.

    The gradient passes straight through to `x`, also where a value is clipped. It compiles without a graph break.
    """
    spec = spec_for(x, format, rounding, axis, block_size, stochastic, "fake_quantize")
    x, cast = x.dequantize() if isinstance(x, MXTensor) else x, Cast(spec.format, spec.rounding)
    tensor_scale = own_tensor_scale(x.detach(), spec).movedim(spec.axis, -1) if cast.has_tensor_scale else None
    seed = draw_seeds(1, x.device) if stochastic else None
    rows = fake_quantize_rows(x.movedim(spec.axis, -1), cast, spec.block_size, x.dtype, seed, tensor_scale)
    return rows.movedim(-1, spec.axis).contiguous()


def fake_quantize_rows(
    rows: torch.Tensor,
    cast: Cast,
    block_size: int,
    dtype: torch.dtype,
    seed: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Along the last axis, for settings that are checked. Layers may share a `tensor_scale`."""
    return _StraightThrough.apply(rows, cast, block_size, dtype, seed, tensor_scale)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(rows: torch.Tensor, cast: Cast, block_size: int, dtype: Any, seed: Any, tensor_scale: Any) -> Any:
        # Detached, since autograd forbids writing to a view that a custom function made.
        return cast.rounded(rows, block_size, dtype, seed, tensor_scale).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved. torch.func takes only functions that have this method."""

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad, None, None, None, None, None

"""to_mx: a plain tensor as MX blocks."""

import torch

from ..backends import ops
from ..numerics.formats import Format, FormatLike, as_format, block_size_for, check_dense_dtype, rounding_for
from ..numerics.hadamard import tagged
from ..numerics.rounding import Rounding
from ..numerics.stochastic import draw_seeds
from ..numerics.tensor_scale import LEAST, shared_axes
from .checks import check_axis
from .core import MXTensor
from .spec import Spec


def to_mx(
    x: torch.Tensor,
    format: FormatLike = "mxfp8",
    rounding: Rounding | str | None = None,
    axis: int = -1,
    block_size: int | None = None,
    *,
    stochastic: bool = False,
) -> MXTensor:
    """Casts `x` to an MX format, in blocks of `block_size`, 32 if left out, along `axis`.

    `x` is float16, bfloat16, float32 or float64. `format` is a `Format` or its name, such as "mxfp4" or "mxfp8".
    `rounding` picks each block's scale, and is "floor" if left out. Elements round to nearest, ties to even, and
    saturate. A block that holds NaN or Inf decodes to NaN throughout. The result is detached: no gradient flows to `x`.

    If `stochastic`, each element rounds up or down at random, from torch's generator, so that its mean is its value.
    `rounding` is then "rceil" if left out, since "floor" and "rne" can clip a block's largest values.

    "nvfp4" has blocks of 16, and takes neither `rounding` nor `stochastic`. It has one tensor scale, or one for each
    matrix of a 3-d `x`.
    """
    spec = spec_for(x, format, rounding, axis, block_size, stochastic, "to_mx")
    return cast(x, spec, seed=draw_seeds(1, x.device) if stochastic else None)


def spec_for(
    x: torch.Tensor,
    format: FormatLike,
    rounding: Rounding | str | None,
    axis: int,
    block_size: int | None,
    stochastic: bool,
    caller: str,
) -> Spec:
    """Checks the arguments of `to_mx`, and fills in their defaults."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{caller} takes a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{caller} takes a dense tensor; convert a sparse or nested one first")
    check_dense_dtype(x.dtype, f"the tensor given to {caller}")
    if not isinstance(stochastic, bool):
        raise TypeError(f"stochastic must be True or False, not {stochastic!r}; to set the seed, use torch.manual_seed")
    fmt = as_format(format)
    if stochastic and fmt.has_tensor_scale:
        raise ValueError(f"{fmt} has no stochastic rounding, since its scales can clip; use mxfp4, or leave it out")
    default = fmt.best_rounding if fmt.has_tensor_scale else Rounding.RCEIL if stochastic else Rounding.FLOOR
    rounding = default if rounding is None else rounding_for([fmt], rounding)
    return Spec(fmt.value, check_axis(axis, x.ndim), block_size_for(fmt, block_size), rounding.value)


def cast(
    x: torch.Tensor, spec: Spec, tensor_scale: torch.Tensor | None = None, seed: torch.Tensor | None = None
) -> MXTensor:
    """`to_mx`, for settings that are checked. A `tensor_scale` that broadcasts to `x` takes the place of its own."""
    values = x.dequantize() if isinstance(x, MXTensor) else x.detach()
    # Blocks are contiguous in memory whatever the axis, which is how a matmul reads them.
    rows, floats = values.movedim(spec.axis, -1), []
    if as_format(spec.format).has_tensor_scale:
        shape = (*x.shape[: spec.axis], 1, *x.shape[spec.axis + 1 :])
        if tensor_scale is None:
            tensor_scale = own_tensor_scale(values, spec)
        for_each_row = tensor_scale.to(x.device).expand(shape).movedim(spec.axis, -1)
        floats = [for_each_row.clone(memory_format=torch.contiguous_format)]
    blocks = ops.quantize(rows, spec.tagged_format, spec.rounding, spec.block_size, seed, *floats)
    return MXTensor([part.movedim(-1, spec.axis) for part in (*blocks, *floats)], spec, x.dtype, x.shape)


def own_tensor_scale(x: torch.Tensor, spec: Spec) -> torch.Tensor:
    """It has the axes of `x`, and broadcasts to it."""
    for_each_row = ops.row_scales(x.movedim(spec.axis, -1), spec.tagged_format).movedim(-1, spec.axis)
    return _largest(for_each_row, shared_axes(x.ndim))


def cast_like(like: MXTensor, values: torch.Tensor, tensor_scale: torch.Tensor | None = None) -> MXTensor:
    """With its settings, and its activation scale if the rows are as many."""
    result, kept = cast(values, like._spec.alone, tensor_scale), like._activation_scale
    if kept is not None and kept.shape == result._parts[2].shape:
        result._activation_scale = kept.to(values.device, copy=True)
    return result


def tensor_scale_of(weight: torch.Tensor, axis: int = -1, hadamard: int | None = None) -> torch.Tensor:
    """The one that a plain tensor needs in nvfp4, as a scalar. The axis matters only to a rotation."""
    rows = weight.detach().movedim(axis if hadamard else -1, -1)
    return _largest(ops.row_scales(rows, tagged(Format.nvfp4.value, hadamard)).flatten(), [0]).view(())


def _largest(scales: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return scales.amax(axes, keepdim=True) if scales.numel() else scales.new_full([1] * scales.ndim, LEAST)

"""to_mx: a plain tensor as MX blocks."""

import torch

from ..backends import ops
from ..numerics.formats import FormatLike, as_format, check_block_size, check_dense_dtype
from ..numerics.rounding import Rounding, as_rounding
from ..numerics.stochastic import draw_seeds
from .checks import check_axis
from .core import MXTensor
from .spec import Spec


def to_mx(
    x: torch.Tensor,
    format: FormatLike = "mxfp8",
    rounding: Rounding | str | None = None,
    axis: int = -1,
    block_size: int = 32,
    *,
    stochastic: bool = False,
) -> MXTensor:
    """Casts `x` to an MX format, in blocks of `block_size` along `axis`.

    `x` is float16, bfloat16, float32 or float64. `format` is a `Format` or its name, such as "mxfp4" or "mxfp8".
    `rounding` picks each block's scale, and is "floor" if left out. Elements round to nearest, ties to even, and
    saturate. A block that holds NaN or Inf decodes to NaN throughout. The result is detached: no gradient flows to `x`.

    If `stochastic`, each element rounds up or down at random, from torch's generator, so that its mean is its value.
    `rounding` is then "rceil" if left out, since "floor" and "rne" can clip a block's largest values.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"to_mx takes a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("to_mx takes a dense tensor; convert a sparse or nested one first")
    check_dense_dtype(x.dtype, "the tensor given to to_mx")
    check_block_size(block_size)
    if not isinstance(stochastic, bool):
        raise TypeError(f"stochastic must be True or False, not {stochastic!r}; to set the seed, use torch.manual_seed")
    if rounding is None:
        rounding = Rounding.RCEIL if stochastic else Rounding.FLOOR
    fmt, rounding, axis = as_format(format), as_rounding(rounding), check_axis(axis, x.ndim)
    values = x.dequantize() if isinstance(x, MXTensor) else x.detach()
    seed = draw_seeds(1, x.device) if stochastic else None
    # Blocks are contiguous in memory whatever the axis, which is how a matmul reads them.
    parts = ops.quantize(values.movedim(axis, -1), fmt.value, rounding.value, block_size, seed)
    spec = Spec(fmt.value, axis, block_size, rounding.value)
    return MXTensor([part.movedim(-1, axis) for part in parts], spec, x.dtype, x.shape)


def cast_like(like: MXTensor, values: torch.Tensor) -> MXTensor:
    return to_mx(values, like.format, like._spec.rounding, like.axis, like.block_size)._with_spec(like._spec)

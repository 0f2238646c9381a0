"""What every matmul checks of its operands."""

import torch

from ...numerics.rounding import Rounding
from ..core import MXTensor
from ..spec import Spec


def is_packed_along(t: torch.Tensor, axis: int) -> bool:
    return isinstance(t, MXTensor) and t._spec.window is None and t._spec.axis == axis


def check_operands(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, same_dtype: bool = True) -> None:
    if x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"shapes cannot be multiplied: the MX operand sums over {weight.shape[1]} values, "
            f"and the other over {x.shape[-1]}"
        )
    for other in (x,) if bias is None else (x, bias):
        if other.device != weight.device:
            raise RuntimeError(
                f"the MX operand is on device {weight.device} and another on {other.device}; move one with .to(device)"
            )
        if same_dtype and other.dtype != weight.dtype:
            raise RuntimeError(
                f"the MX operand has dtype {weight.dtype} and another {other.dtype}; convert one with .to(dtype)"
            )


def matmul_spec(x: torch.Tensor, weight: MXTensor) -> Spec:
    """The weight's spec, with the format of `x` as its activation if `x` is already in matching blocks."""
    spec = weight._spec
    if spec.activation is not None or not isinstance(x, MXTensor) or not is_packed_along(x, x.ndim - 1):
        return spec
    # rceil clips nothing, so casting the dequantized x again gives the same values, except for int8's code -128.
    can_repeat = not (x.format.is_integer or x.format.has_tensor_scale or weight.format.has_tensor_scale)
    if x.block_size == spec.block_size and can_repeat and not (x.hadamard or weight.hadamard):
        return spec._replace(activation=x._spec.format, activation_rounding=Rounding.RCEIL.value)
    return spec

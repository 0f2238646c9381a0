"""What `F.linear` does with its operands before it multiplies them."""

from collections.abc import Callable

import torch

from ..torch_internals import UNSAFE_VIEW


def _autocasts(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type) and dtype != torch.float64


def computing_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """For a weight of `dtype`."""
    return torch.get_autocast_dtype(device.type) if _autocasts(device, dtype) else dtype


def in_common_dtype(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The input and the bias in `dtype`, or in autocast's. Raises if they do not go with the weight."""
    if _autocasts(x.device, dtype):
        dtype = computing_dtype(x.device, dtype)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    for name, t in (("input", x), ("bias", bias)):
        if t is not None and t.dtype != dtype:
            raise RuntimeError(f"the weight has dtype {dtype} and the {name} {t.dtype}; convert one, or use autocast")
    if x.device != weight.device:
        raise RuntimeError(f"the weight is on device {weight.device} and the input on {x.device}; move one with .to()")
    if x.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"shapes cannot be multiplied: the layer takes {weight.shape[-1]} features, not {x.shape[-1]}"
        )
    return x, bias


def on_rows(multiply: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """The result is never a view to autograd, since writing to one can drop FSDP2's hooks."""
    if x.ndim == 2:
        return multiply(x)
    out = multiply(x.reshape(x.shape[:-1].numel(), x.shape[-1]))
    return UNSAFE_VIEW.default(out, [*x.shape[:-1], out.shape[1]])

"""Checks that elements and scales from outside describe one tensor."""

from collections.abc import Sequence

import torch

from ..numerics.formats import Format
from ..numerics.parts import stored_lengths
from ..numerics.tensor_scale import check_values, spread


def check_axis(axis: int, ndim: int) -> int:
    """`axis` counted from 0."""
    if ndim == 0:
        raise ValueError("a 0-d tensor has no axis to form blocks along; reshape it to (1,)")
    if not isinstance(axis, int) or not -ndim <= axis < ndim:
        raise ValueError(f"axis must be an integer from {-ndim} to {ndim - 1} for a {ndim}-d tensor, not {axis!r}")
    return axis % ndim


def check_parts(
    qdata: torch.Tensor, scale: torch.Tensor, fmt: Format, shape: Sequence[int] | None, axis: int, block_size: int
) -> tuple[int, ...]:
    """The shape of the tensor that the parts hold."""
    element_dtype = torch.float4_e2m1fn_x2 if fmt.bits == 4 else fmt.storage_dtype
    for name, part, dtype in (("qdata", qdata, element_dtype), ("scale", scale, fmt.scale_type.dtype)):
        if not isinstance(part, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(part).__name__}")
        if part.dtype not in (dtype, torch.uint8):
            allowed = "torch.uint8" if dtype == torch.uint8 else f"{dtype} or torch.uint8"
            raise TypeError(f"{name} of {fmt} must be {allowed}, not {part.dtype}")
    if qdata.device != scale.device:
        raise ValueError(f"qdata is on {qdata.device} and scale on {scale.device}; move them to one device")
    axis = check_axis(axis, qdata.ndim)

    def along_axis(sizes: Sequence[int], length: int) -> tuple[int, ...]:
        return (*sizes[:axis], length, *sizes[axis + 1 :])

    shape = along_axis(qdata.shape, qdata.shape[axis] * 8 // fmt.bits) if shape is None else tuple(shape)
    if len(shape) != qdata.ndim or min(shape) < 0:
        raise ValueError(f"shape must be {qdata.ndim} sizes, one for each dimension of qdata, not {shape}")
    data_shape, scale_shape = (along_axis(shape, n) for n in stored_lengths(shape[axis], fmt, block_size))
    if qdata.shape != data_shape or scale.shape != scale_shape:
        raise ValueError(
            f"{fmt} of shape {shape}, in blocks of {block_size} along axis {axis}, needs qdata {data_shape} and "
            f"scale {scale_shape}, but got {tuple(qdata.shape)} and {tuple(scale.shape)}; "
            "pad a short last block with zeros, and give scales unswizzled"
        )
    return shape


def checked_tensor_scale(
    given: torch.Tensor | float | None, fmt: Format, scale: torch.Tensor, axis: int
) -> list[torch.Tensor]:
    """The part for it, if the format has one."""
    if not fmt.has_tensor_scale:
        if given is not None:
            raise ValueError(f"{fmt} has no tensor scale; leave tensor_scale out")
        return []
    if not isinstance(given, torch.Tensor | float | int):
        raise TypeError(f"{fmt} needs tensor_scale, as a tensor or a number, not {given!r}; give 1.0 if there is none")
    values = (
        given.detach().float()
        if isinstance(given, torch.Tensor)
        else torch.tensor(given, dtype=torch.float32, device="cpu")
    )
    if not torch.compiler.is_compiling():
        check_values(values, "tensor_scale")
    shape = (*scale.shape[:axis], 1, *scale.shape[axis + 1 :])
    if (part := spread(values.to(scale.device), shape)) is None:
        raise ValueError(
            f"tensor_scale must be one value, one for each expert of a stack, or of shape {shape}, "
            f"not of shape {tuple(values.shape)}"
        )
    return [part]


def check_floats(floats: Sequence[torch.Tensor], like: torch.Tensor | None) -> None:
    """For those of a pickle."""
    if any(like is None or (part.shape, part.dtype) != (like.shape, like.dtype) for part in floats):
        raise ValueError("the tensor scales of this MXTensor do not fit its blocks; the file is damaged")

"""NVFP4's second scale, a float32 that multiplies every block's own.

Each row holds its copy, so that views, joins and shards of rows need nothing more, and tokens can each have their own.
A negative one, -g, stands for a division by g. Some files hold that, and 1 / g would round.
"""

import torch

from .formats import Format

LEAST = 2.0**-100
"""With it no step is subnormal, and no subnormal input matters, so it is all the same if a device flushes them."""
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def as_float32(x: torch.Tensor) -> torch.Tensor:
    """Finite values stay so."""
    if x.dtype == torch.float64:
        x = torch.where(x.isinf(), x, x.clamp(-_LARGEST_FLOAT32, _LARGEST_FLOAT32))
    return x.float()


def row_scales(x: torch.Tensor, fmt: Format) -> torch.Tensor:
    """For each row that is not empty, the scale that takes its largest finite magnitude to the top of both ranges.

    It rises with that magnitude, so the scale of several rows is the largest of theirs.
    """
    peak = as_float32(x.nan_to_num(0.0, 0.0, 0.0).abs_().amax(-1, keepdim=True))
    # CUDA would multiply by the reciprocal of a plain number.
    return (peak / torch.full_like(peak, fmt.largest * fmt.scale_type.largest)).clamp_(min=LEAST)


def applied(values: torch.Tensor, tensor_scale: torch.Tensor | None) -> torch.Tensor:
    """`values` under the scale, rounded once."""
    if tensor_scale is None:
        return values
    return torch.where(tensor_scale < 0, values / -tensor_scale, values * tensor_scale)


def multiplier(tensor_scale: torch.Tensor) -> torch.Tensor:
    return applied(torch.ones_like(tensor_scale), tensor_scale)


def divisor(tensor_scale: torch.Tensor) -> torch.Tensor:
    return multiplier(-tensor_scale)


def shared_axes(ndim: int) -> list[int]:
    """Those along which a cast gives one scale: all, but the first of a stack of matrices."""
    return list(range(ndim == 3, ndim))


def compact(tensor_scale: torch.Tensor) -> torch.Tensor:
    """A scalar, or [experts, 1, 1] for a stack, unless rows differ. It broadcasts to what it was.

    This waits for the device. Without data, rows are taken to be alike.
    """
    for dim in shared_axes(tensor_scale.ndim):
        first = tensor_scale.narrow(dim, 0, min(1, tensor_scale.shape[dim]))
        if first.is_meta or bool((tensor_scale == first).all()):
            tensor_scale = first
    return tensor_scale.reshape(()) if tensor_scale.numel() == 1 and tensor_scale.ndim != 3 else tensor_scale


def spread(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Undoes `compact`, to a new tensor. A stack's may also be a vector. None if they do not fit `shape`."""
    if values.numel() == 1 or (values.ndim, len(shape)) == (1, 3):
        values = values.reshape(values.numel(), *[1] * (len(shape) - 1))
    if values.ndim != len(shape) or any(size not in (1, most) for size, most in zip(values.shape, shape, strict=True)):
        return None
    return values.expand(shape).clone(memory_format=torch.contiguous_format)


def common(pieces: torch.Tensor, dim: int) -> torch.Tensor | None:
    """Of pieces of the same rows, which lie along `dim`: their one scale, or None if they differ. Padding has 0."""
    chosen = pieces.gather(dim, pieces.abs().argmax(dim, keepdim=True))
    return chosen if pieces.is_meta or bool(((pieces == chosen) | (pieces == 0)).all()) else None


def check_values(tensor_scale: torch.Tensor, name: str, may_be_zero: bool = True) -> None:
    """Of one from outside, where the sign has no meaning."""
    is_good = tensor_scale.isfinite() & (tensor_scale >= 0 if may_be_zero else tensor_scale > 0)
    if not tensor_scale.is_meta and not bool(is_good.all()):
        found = tensor_scale[~is_good].flatten()[0].item()
        raise ValueError(f"{name} must be finite and positive, but holds {found}; quantize the original weight again")

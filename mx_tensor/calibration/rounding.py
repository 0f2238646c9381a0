"""From the Hessian of their inputs to packed weights."""

import torch

from ..backends.common import casts
from ..common.messages import shown
from ..numerics.settings import resolve
from ..tensor.core import MXTensor
from .gptq import gptq
from .gradients import Gradients
from .hessian import Hessian
from .hooks import Target

Group = list[Target]
"""Weights with the same inputs, as attention's three projections have."""


def rotated(rows: torch.Tensor | None, weight: MXTensor) -> torch.Tensor | None:
    """As the parts of `weight` are. GPTQ rounds those, so its Hessians are of rotated inputs."""
    return None if rows is None else casts.rotate(rows.detach(), weight.hadamard)


def as_multiplied(rows: torch.Tensor, weight: MXTensor) -> torch.Tensor:
    """After the rotation and the cast that `weight` gives its activations."""
    settings = resolve(*weight._spec.named_settings)
    rows = casts.rotate(rows.detach(), settings.hadamard)
    if (fmt := settings.activation) is None:
        return rows
    return casts.round_trip(rows, fmt, settings.rounding, settings.activation_block_size)


def round_group(group: Group, hessian: Hessian, gradients: Gradients | None = None) -> dict[Target, MXTensor]:
    """Empty if the inputs were all zero."""
    if not (hessian.matrix.isfinite().all() and hessian.drift.isfinite().all()):
        raise ValueError(
            f"the inputs of layer {shown(group[0].name)} hold NaN or Inf, or are too large to square; "
            "check the batches, and that the model runs on them in its dtype"
        )
    if not hessian.matrix.diagonal().mean() > 0:
        return {}
    weights = [target.matrix(target.tensors[0], hessian.matrix.device) for target in group]
    like, tensor_scale = group[0].empty_cast(), None
    if like.format.has_tensor_scale:
        # That of plain rounding, which some layers share.
        tensor_scale = torch.cat([t.matrix(t.cast(t.tensors[0])._parts[2], hessian.matrix.device) for t in group])
    tiles = None if gradients is None else [tile for target in group for tile in gradients.take_tiles(target)]
    joined = casts.rotate(torch.cat(weights), like.hadamard)
    parts = gptq(joined, hessian, like.format, like.block_size, tensor_scale, tiles)
    packed = {}
    for target, *own in zip(group, *(part.split(list(map(len, weights))) for part in parts), strict=True):
        like, home = target.empty_cast(), target.tensors[0].device
        rows = target.tensors[0].movedim(target.axis, -1).shape[:-1]
        placed = [part.to(home, copy=True).unflatten(0, rows).movedim(-1, target.axis) for part in own]
        packed[target] = MXTensor(placed, like._spec, like.dtype, like.shape)
    return packed

"""New tensors made from one: clones, device and dtype moves, and those that borrow only its shape."""

from typing import Any

import torch

from ...numerics.formats import DENSE_DTYPES
from ...torch_internals import TO_COPY
from ..core import MXTensor
from ..geometry import memory_order, meta_twin
from ..table import implements

aten = torch.ops.aten


@implements(aten.clone.default, TO_COPY.default)
def _copy(
    op: Any,
    t: MXTensor,
    *,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **placement: Any,
) -> Any:
    """A new dtype changes only what the tensor computes in: the blocks keep their bits."""
    dtype = dtype or t.dtype
    if t._spec.window is not None or dtype not in DENSE_DTYPES:
        return NotImplemented
    stride = torch.empty_like(meta_twin(t), memory_format=memory_format or torch.preserve_format).stride()
    # The parts follow the new strides, so that what can be viewed as a dense tensor can be viewed packed.
    order = memory_order(stride, t.axis)
    back = [order.index(dim) for dim in range(t.ndim)]
    placement["memory_format"] = torch.contiguous_format
    parts = t._parts.map(lambda part: op(part.permute(order), **placement).permute(back))
    return MXTensor(parts, t._spec.alone, dtype, t.shape, stride)


_LIKE = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like)
_NEW = (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)


@implements(*(packet.default for packet in (*_LIKE, *_NEW)))
def _plain_like(op: Any, t: MXTensor, *args: Any, device: torch.device | None = None, **options: Any) -> torch.Tensor:
    """These read no values."""
    keeps_blocks = t._spec.window is None and options.get("dtype") in (None, t.dtype)
    if op is aten.empty_like.default and t.is_meta and device is not None and keeps_blocks:
        # Module.to_empty must leave a model that was quantized on the meta device quantized.
        empty = t._map(lambda part: torch.empty_like(part, device=device))
        if empty._activation_scale is not None:
            # Weights that bring none would leave it as it is, and it must not then pass for a real one.
            empty._activation_scale.fill_(torch.nan)
        return empty
    return op(meta_twin(t), *args, device=device or t.device, **options)

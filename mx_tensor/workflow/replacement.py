"""Putting packed weights in the place of dense ones, and undoing that as far as memory allows."""

import weakref
from typing import Any

import torch
from torch import nn

from ..tensor.core import MXTensor
from .layers.holders import Holder
from .originals import keep_requires_grad, take_requires_grad


class Replacement:
    """Holds the dense weight only weakly, so that it is freed unless something else needs it.

    Replacing can run out of memory only where weights are not freed, and then they are still there to put back.
    """

    def __init__(self, holders: list[Holder], packed: MXTensor) -> None:
        dense = holders[0].tensor
        self._holders, self._dense, self._storage = holders, weakref.ref(dense), weakref.ref(dense.untyped_storage())
        self._empty, self._geometry = dense.new_empty(0), (dense.storage_offset(), dense.shape, dense.stride())
        parameter = nn.Parameter(packed, requires_grad=False)
        for holder in holders:
            keep_requires_grad(holder)
            holder.replace(parameter, packed)

    def undo(self) -> bool:
        """Gives whether it could."""
        storage: Any = self._storage()
        if storage is None:
            return False
        requires_grad = max(take_requires_grad(holder) for holder in self._holders)
        dense = self._dense()
        if not isinstance(dense, nn.Parameter):
            dense = nn.Parameter(self._empty.set_(storage, *self._geometry), requires_grad)
        for holder in self._holders:
            holder.replace(dense, torch.detach(dense))
        return True

"""The keys and values of one call of `generate`, moved from transformers' cache to where a step can add to them."""

import math
from typing import Any, NamedTuple

import torch
import transformers

from ....kernels.generation.arguments import Ring
from ....kernels.kv_cache.tiling import MOST_WIDTH, Formats
from .. import internals
from ..cache.cache import MXCache

_LEAST_ROOM = 256


class Inputs(NamedTuple):
    """All that changes between steps and between calls, as views of one tensor of int64."""

    rings: torch.Tensor
    tokens: torch.Tensor
    positions: torch.Tensor

    @staticmethod
    def within(table: torch.Tensor, batch: int) -> "Inputs":
        rings, tokens, positions = table.split([len(table) - 2 * batch, batch, batch])
        return Inputs(rings.view(-1, len(Ring._fields)), tokens, positions)


def why_not_from(cache: Any) -> str | None:
    if cache is None:
        return "the call uses no cache"
    kinds = internals.DynamicLayer, internals.DynamicSlidingWindowLayer
    if type(cache) is MXCache:
        if any(layer.is_initialized and max(layer.widths) > MOST_WIDTH for layer in cache.layers):
            return f"the call's cache is packed, and its heads are wider than {MOST_WIDTH}"
    elif type(cache) is not transformers.DynamicCache or any(type(layer) not in kinds for layer in cache.layers):
        return f"the call's cache is a {type(cache).__name__}, not the default one"
    if cache.offloading or any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "the call's cache is offloaded, or may be rolled back"
    return None


class Rings:
    """Until `hand_back`, the cache lacks the tokens that the steps add."""

    def __init__(
        self, cache: Any, windows: list[int | None], positions: torch.Tensor, mask: torch.Tensor | None, steps: float
    ) -> None:
        """At most `steps` tokens will be added. `positions` are those of the first."""
        self.length = cache.get_seq_length()
        self.formats: Formats | None = cache.formats if isinstance(cache, MXCache) else None
        self._layers, self._windows, self._last = cache.layers, windows, self.length + steps
        self._mask = None if mask is None else (mask != 0).contiguous()
        self._held: dict[int, tuple[torch.Tensor, ...]] = {}
        self._end, self.batch = self.length, len(positions)
        self.table = positions.new_zeros(len(windows) * len(Ring._fields) + 2 * self.batch, dtype=torch.int64)
        self._stride = torch.zeros_like(self.table)
        self.inputs, stride = (Inputs.within(table, self.batch) for table in (self.table, self._stride))
        stride.rings[:, Ring._fields.index("length")].fill_(1)
        stride.positions.fill_(1)
        self.inputs.positions.copy_(positions)

    @property
    def kind(self) -> tuple[int, Formats | None]:
        """Rings of one kind can share a graph."""
        return self.batch, self.formats

    def make_room(self) -> None:
        """For one more token. Room for all that may come would often be most of the GPU's memory, and unused."""
        if self.length < self._end:
            return
        self.hand_back()
        room = max(min(self._last - self.length, self._most_room()), 1)
        self._end = self.length + int(room)
        self.inputs.rings.copy_(torch.tensor([self._take(index) for index in range(len(self._layers))]))

    def advance(self) -> None:
        self.table += self._stride
        self.length += 1

    def hand_back(self) -> None:
        for index in list(self._held):
            self._show(index)
            del self._held[index]

    def _most_room(self) -> int:
        return max(_LEAST_ROOM, self.length // 4)

    def _mask_fields(self) -> tuple[int, int]:
        return (0, 0) if self._mask is None else (self._mask.data_ptr(), self._mask.shape[1])

    def _take(self, index: int) -> Ring:
        layer = self._layers[index]
        capacity = min(self._end, _limit(layer))
        batch, heads, kept, width = layer.keys.shape
        slots, held = self._slots(kept, capacity), layer.keys.new_empty(2, batch, heads, capacity, width).unbind()
        held[0][:, :, slots], held[1][:, :, slots] = layer.keys, layer.values
        self._held[index] = held
        if isinstance(slots, slice):
            # Frees the layer's own tensors now, so that no more than one layer is ever held twice.
            self._show(index)
        window = min(self._windows[index] or capacity, capacity)
        return Ring(self.length, held[0].data_ptr(), held[1].data_ptr(), capacity, window, *self._mask_fields())

    def _show(self, index: int) -> None:
        layer, held = self._layers[index], self._held[index]
        slots = self._slots(min(self.length, _limit(layer) - 1), held[0].shape[2])
        layer.keys, layer.values = (ring[:, :, slots] for ring in held)
        if layer.is_sliding:
            layer.cumulative_length = self.length

    def _slots(self, count: int, capacity: int) -> slice | torch.Tensor:
        """Of the last `count` tokens."""
        if self.length <= capacity:
            return slice(self.length - count, self.length)
        return torch.arange(self.length - count, self.length, device=self.table.device) % capacity


class PackedRings(Rings):
    """The layers of an MXCache have room of their own, so the steps write there."""

    def _most_room(self) -> int:
        return _LEAST_ROOM

    def _take(self, index: int) -> Ring:
        layer = self._layers[index]
        layer.reserve(self._end - self.length)
        self._held[index] = *layer.stores[0], *layer.stores[1]
        keys, key_scales, values, value_scales = (part.data_ptr() for part in self._held[index])
        window = min(self._windows[index] or layer.capacity, _limit(layer), layer.capacity)
        shared = layer.end, keys, values, layer.capacity, window, *self._mask_fields()
        return Ring(*shared, key_scales, value_scales, self.length - layer.end)

    def _show(self, index: int) -> None:
        layer = self._layers[index]
        layer.advance(self.length - layer.get_seq_length())


def _limit(layer: Any) -> Any:
    """A sliding layer keeps one token fewer than this."""
    return layer.sliding_window if layer.is_sliding else math.inf

"""One layer's keys and values, packed, with room for more."""

from typing import Any

import torch

from ....backends import ops
from ....kernels.kv_cache.tiling import BLOCK_SIZE, Formats
from ....numerics.formats import check_dense_dtype
from ....numerics.parts import Parts, stored_lengths
from ....tensor.core import MXTensor
from ....tensor.spec import Spec
from .. import internals

_LEAST_ROOM = 32


class _WithoutGradient(torch.autograd.Function):
    """A forward pass may record gradients that nobody wants. A backward pass must not skip the keys and values."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, make_packed: Any) -> MXTensor:
        return make_packed()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        raise RuntimeError("no gradient flows through an MXCache; train without it, or with use_cache=False")


class PackedLayer(internals.CacheLayerMixin):  # type: ignore[name-defined]
    """Its tokens are the slots from `start` to `end` of its `stores`. A sliding layer keeps `sliding_window` - 1."""

    is_croppable = True

    def __init__(self, formats: Formats, sliding_window: int | None) -> None:
        # The base class would only assign to what are properties here.
        self.formats, self.sliding_window, self.is_sliding = formats, sliding_window, sliding_window is not None
        self.record_past = False
        self._specs = [Spec(fmt.value, 3, BLOCK_SIZE, fmt.best_rounding.value) for fmt in formats]
        self.reset()

    def reset(self) -> None:
        self.stores: list[Parts] = []
        """Of keys and of values: contiguous, and [batch, heads, capacity, bytes]."""
        self.start = self.end = self.cumulative_length = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What was copied or loaded in inference mode could not be written outside it."""
        self.__dict__ = state
        if self.stores and self.stores[0].data.is_inference():
            self._map(torch.clone)

    @property
    def is_initialized(self) -> bool:
        return bool(self.stores)

    @property
    def device(self) -> torch.device:
        return self.stores[0].data.device

    @property
    def capacity(self) -> int:
        return self.stores[0].data.shape[2]

    @property
    def keys(self) -> MXTensor | None:
        return self._view(0, self.start) if self.stores else None

    @property
    def values(self) -> MXTensor | None:
        return self._view(1, self.start) if self.stores else None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        if key_states.ndim != 4 or key_states.shape[:3] != value_states.shape[:3]:
            raise ValueError(
                "an MXCache holds keys and values of [batch, heads, tokens, width], and this model gives "
                f"{list(key_states.shape)} and {list(value_states.shape)}; use its default cache"
            )
        check_dense_dtype(key_states.dtype, "the keys of an MXCache")
        self.widths = key_states.shape[3], value_states.shape[3]
        self._dtypes = key_states.dtype, value_states.dtype
        self.stores = self._allocate(key_states, 0)

    @torch.compiler.disable
    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Gives all that the new tokens may see, themselves included."""
        if not self.stores:
            self.lazy_initialization(key_states, value_states)
        count, new = key_states.shape[2], (key_states, value_states)
        self._check(new, count)
        self.reserve(count)
        for states, store, spec in zip(new, self.stores, self._specs, strict=True):
            plain = states.dequantize() if isinstance(states, MXTensor) else states.detach()
            cast = ops.undispatched(ops.quantize, plain)(plain, spec.format, spec.rounding, BLOCK_SIZE)
            for part, piece in zip(store, cast, strict=True):
                part.narrow(2, self.end, count).copy_(piece)
        first = self._first_seen()
        self.end, self.cumulative_length = self.end + count, self.cumulative_length + count
        keys, values = (self._seen(which, first, states) for which, states in enumerate(new))
        self.advance(0)
        # A long prompt must not stay in a layer that has a short window.
        if self.start > 2 * self._room() and count > 1:
            self._move(self._room())
        return keys, values

    def reserve(self, count: int) -> None:
        """Room for this many more tokens. It may replace the stores."""
        if self.end + count > self.capacity:
            self._move(count + self._room(count))

    def advance(self, count: int) -> None:
        """Takes in tokens that have been written after `end`."""
        self.end, self.cumulative_length = self.end + count, self.cumulative_length + count
        if not self.record_past:
            self.start = self._first_seen()

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = self.end - self._first_seen()
        return seen + query_length, self.cumulative_length - seen

    def activate_past_recording(self, **_: Any) -> None:
        """Until each `crop`, a sliding layer then keeps the tokens that leave its window."""
        self.record_past = self.is_sliding

    def crop(self, tokens_to_remove: int) -> None:
        count = self.count_to_crop(tokens_to_remove)
        self.end, self.cumulative_length = self.end - count, self.cumulative_length - count
        self.start = self._first_seen()

    def count_to_crop(self, tokens_to_remove: int) -> int:
        """Raises an error if `crop` cannot remove them."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        count = min(-int(tokens_to_remove), self.cumulative_length)
        length = self.cumulative_length - count
        if self.sliding_window and self.end - count - self.start < min(length, self.sliding_window - 1):
            raise RuntimeError(
                "a sliding layer has dropped the tokens that it would see after this crop; "
                "call cache.activate_past_recording() before adding tokens that may be removed"
            )
        return count

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        if self.stores:
            chosen = indices.to(self.device) if isinstance(indices, torch.Tensor) else indices
            self._map(lambda part: part[chosen])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda part: part.repeat_interleave(repeats, 0))

    def offload(self) -> None:
        raise ValueError("an MXCache cannot be offloaded; use a smaller format, or transformers' offloaded cache")

    def _map(self, function: Any) -> None:
        with torch.inference_mode(False):
            self.stores = [store.map(lambda part: function(part).contiguous()) for store in self.stores]

    def _first_seen(self) -> int:
        """The slot of the oldest token that the next one sees."""
        return self.start if self.sliding_window is None else max(self.start, self.end - self.sliding_window + 1)

    def _room(self, coming: int = 0) -> int:
        return max(_LEAST_ROOM, (self.end - self.start + coming) // 16)

    def _allocate(self, like: torch.Tensor, capacity: int) -> list[Parts]:
        """With the batch, the heads and the device of `like`."""
        heads, device = like.shape[:2], like.device
        # Tokens may later be added in another mode.
        with torch.inference_mode(False):
            return [
                Parts(*(torch.empty(*heads, capacity, n, dtype=torch.uint8, device=device) for n in lengths))
                for lengths in map(stored_lengths, self.widths, self.formats, (BLOCK_SIZE,) * 2)
            ]

    def _move(self, room: int) -> None:
        kept = self.end - self.start
        stores = self._allocate(self.stores[0].data, kept + room)
        for new, old in zip(stores, self.stores, strict=True):
            new.map(lambda target, part: target.narrow(2, 0, kept).copy_(part.narrow(2, self.start, kept)), old)
        self.stores, self.start, self.end = stores, 0, kept

    def _view(self, which: int, first: int) -> MXTensor:
        data, scale = (part.narrow(2, first, self.end - first) for part in self.stores[which])
        return MXTensor((data, scale), self._specs[which], self._dtypes[which], (*data.shape[:3], self.widths[which]))

    def _seen(self, which: int, first: int, states: torch.Tensor) -> Any:
        if states.requires_grad and torch.is_grad_enabled():
            return _WithoutGradient.apply(states, lambda: self._view(which, first))
        return self._view(which, first)

    def _check(self, new: tuple[torch.Tensor, torch.Tensor], count: int) -> None:
        for states, width, dtype in zip(new, self.widths, self._dtypes, strict=True):
            shape = (*self.stores[0].data.shape[:2], count, width)
            if (states.shape, states.dtype, states.device) != (shape, dtype, self.device):
                raise ValueError(
                    f"this MXCache takes {list(shape)} of {dtype} on {self.device}, and got {list(states.shape)} of "
                    f"{states.dtype} on {states.device}; use a new cache for another batch or model, or call reset()"
                )

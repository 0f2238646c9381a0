"""Sample inputs as users give them, and which of their tokens are padding."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import Dataset

from .arguments import Arguments, as_arguments, signature_of
from .trees import copied, entries_of, map_tensors, tensors_in

MOST_BATCHES = 65536
_TAKEN_ONE_BY_ONE = 1024
_WHAT = "a tensor, a tuple or a dict of the model's inputs"
_READS_THE_ENCODER = re.compile(r"(cross|encoder_attn|EncDec).*\.(k|v|key|value)(_proj)?$")


class Mask(NamedTuple):
    is_real: torch.Tensor
    side: str | None
    """In a model that has both, "encoder" or "decoder"."""


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: list[Mask]
    name: str
    part: str = ""
    """The name of the module that takes it, if that is not the model itself."""
    autocast: tuple[str, torch.dtype] | None = None
    has_state: bool = False
    """Whether it holds a cache or a generator, of which each run needs a copy."""

    def real_rows(self, x: torch.Tensor, layer: str) -> torch.Tensor:
        """An input of `layer` as a matrix, without padding. If its name does not tell two masks apart, both apply."""
        side = _side_of(layer)
        masks = [mask.is_real for mask in self.masks if None in (side, mask.side) or side == mask.side]
        fitting = [mask for mask in masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
        fitting = fitting or [mask.t() for mask in masks if x.shape[:-1] == mask.t().shape]
        rows = x.reshape(-1, x.shape[-1])
        if fitting:
            return rows[torch.stack([mask.flatten() for mask in fitting]).all(0).to(x.device)]
        if x.ndim > 2 and not all(mask.all() for mask in masks):
            warnings.warn(
                "the mask does not fit some layers' inputs, so padding counts there; give unpadded batches",
                stacklevel=1,
            )
        return rows

    def as_called(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.autocast is None else torch.autocast(*self.autocast)

    def run(self, model: nn.Module) -> Any:
        # Copied, since a model may write to its input.
        args, kwargs = copied((self.args, self.kwargs), self.has_state)
        gpus = list({t.device for t in tensors_in((args, kwargs)) if t.is_cuda})
        try:
            # Every run then draws the same noise.
            with torch.random.fork_rng(gpus, device_type="cuda"), self.as_called():
                return model.get_submodule(self.part)(*args, **kwargs)
        except Exception as error:
            error.args = (f"{error}\nThe model failed on {self.name}, which should hold its arguments and no others.",)
            raise


def _side_of(layer: str) -> str | None:
    if layer.endswith("multihead_attn.in_proj"):  # It projects both sides.
        return None
    if _READS_THE_ENCODER.search(layer):
        return "encoder"
    return next((side for side in ("decoder", "encoder") if side in layer), None)


def as_batches(model: nn.Module, given: Iterable[Any], argument: str) -> list[Batch]:
    """Copies, on the device of the model's first parameter."""
    if isinstance(given, Dataset) and not isinstance(given, Iterable):
        raise TypeError(f"{argument} takes batches, and a {type(given).__name__} holds samples; put it in a DataLoader")
    if isinstance(given, torch.Tensor | Mapping | str | bytes) or not isinstance(given, Iterable):
        cure = "tokenize the text first" if isinstance(given, str | bytes) else "put a single one in a list"
        raise TypeError(f"{argument} takes batches, each {_WHAT}, not a {type(given).__name__}; {cure}")
    device = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device
    dtype, signature = dtype_of(model), signature_of(model)
    batches = [
        _as_batch(model, inputs, list(signature.parameters), f"batch {index} of {argument}", device)
        for index, item in enumerate(_items_of(given, argument))
        for inputs in as_arguments(item, signature, dtype)
    ]
    if not batches:
        raise ValueError(f"{argument} is empty; give at least one batch, and note that a generator serves only once")
    return with_tokens(batches, argument)


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())


def with_tokens(batches: list[Batch], argument: str) -> list[Batch]:
    if not any(map(_has_tokens, batches)):
        raise ValueError(f"{argument} holds only padding or empty tensors; give real inputs")
    return list(filter(_has_tokens, batches))


def _items_of(given: Iterable[Any], argument: str) -> Iterator[Any]:
    """One by one, since a loader may refill one buffer. But an endless one must be found before copies fill memory."""
    items = iter(given)
    yield from itertools.islice(items, _TAKEN_ONE_BY_ONE)
    rest = list(itertools.islice(items, MOST_BATCHES + 1 - _TAKEN_ONE_BY_ONE))
    if _TAKEN_ONE_BY_ONE + len(rest) > MOST_BATCHES:
        raise ValueError(f"{argument} has more than {MOST_BATCHES} batches; a few hundred are plenty")
    yield from rest


def _as_batch(model: nn.Module, inputs: Arguments, parameters: list[str], name: str, device: torch.device) -> Batch:
    if not tensors_in(inputs):
        raise TypeError(f'{name} holds no tensor; a batch is {_WHAT}, as from tokenizer(text, return_tensors="pt")')
    args, kwargs = map_tensors(lambda t: t.detach().to(device, copy=True), inputs)
    return Batch(args, kwargs, masks_in(model, (args, kwargs), parameters), name)


def _entries(container: Any) -> Iterator[tuple[str, Any]]:
    """Also those of the containers within it, at any depth."""
    for name, value in entries_of(container).items():
        yield str(name), value
        yield from _entries(value)


def masks_in(model: nn.Module, inputs: Arguments, parameters: list[str]) -> list[Mask]:
    named: dict[Any, Any] = dict(zip(itertools.chain(parameters, itertools.count()), inputs[0], strict=False))
    has_sides = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    has_sides = has_sides or any(isinstance(module, nn.Transformer) for module in model.modules())
    masks, frames = [], getattr(inputs[1].get("input_features"), "shape", ())[2:]
    for name, value in _entries(named | inputs[1]):
        if isinstance(value, torch.Tensor) and value.ndim == 2:
            side = ("decoder" if name.startswith(("decoder", "tgt", "labels")) else "encoder") if has_sides else None
            if name == "attention_mask" and value.shape[1:] == frames:
                continue  # Whisper attends to the silence that it is padded with.
            if name.endswith("attention_mask"):
                masks.append(Mask(value != 0, side))
            elif name.endswith("padding_mask"):
                # As in torch's own transformers, where it marks the padding and the batch may be the second axis.
                attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
                masks.append(Mask(value == 0 if all(part.batch_first for part in attentions) else value.t() == 0, side))
            elif name == "labels" and has_sides:
                masks.append(Mask(value != -100, side))
    return masks


def _has_tokens(batch: Batch) -> bool:
    has_data = any(t.numel() for t in tensors_in(batch[:2]))
    return has_data and all(mask.is_real.any() for mask in batch.masks)

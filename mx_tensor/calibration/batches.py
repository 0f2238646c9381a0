"""Sample inputs as users give them, and which of their tokens are padding."""

import inspect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_BATCHES = 65536
_WHAT = "a tensor, a tuple or a dict of the model's inputs"


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: list[torch.Tensor]
    """True at real tokens, with their axes in the order of the model's hidden states."""

    def real_rows(self, x: torch.Tensor) -> torch.Tensor:
        """A layer's input as a matrix, without padding. If two masks fit, as in a translation model, both apply."""
        fitting = [mask for mask in self.masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
        rows = x.reshape(-1, x.shape[-1])
        return rows[torch.stack([mask.flatten() for mask in fitting]).all(0).to(x.device)] if fitting else rows


def as_batches(model: nn.Module, given: Iterable[Any], argument: str) -> list[Batch]:
    """Copies, on the device of the model's first parameter."""
    if isinstance(given, torch.Tensor | Mapping | str | bytes) or not isinstance(given, Iterable):
        cure = "tokenize the text first" if isinstance(given, str | bytes) else "put a single one in a list"
        raise TypeError(f"{argument} takes batches, each {_WHAT}, not a {type(given).__name__}; {cure}")
    items = list(itertools.islice(given, MOST_BATCHES + 1))
    if not items:
        raise ValueError(f"{argument} is empty; give at least one batch, and note that a generator serves only once")
    if len(items) > MOST_BATCHES:
        raise ValueError(f"{argument} has more than {MOST_BATCHES} batches; a few hundred are plenty")
    device = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device
    batches = [_as_batch(model, item, f"batch {index} of {argument}", device) for index, item in enumerate(items)]
    if not any(map(_has_tokens, batches)):
        raise ValueError(f"{argument} holds only padding or empty tensors; give real inputs")
    return list(filter(_has_tokens, batches))


def _as_batch(model: nn.Module, item: Any, name: str, device: torch.device) -> Batch:
    if isinstance(item, Mapping):
        inputs: tuple[tuple[Any, ...], dict[str, Any]] = (), dict(item)
    else:
        inputs = tuple(item) if isinstance(item, tuple | list) else (item,), {}
    if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(inputs)):
        raise TypeError(f'{name} holds no tensor; a batch is {_WHAT}, as from tokenizer(text, return_tensors="pt")')
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.detach().to(device, copy=True), inputs)
    forward = getattr(model, "_orig_mod", model).forward
    named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
    return Batch(args, kwargs, _masks(model, named))


def _masks(model: nn.Module, named: dict[str, Any]) -> list[torch.Tensor]:
    masks = []
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and value.ndim == 2:
            if name.endswith("attention_mask"):
                masks.append(value != 0)
            elif name.endswith("padding_mask"):
                # As in torch's own transformers, where it marks the padding and the batch may be the second axis.
                attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
                masks.append((value == 0) if all(module.batch_first for module in attentions) else (value == 0).t())
    labels = named.get("labels")
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if has_decoder and isinstance(labels, torch.Tensor) and labels.ndim == 2:
        masks.append(labels != -100)
    return masks


def _has_tokens(batch: Batch) -> bool:
    has_data = any(isinstance(leaf, torch.Tensor) and leaf.numel() for leaf in tree_leaves(batch[:2]))
    return has_data and all(mask.any() for mask in batch.masks)

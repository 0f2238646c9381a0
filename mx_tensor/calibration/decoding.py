"""From the steps of a generation, to one call on the whole sequence. The names are those that transformers uses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .arguments import signature_of
from .batches import Batch, Mask
from .trees import is_cache, map_tensors, tensors_in

# These need a cache, and change only the speed.
_SPECULATION = ("assistant_model", "prompt_lookup_num_tokens")


def uncached(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Without a cache, each step is given all the tokens so far, also those of beams that have changed places."""

    @functools.wraps(generate)
    def without_cache(*args: Any, **kwargs: Any) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if not (is_cache(value) or key in _SPECULATION)}
        return generate(*args, **kwargs | {"use_cache": False, "cache_implementation": None})

    return without_cache


def _ids_of(batch: Batch) -> torch.Tensor | None:
    ids = batch.kwargs.get("decoder_input_ids", batch.kwargs.get("input_ids", next(iter(batch.args), None)))
    return ids if isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point() else None


def continues(batch: Batch, last: Batch) -> int:
    """The length of `last` if `batch` is that with one more token, and otherwise 0."""
    new, old = _ids_of(batch), _ids_of(last)
    if new is None or old is None or batch.part != last.part or batch.has_state or new.shape[1] != old.shape[1] + 1:
        return 0
    ours, theirs = tensors_in(batch[:2]), tensors_in(last[:2])
    if len(ours) != len(theirs) or len(new) != len(old):
        return 0
    # Masks and positions grow too. What does not, such as a picture, must be the same.
    is_same = all(a.shape != b.shape or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))
    return old.shape[1] if is_same and (new[:, None, :-1] == old).all(2).any(1).all() else 0


def generated_padding(module: nn.Module, batch: Batch, prompt_length: int) -> list[Mask]:
    """A row that has ended is filled up until all have, and the attention mask does not say so."""
    ids, ends = _ids_of(batch), getattr(getattr(module, "generation_config", None), "eos_token_id", None)
    if ids is None or ends is None:
        return []
    is_end = torch.isin(ids, torch.as_tensor(ends, device=ids.device))
    is_end[:, :prompt_length] = False
    return [Mask(is_end.cumsum(1) == 0, "decoder" if "decoder_input_ids" in batch.kwargs else None)]


def with_encoder_inputs(
    module: nn.Module, kwargs: dict[str, Any], encoder: Batch, encoded: torch.Tensor
) -> tuple[dict[str, Any], int] | None:
    """In the place of the encoder's outputs, if these are `encoded`, so that the encoder's error reaches the logits.

    Also gives how many beams each input has.
    """
    given, parameters = tensors_in(kwargs.get("encoder_outputs")), signature_of(module).parameters
    inputs = {key: value for key, value in encoder.kwargs.items() if isinstance(value, torch.Tensor)}
    if len(encoder.args) == 1:
        inputs[getattr(module, "main_input_name", "")] = encoder.args[0]
    if not (given and inputs and len(encoded)) or len(encoder.args) > 1 or not inputs.keys() <= parameters.keys():
        return None
    beams = max(len(given[0]) // len(encoded), 1)
    if not torch.equal(given[0], encoded.repeat_interleave(beams, 0)):
        return None
    others = {key: value for key, value in kwargs.items() if key != "encoder_outputs"}
    return others | {key: t.repeat_interleave(beams, 0) for key, t in inputs.items()}, beams


def first_beams(batch: Batch, beams: int) -> Batch:
    """The others would only have the encoder do the same work again."""
    if beams == 1 or batch.has_state or (ids := _ids_of(batch)) is None:
        return batch
    args, kwargs, masks = map_tensors(lambda t: t[::beams].clone() if t.shape[:1] == ids.shape[:1] else t, batch[:3])
    return batch._replace(args=args, kwargs=kwargs, masks=masks)

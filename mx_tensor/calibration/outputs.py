"""What a model is judged by: its logits if it has any, and otherwise all that it gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .batches import Batch
from .trees import entries_of, tensors_in


class Outputs(NamedTuple):
    rows: list[torch.Tensor]
    """A matrix for each tensor, without padding."""
    are_logits: bool


def outputs_of(output: Any, batch: Batch) -> Outputs:
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    # With one class it is a regression, and the last axis of a segmentation is not its classes.
    are_logits = isinstance(logits, torch.Tensor) and logits.ndim in (2, 3) and logits.shape[-1] > 1
    named = {"logits": logits} if logits is not None else entries_of(output) or {"": output}
    found = [
        ("encoder" if str(name).startswith("encoder") else "decoder", t)
        for name, value in named.items()
        for t in tensors_in(value)
        if t.is_floating_point() and t.numel()
    ]
    # A scalar is probably a loss, and says less.
    found = [(side, t) for side, t in found if t.ndim] or [(side, t[None]) for side, t in found]
    return Outputs([batch.real_rows(t, side) for side, t in found], are_logits)


def summed_kl(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """KL(theirs || ours), from log-probabilities."""
    return (theirs.exp() * (theirs - ours)).masked_fill_(theirs.isneginf(), 0).sum().item()

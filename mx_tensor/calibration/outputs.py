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


def probe(outputs: Outputs, seed: int) -> tuple[torch.Tensor, float]:
    """A random scalar that stands for the outputs, and a unit.

    The square of its change, over the unit, is on average their KL or else their relative squared error.
    """
    found = [rows.float() for rows in outputs.rows if rows.requires_grad]
    if not found:
        raise ValueError(
            "no output of this model has a gradient to its weights; pass the part of it that gives scores, "
            "before any argmax, detach or no_grad"
        )
    if not all(rows.isfinite().all() for rows in found):
        raise ValueError("the model's output holds NaN or Inf; check the batches, and the model's dtype")
    generator = torch.Generator(found[0].device).manual_seed(seed)
    found = [rows.to(generator.device) for rows in found]
    if outputs.are_logits:
        labels = torch.multinomial(found[0].detach().softmax(1), 1, generator=generator)[:, 0]
        return torch.nn.functional.cross_entropy(found[0], labels, reduction="sum"), 2 * len(labels)
    terms = [(rows * torch.randn(rows.shape, generator=generator, device=rows.device)).sum() for rows in found]
    return torch.stack(terms).sum(), sum(rows.detach().square().sum().item() for rows in found)


def summed_kl(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """KL(theirs || ours), from log-probabilities."""
    return (theirs.exp() * (theirs - ours)).masked_fill_(theirs.isneginf(), 0).sum()

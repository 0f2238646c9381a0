"""Trains a model's vectors, such as its norms and biases, to make up for its rounded weights.

The model is its own teacher: the packed weights and the new vectors are only stand-ins.
"""

import random
from collections.abc import Mapping

import torch
from torch import nn

from ..common.progress import progress
from .batches import Batch
from .outputs import Outputs, outputs_of, summed_kl
from .overrides import detached_parameters, overriding

# As a share of a vector's median magnitude, so that it suits a norm of any size.
_LEARNING_RATE = 0.001
_USUAL_STEPS, _MOST_PASSES = 64, 2
_MOST_HELD_OUT = 4
# The gradients of a mean over many tokens are too small for float16. A step that overflows is skipped, and lowers this.
_FLOAT16_SCALE = 2.0**16


def tuned_vectors(
    model: nn.Module, given: list[torch.Tensor], packed: Mapping[int, torch.Tensor], batches: list[Batch]
) -> dict[int, torch.Tensor]:
    """Those of `given` that changed, by their ids as `packed` is. None does unless that helps on unseen batches.

    The model must be `evaluating`, with gradients on.
    """
    step = max(8, -(-len(batches) // _MOST_HELD_OUT))
    held_out, training = batches[::step], [batch for index, batch in enumerate(batches) if index % step]
    dense = detached_parameters(model)
    vectors = {id(p): dense[id(p)] for p in given if id(p) in dense and p.any()}
    if not training or not vectors:
        return {}
    # A step is smaller than the last place of a 16-bit number.
    wide = {key: p.to(torch.promote_types(p.dtype, torch.float32), copy=True) for key, p in vectors.items()}
    rates = {key: _LEARNING_RATE * p[p != 0].abs().median().item() for key, p in wide.items()}
    optimizer = torch.optim.Adam([{"params": [p.requires_grad_()], "lr": rates[key]} for key, p in wide.items()])

    def exact(batch: Batch) -> Outputs:
        with torch.no_grad():
            return outputs_of(batch.run(model), batch)

    def narrowed() -> dict[int, torch.Tensor]:
        # Autocast would keep its first cast of a leaf through all the steps.
        return {key: p.to(vectors[key].dtype, copy=True) for key, p in wide.items()}

    order = [batch for turn in range(_MOST_PASSES) for batch in random.Random(turn).sample(training, len(training))]
    order = order[: max(len(training), _USUAL_STEPS)]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / len(order))
    scale = _FLOAT16_SCALE if _uses_float16(model, batches) else 1.0
    for batch in progress(order, "tuning", "step"):
        wanted = exact(batch)
        with overriding(model, {**dense, **packed, **narrowed()}):
            error = _error(outputs_of(batch.run(model), batch), wanted)
            if error.requires_grad:
                (error * scale).backward(inputs=list(wide.values()))
        slopes = [p.grad.div_(scale) for p in wide.values() if p.grad is not None]
        if not all(slope.isfinite().all() for slope in slopes):
            optimizer.zero_grad()
            scale = max(1.0, scale / 8)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    with torch.no_grad():
        tuned, gain = {key: p.detach() for key, p in narrowed().items() if not p.equal(vectors[key])}, 0.0
        for batch in held_out if tuned else ():
            wanted = exact(batch)
            for sign, stand_ins in ((1, packed), (-1, {**packed, **tuned})):
                with overriding(model, stand_ins):
                    gain += sign * _error(outputs_of(batch.run(model), batch), wanted).item()
    # Also false of NaN.
    return tuned if gain > 0 else {}


def _uses_float16(model: nn.Module, batches: list[Batch]) -> bool:
    kinds = filter(torch.amp.is_autocast_available, {p.device.type for p in model.parameters()})
    dtypes = {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    dtypes |= {batch.autocast[1] for batch in batches if batch.autocast}
    return torch.float16 in dtypes | {p.dtype for p in model.parameters()}


def _error(ours: Outputs, theirs: Outputs) -> torch.Tensor:
    """KL for each prediction, or else the relative squared error."""
    pairs = [(a.float(), b.float()) for a, b in zip(ours.rows, theirs.rows, strict=False) if a.shape == b.shape]
    if theirs.are_logits and pairs:
        a, b = (rows.log_softmax(1) for rows in pairs[0])
        return summed_kl(a, b) / max(1, len(a))
    error, signal = (
        sum((t.square().sum().cpu() for t in each), torch.zeros((), dtype=torch.float32, device="cpu"))
        for each in ((a - b for a, b in pairs), (b for _, b in pairs))
    )
    return error / signal.clamp(min=torch.finfo(signal.dtype).tiny)

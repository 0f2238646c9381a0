"""Running a model on sample inputs, and leaving no trace of it."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import nn

from ..calibration.hooks import Target
from ..calibration.overrides import evaluating
from ..calibration.snapshot import Snapshot
from ..common.interrupts import interrupts_deferred
from .layers.quirks import REWRITING_FLAGS, rewritten_layers

Result = TypeVar("Result")


def study(model: nn.Module, targets: Iterable[Target], work: Callable[[], Result], with_gradients: bool) -> Result:
    """Ctrl-C ends `work` at once, but cannot land in what comes before it or after."""
    studied = {id(t) for target in targets for t in target.tensors}
    written = [*model.buffers(), *(p for layer in rewritten_layers(model) for p in layer.parameters())]
    with interrupts_deferred() as gate, torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        snapshot = Snapshot(model, REWRITING_FLAGS)
        try:
            snapshot.lend_copies(t for t in written if id(t) not in studied)
            with evaluating(model):
                return gate.interruptible(work)
        finally:
            snapshot.restore()

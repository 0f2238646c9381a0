"""compare: how far a model's outputs are from its original's."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import nn

from ..calibration.batches import Batch, dtype_of
from ..calibration.calls import check_one_output
from ..calibration.outputs import Outputs, outputs_of, summed_kl
from ..calibration.trees import map_tensors
from ..common.progress import progress
from ..numerics.tiled import row_tiles
from .calibrated import Samples, batches_from, study


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Prints as a sentence."""

    measure: str
    """What the value is: "KL" or "relative error"."""
    value: float
    """KL(reference || model) in nats for each prediction, or the norm of the outputs' error over the reference's."""
    count: int
    """Of the predictions, or of the values, that were compared."""

    def __str__(self) -> str:
        if self.measure == "KL":
            return f"KL {self.value:.4g} nats a prediction, on {self.count:,} predictions"
        return f"Relative error {self.value:.4g}, on {self.count:,} values"


def compare(model: nn.Module, reference: nn.Module, inputs: Samples, *, logits: bool | None = None) -> Comparison:
    """How far `model`'s outputs are from `reference`'s: KL if they have `logits`, and otherwise the relative error.

    `inputs` is what `quantize_` takes as `calibration`: batches, or a function, which is given the reference and runs
    once. Padding does not count. The two may differ in device and dtype, and neither changes.

    `logits=True` takes a bare tensor for logits along its last axis, and False asks for the relative error.
    """
    for each in (model, reference):
        if not isinstance(each, nn.Module):
            raise TypeError(f"compare takes nn.Modules, not {type(each).__name__}; of a pipeline, pass a component")
    if model is reference:
        raise ValueError("the model is its own reference; quantize_ works in place, so copy.deepcopy it beforehand")
    batches = batches_from([reference, model], inputs, "inputs")
    check_one_output(batches, "inputs")
    sums = _Sums()

    def work() -> None:
        for batch in progress(batches, "comparing", "batch"):
            pairs = ((model, reference), (reference, model))
            sums.add(*(_run(batch, each, other, logits) for each, other in pairs))

    study(nn.ModuleList([model, reference]), [], work, with_gradients=False)
    return sums.comparison()


def _run(batch: Batch, model: nn.Module, other: nn.Module, logits: bool | None) -> Outputs:
    """The batch may have been made for either model."""
    device = next((t.device for t in itertools.chain(model.parameters(), model.buffers()) if not t.is_meta), None)
    ours, theirs = dtype_of(model), dtype_of(other)
    args, kwargs = map_tensors(lambda t: t.to(device, ours if t.dtype == theirs else t.dtype), batch[:2])
    found = outputs_of(batch._replace(args=args, kwargs=kwargs).run(model), batch)
    if not found.rows:
        raise ValueError("this model gives no floating-point tensor; pass the part that gives scores, before argmax")
    if logits and (len(found.rows) > 1 or found.rows[0].shape[1] < 2):
        raise ValueError("logits=True needs a model that gives one tensor, with two classes or more; leave it out")
    return found if logits is None else found._replace(are_logits=logits)


class _Sums:
    def __init__(self) -> None:
        self.error, self.signal, self.count, self.is_kl = 0.0, 0.0, 0, False

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        got, want = ([tuple(t.shape) for t in each.rows] for each in (ours, theirs))
        if got != want:
            raise ValueError(
                f"the model's outputs have the rows and columns {got}, and the reference's {want}; "
                "give the model that was quantized"
            )
        is_kl = ours.are_logits or theirs.are_logits
        if self.count and is_kl != self.is_kl:
            raise ValueError("only some of these inputs give logits; compare each kind by itself")
        self.is_kl = is_kl
        for a, b in zip(ours.rows, theirs.rows, strict=True):
            for tile in row_tiles(len(b), b.shape[1], b.device):
                self._add_rows(self._wide(a[tile].to(b.device), "model"), self._wide(b[tile], "reference"))

    def _wide(self, rows: torch.Tensor, whose: str) -> torch.Tensor:
        # A logit of -Inf only rules a class out.
        if not (rows.amax(1) if self.is_kl else rows).isfinite().all():
            raise ValueError(f"the {whose}'s output holds NaN or Inf; check the inputs, and its dtype")
        # In float32, the KL of an 8-bit format can be lost in the rounding of the log-probabilities.
        return (rows.cpu() if rows.is_mps else rows).double()

    def _add_rows(self, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        if self.is_kl:
            self.error += summed_kl(ours.log_softmax(1), theirs.log_softmax(1)).item()
            self.count += len(ours)
        else:
            self.error += (ours - theirs).square().sum().item()
            self.signal += theirs.square().sum().item()
            self.count += ours.numel()

    def comparison(self) -> Comparison:
        if self.is_kl:
            return Comparison("KL", max(self.error, 0.0) / self.count, self.count)
        ratio = self.error / self.signal if self.signal else math.inf if self.error else 0.0
        return Comparison("relative error", math.sqrt(ratio), self.count)

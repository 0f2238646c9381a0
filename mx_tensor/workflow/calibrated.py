"""Running a model on sample inputs, to calibrate or study its weights, and leaving no trace of it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..calibration.batches import Batch, as_batches
from ..calibration.calls import Calls, check_one_output
from ..calibration.gradients import Gradients
from ..calibration.hooks import Target, User
from ..calibration.overrides import differentiable, evaluating, restoring
from ..calibration.sequence import Calibration
from ..calibration.tuning import tuned_vectors
from ..common.interrupts import interrupts_deferred
from ..common.messages import printable, shown, some_of
from ..tensor.core import MXTensor
from .config import MXInferenceConfig
from .layers.holders import Holder, block_axis, holders_by_tensor
from .layers.kinds import kind_of
from .layers.quirks import REWRITING_FLAGS, rewritten_layers
from .selection import Candidate
from .weights import cast_weight, peak_of

Samples = Iterable[Any] | Callable[[Any], Any]
"""Batches of a model's inputs, or a function that runs the model."""
# GPTQ works in float32, and needs room there for the sums of its matmuls.
_LARGEST_CALIBRATED = 2.0**64
EFFORTS = ("normal", "high")


class Calibrated(dict[str, MXTensor]):
    undersampled_experts: dict[str, int]
    """For each stack, how many of its experts met fewer tokens than they have inputs."""
    tuned: list[tuple[list[Holder], torch.Tensor]]
    """New values for vectors, such as norms."""


def calibrated_weights(
    model: nn.Module,
    chosen: list[tuple[Candidate, MXInferenceConfig]],
    given: Samples | None,
    device: torch.device | str | int | None,
    effort: str,
) -> Calibrated | None:
    """By the full name of each weight's first layer. Those that it lacks are to be plainly rounded."""
    if effort not in EFFORTS:
        raise ValueError(f"unknown effort {effort!r}; use {' or '.join(map(repr, EFFORTS))}")
    if given is None:
        if effort == "high":
            raise TypeError('effort="high" has no effect without calibration; give batches, or leave it out')
        if device is not None:
            raise TypeError("calibration_device has no effect without calibration; give batches, or leave it out")
        return None
    names = {target_of(candidate, config): candidate.layers[0].full_name for candidate, config in chosen}
    place = None if device is None else usable_device(device)
    batches = batches_from([model], given, "calibration")
    if not chosen:
        cure = "to calibrate a packed model, start from its original weights"
        warnings.warn(f"calibration has no effect: no weight is being packed; {cure}", stacklevel=3)
    targets = [target for target in names if target.users and peak_of(target.tensors[0]) < _LARGEST_CALIBRATED]
    gradients = Gradients(model, targets) if effort == "high" and chosen else None
    calibration, tuned = Calibration(model, targets, place, gradients), {}

    vectors = _vectors_of(model) if gradients else []

    def tune() -> None:
        packed = {t: calibration.packed[t] if t in calibration.packed else t.cast(t.tensors[0]) for t in names}
        stand_ins = {id(t): weight for target, weight in packed.items() for t in target.tensors}
        tuned.update(tuned_vectors(model, [vector for _, vector in vectors], stand_ins, batches))

    try:
        if gradients:
            with _needed_by_high_effort():
                check_one_output(batches, "calibration")
                study(model, targets, lambda: gradients.measure(batches), with_gradients=True)
        if targets:
            study(model, targets, lambda: calibration.run(batches), with_gradients=False)
        if gradients:
            with _needed_by_high_effort():
                study(model, names, tune, with_gradients=True)
    except Exception as error:
        error.args = (f"{error}\nquantize_ failed during calibration. The model is unchanged.",)
        raise
    if missed := [target.name for target in targets if target not in calibration.packed]:
        cause = "no calibration batch called them with anything but zeros"
        warnings.warn(f"these layers are plainly rounded, since {cause}: {some_of(missed)}", stacklevel=3)
    if few := [target.name for target in calibration.undersampled]:
        cause = "they met fewer tokens than they have inputs; give more batches"
        warnings.warn(f"calibration does little for {some_of(few)}: {cause}", stacklevel=3)
    weights = Calibrated({names[target]: weight for target, weight in calibration.packed.items()})
    weights.undersampled_experts = {names[target]: n for target, n in calibration.undersampled_experts.items()}
    weights.tuned = [(holders, tuned[id(vector)]) for holders, vector in vectors if id(vector) in tuned]
    return weights


@contextlib.contextmanager
def _needed_by_high_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.args = (f'{error}\neffort="high" runs backward passes through the whole model; "normal" needs none.',)
        raise


def _vectors_of(model: nn.Module) -> list[tuple[list[Holder], torch.Tensor]]:
    """Those that can be tuned. One that is tied by its memory alone has no one place for a stand-in."""
    found = [(holders, holders[0].tensor) for holders in holders_by_tensor(model).values()]
    found = [(holders, t) for holders, t in found if type(t) is nn.Parameter and all(h.tensor is t for h in holders)]
    return [(holders, t) for holders, t in found if t.ndim == 1 and t.is_floating_point() and not t.is_meta]


def target_of(candidate: Candidate, config: MXInferenceConfig) -> Target:
    """One without users unless every layer that shares the weight can be calibrated."""
    first, axis = candidate.layers[0], block_axis(candidate.layers[0])
    if first.tensor.is_meta:
        name = shown(first.full_name)
        raise ValueError(f"{name} is on the meta device, so the model cannot run; load its weights first")
    ways = [(layer, kind.inputs) for layer in candidate.layers if (kind := kind_of(layer.caller))]
    users = [User(layer.caller, layer.attribute, inputs) for layer, inputs in ways if inputs]
    tensors = [holder.tensor for holder in candidate.holders]
    cast = functools.partial(cast_weight, axis=axis, config=config, tensor_scale=candidate.tensor_scale)
    return Target(printable(first.name), tensors, axis, cast, users if len(users) == len(ways) else [])


def batches_from(models: list[nn.Module], given: Samples, argument: str) -> list[Batch]:
    """For the first model. A function may run any of them."""
    if isinstance(given, Iterable) or not callable(given):
        return as_batches(models[0], given, argument)
    calls = Calls(models, argument)
    # A loop of the user's own may rely on the cache that the model gives back.
    study(nn.ModuleList(models), [], lambda: calls.record(given), with_gradients=False, keeps_cache=True)
    return calls.batches()


def study(
    model: nn.Module,
    targets: Iterable[Target],
    work: Callable[[], None],
    with_gradients: bool,
    keeps_cache: bool = False,
) -> None:
    """Ctrl-C ends `work` at once, but cannot land in what comes before it or after."""
    studied = {id(t) for target in targets for t in target.tensors}
    rewritten = (p for layer in rewritten_layers(model) for p in layer.parameters())
    written = [t for t in (*model.buffers(), *rewritten) if id(t) not in studied]
    with (
        interrupts_deferred() as gate,
        torch.inference_mode(False),
        torch.set_grad_enabled(with_gradients),
        restoring(model, written, REWRITING_FLAGS),
        evaluating(model, keeps_cache),
        differentiable(model) if with_gradients else contextlib.nullcontext(),
    ):
        gate.interruptible(work)


def usable_device(device: torch.device | str | int) -> torch.device:
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"the device {device!r} cannot be used ({cause}); name one such as 'cpu' or 'cuda'") from None
    # Unlike "cuda", this has an index.
    return probe.device

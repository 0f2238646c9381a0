"""quantize_: converts a model's weights in place."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from ..backends.common.hardware import hardware_of
from ..backends.routing import choose_route
from ..common.interrupts import interrupts_deferred
from ..common.messages import shown, some_of
from ..common.progress import progress
from ..numerics.settings import Matmul, resolve
from ..tensor.core import MXTensor
from .accounting import report_on
from .calibrated import Calibrated, Samples, calibrated_weights
from .config import Config, MXInferenceConfig, MXQATConfig
from .layers.experts import is_unknown_experts
from .layers.holders import Layer, block_axis
from .originals import after_weights_change
from .patterns import Configs, Matcher, Patterns, as_patterns
from .replacement import Replacement
from .report import LayerReport, QuantizeReport
from .selection import NOT_CHOSEN, UNPACK_FIRST, Candidate, FilterFn, select
from .sharing import with_tensor_scales
from .training import Switch, switches_for, warn_if_nothing_trains
from .weights import cast_weight, sqnr_db, stored_bytes

# Packed weights are kept from the first pass up to this size. The others are cast again as they are put in.
_KEPT_BYTES = 256 * 2**20


def quantize_(
    model: nn.Module,
    config: Configs,
    filter_fn: FilterFn | None = None,
    *,
    calibration: Samples | None = None,
    calibration_device: torch.device | str | int | None = None,
    effort: Literal["normal", "high"] = "normal",
) -> QuantizeReport:
    """Replaces the weights of `model`'s linear layers and experts with frozen MXTensors, and reports on each layer.

    By default that is every one that would shrink, but an output head, routers and weights tied to an embedding.
    `filter_fn(module, name)` replaces that choice, among linear layers, attention, experts and embeddings. Shared
    weights stay shared. `config` may be a dict by name pattern, such as `{"*.mlp": fp4, "*": fp8}`: the first match
    counts, and None leaves a layer alone. With an MXTrainingConfig or an MXQATConfig the weights stay as they are, and
    only the matmuls change.

    `calibration` is batches of sample inputs, each a tensor, a tuple or a dict, or a function that runs the model, such
    as `lambda model: model.generate(...)`. GPTQ then rounds the weights so that the outputs on those inputs change
    least. With `calibration_device`, that runs there, a block of the model at a time. `effort="high"` also uses the
    gradients of the outputs, and then tunes the model's vectors, such as its norms and biases. The report names those.

    Every weight is cast once before the first change, so a failure leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_ takes an nn.Module, not {type(model).__name__}; for a tensor, use to_mx")
    patterns = as_patterns(config)
    candidates = select(model, patterns, filter_fn)
    _warn_of_what_matches_nothing(candidates, patterns if isinstance(config, Mapping) else {})
    _warn_if_packed_otherwise(candidates)
    candidates = with_tensor_scales(candidates)
    chosen = [(c, c.outcome) for c in candidates if isinstance(c.outcome, MXInferenceConfig)]
    if chosen and (unknown := [name for name, module in model.named_modules() if is_unknown_experts(module)]):
        cause = "their class is not a known one, and lacks transformers' decorator use_experts_implementation"
        warnings.warn(f"the experts {some_of(unknown)} stay dense: {cause}", stacklevel=2)
    switches = switches_for(model, candidates)
    warn_if_nothing_trains(model, switches)
    for candidate in candidates:
        if isinstance(candidate.outcome, MXInferenceConfig | MXQATConfig):
            _check_backend_serves(candidate, candidate.outcome)
    calibrated = calibrated_weights(model, chosen, calibration, calibration_device, effort)
    # Weights made in inference mode could not be used outside it.
    with interrupts_deferred() as gate, torch.inference_mode(False), torch.no_grad():
        report, kept = gate.interruptible(lambda: _rehearse(model, candidates, switches, calibrated))
        try:
            _replace_all(chosen, kept)
            for holders, values in calibrated.tuned if calibrated is not None else ():
                # A new parameter, since another model may share the old one.
                parameter = nn.Parameter(values, holders[0].tensor.requires_grad)
                for holder in holders:
                    holder.replace(parameter, values)
            for switch in switches:
                switch.apply()
        finally:
            after_weights_change(model)
    return report


def _replace_all(chosen: list[tuple[Candidate, MXInferenceConfig]], kept: dict[str, MXTensor]) -> None:
    """Each dense weight is released before the next is cast."""
    done: list[Replacement] = []
    try:
        for candidate, config in progress(chosen, "replacing weights"):
            packed = kept.pop(candidate.layers[0].full_name, None)
            done.append(Replacement(candidate.holders, _cast(candidate, config) if packed is None else packed))
    except Exception as error:
        lost = sum(not replacement.undo() for replacement in done)
        state = (
            f"{lost} weights were already freed, and stay packed; call it again" if lost else "The model is unchanged"
        )
        _annotate(error, chosen[len(done)][0], state)
        raise


def _annotate(error: Exception, candidate: Candidate, state: str) -> None:
    """The type stays, so that running out of memory can be caught as such."""
    error.args = (f"{error}\nquantize_ failed at layer {shown(candidate.layers[0].name)}. {state}.",)


def _warn_of_what_matches_nothing(candidates: list[Candidate], patterns: Patterns) -> None:
    names = [layer.name for candidate in candidates for layer in candidate.layers]
    hint = f"the layers have names such as {', '.join(map(repr, names[:3]))}" if names else "the model has none"
    used = {candidate.pattern for candidate in candidates}
    matcher = Matcher(patterns, names)
    matched = {pattern for name in names for pattern in matcher.matching(name)}
    for pattern in patterns:
        if pattern not in matched:
            warnings.warn(f"the pattern {pattern!r} matches no layer; {hint}", stacklevel=3)
    # In one warning, since an exception at the top of a plan overrules an entry for each layer that it covers.
    if idle := [repr(pattern) for pattern in patterns if pattern in matched and pattern not in used and pattern != "*"]:
        which, its = (f"patterns {some_of(idle)} have", "their") if idle[1:] else (f"pattern {idle[0]} has", "its")
        cause = f"an earlier pattern takes {its} layers, or they are converted only by their exact names"
        warnings.warn(f"the {which} no effect: {cause}", stacklevel=3)
    if names and all(candidate.outcome == NOT_CHOSEN for candidate in candidates):
        warnings.warn(f"filter_fn chose no layer, so nothing was quantized; {hint}", stacklevel=3)


def _warn_if_packed_otherwise(candidates: list[Candidate]) -> None:
    """A call that converts some layers is meant for those. One that converts none has failed its purpose."""
    others = [c for c in candidates if UNPACK_FIRST in str(c.outcome)]
    if others and all(isinstance(c.outcome, str) for c in candidates):
        warnings.warn(
            f"nothing was quantized: {shown(others[0].layers[0].name)} is {others[0].outcome}. "
            "That keeps the rounded values, so for the best result start from the original weights",
            stacklevel=3,
        )


def _check_backend_serves(candidate: Candidate, config: MXInferenceConfig | MXQATConfig) -> None:
    layer = candidate.layers[0]
    weight = layer.tensor
    k = weight.shape[block_axis(layer)]
    n = weight.shape[-2 if block_axis(layer) == weight.ndim - 1 else -1]
    biases = (getattr(user.module, user.kind.bias, None) for user in candidate.layers)
    has_bias = any(bias is not None for bias in biases)
    matmul = Matmul(1, n, k, weight.dtype, resolve(*config._recipe.named_settings), has_bias)
    try:
        choose_route(matmul, hardware_of(weight.device))
    except RuntimeError as error:
        raise RuntimeError(f"layer {shown(layer.name)}: {error} The model is unchanged.") from None


def _rehearse(
    model: nn.Module, candidates: list[Candidate], switches: list[Switch], calibrated: Calibrated | None
) -> tuple[QuantizeReport, dict[str, MXTensor]]:
    """Gives the report, and some of the packed weights. Changes nothing."""
    reports, kept, room = {}, dict(calibrated or {}), _KEPT_BYTES
    for candidate in progress(candidates, "quantizing"):
        name, outcome = candidate.layers[0].full_name, candidate.outcome
        try:
            packed = kept.get(name)
            if packed is None and isinstance(outcome, MXInferenceConfig):
                packed = _cast(candidate, outcome)
            first = _report(candidate.layers[0], outcome, packed)
        except Exception as error:
            _annotate(error, candidate, "The model is unchanged")
            raise
        if packed is not None and calibrated is not None:
            few = calibrated.undersampled_experts.get(name)
            first = dataclasses.replace(first, calibrated=name in calibrated, undersampled_experts=few)
        reports[name] = first
        if packed is not None and first.bytes_after <= room:
            kept[name], room = packed, room - first.bytes_after
        del packed
        for layer in candidate.layers[1:]:
            reports[layer.full_name] = dataclasses.replace(
                first, name=layer.name, bytes_before=0, bytes_after=0, shares_weight_with=first.name
            )
    reports |= {each.layer.full_name: each.reported(reports[each.layer.full_name]) for each in switches}
    tuned = () if calibrated is None else tuple(holders[0].full_name for holders, _ in calibrated.tuned)
    return dataclasses.replace(report_on(model, candidates, reports), tuned=tuned), kept


def _cast(candidate: Candidate, config: MXInferenceConfig) -> MXTensor:
    return cast_weight(candidate.layers[0].tensor, block_axis(candidate.layers[0]), config, candidate.tensor_scale)


def _report(layer: Layer, outcome: Config | str, packed: MXTensor | None) -> LayerReport:
    weight: Any
    if layer.parametrization is not None:
        # Computing the weight could change the module, as spectral_norm does.
        weight = max(layer.parametrization.parameters(), key=torch.numel, default=None)
    else:
        weight = getattr(layer.module, layer.attribute, None)
    shape = () if weight is None or nn.parameter.is_lazy(weight) else tuple(weight.shape)
    before = stored_bytes(weight) if shape else 0
    report = LayerReport(name=layer.name, shape=shape, bytes_before=before, bytes_after=before)
    if packed is None:
        return dataclasses.replace(report, skipped=outcome if isinstance(outcome, str) else None)
    sqnr = None if weight.is_meta else sqnr_db(weight, packed)
    return dataclasses.replace(report, bytes_after=stored_bytes(packed), format=packed.format.value, sqnr_db=sqnr)

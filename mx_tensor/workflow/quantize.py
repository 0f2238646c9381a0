"""quantize_: converts a model's weights in place."""

import contextlib
import dataclasses
import math
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..backends.hardware import hardware_of
from ..backends.obstacles import Product
from ..backends.plain import row_tiles
from ..backends.routing import choose_route
from ..numerics.formats import FormatLike, as_format
from ..numerics.rounding import Rounding, as_rounding
from ..tensor.convert import to_mx
from ..tensor.core import MXTensor
from .config import MXInferenceConfig
from .layers import block_axis, layers_of
from .originals import keep_requires_grad, update_fused_paths
from .patterns import Configs, Patterns, as_patterns, matches
from .progress import progress
from .report import LayerReport, QuantizeReport
from .selection import NOT_CHOSEN, Candidate, FilterFn, select

# Packed weights are kept from the first pass up to this size. The others are cast again as they are put in.
_KEPT_BYTES = 256 * 2**20


def quantize_(model: nn.Module, config: Configs, filter_fn: FilterFn | None = None) -> QuantizeReport:
    """Replaces the weights of `model`'s linear layers with frozen MXTensors, and reports on each layer.

    By default that is every linear layer that would shrink, but an output head and weights tied to an embedding.
    `filter_fn(module, name)` replaces that choice, among linear layers, attention and embeddings. Shared weights stay
    shared. `config` may be a dict by name pattern, such as `{"*.mlp": fp4, "*": fp8}`: the first match counts, and None
    leaves a layer alone.

    Every weight is cast once before the first change, so a failure leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_ takes an nn.Module, not {type(model).__name__}; for a tensor, use to_mx")
    patterns = as_patterns(config)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of (module, name), not {filter_fn!r}")

    candidates = select(model, patterns, filter_fn)
    chosen = [(c, c.outcome) for c in candidates if isinstance(c.outcome, MXInferenceConfig)]
    for candidate, its_config in chosen:
        _check_backend_serves(candidate, its_config)
    _warn_of_what_matches_nothing(candidates, {} if isinstance(config, MXInferenceConfig) else patterns)
    # Weights made in inference mode could not be used outside it.
    with torch.inference_mode(False), torch.no_grad():
        reports, kept = _rehearse(candidates)
        report = QuantizeReport(tuple(reports[layer.name] for layer in layers_of(model)))
        # Each dense weight is released before the next is cast, so this needs no more memory than the first pass did.
        with _interrupts_deferred():
            for candidate, its_config in progress(chosen, "replacing weights"):
                packed = kept.pop(candidate.layers[0].name, None)
                _replace(candidate, _cast(candidate, its_config) if packed is None else packed)
            update_fused_paths(model)
    return report


def _warn_of_what_matches_nothing(candidates: list[Candidate], patterns: Patterns) -> None:
    names = [layer.name for candidate in candidates for layer in candidate.layers]
    hint = f"the layers have names such as {', '.join(map(repr, names[:3]))}" if names else "the model has none"
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            warnings.warn(f"the pattern {pattern!r} matches no layer; {hint}", stacklevel=3)
    if names and all(candidate.outcome == NOT_CHOSEN for candidate in candidates):
        warnings.warn(f"filter_fn chose no layer, so nothing was quantized; {hint}", stacklevel=3)


def _check_backend_serves(candidate: Candidate, config: MXInferenceConfig) -> None:
    layer = candidate.layers[0]
    weight = layer.tensor
    n, k = weight.movedim(block_axis(layer), 1).shape
    activation = None if config.activation is None else as_format(config.activation)
    biases = (getattr(user.module, name, None) for user in candidate.layers for name in ("bias", "in_proj_bias"))
    has_bias = any(bias is not None for bias in biases)
    product = Product(1, n, k, weight.dtype, as_format(config.weight), activation, config.block_size, has_bias)
    try:
        choose_route(product, hardware_of(weight.device), config.backend)
    except RuntimeError as error:
        raise RuntimeError(f"layer {layer.name or '(the model)'}: {error} The model is unchanged.") from None


def _rehearse(candidates: list[Candidate]) -> tuple[dict[str, LayerReport], dict[str, MXTensor]]:
    """Gives each layer's report, and some of the packed weights. Changes nothing."""
    reports, kept, room = {}, {}, _KEPT_BYTES
    for candidate in progress(candidates, "quantizing"):
        name, outcome = candidate.layers[0].name, candidate.outcome
        try:
            packed = None if isinstance(outcome, str) else _cast(candidate, outcome)
            first = reports[name] = _report(candidate, packed)
        except Exception as error:
            note = f"quantize_ failed at layer {name or '(the model)'}. The model is unchanged."
            error.args = (f"{error}\n{note}",)  # The type stays, so that running out of memory can be caught as such.
            raise
        if packed is not None and first.bytes_after <= room:
            kept[name], room = packed, room - first.bytes_after
        del packed
        for layer in candidate.layers[1:]:
            reports[layer.name] = dataclasses.replace(
                first, name=layer.name, bytes_before=0, bytes_after=0, shares_weight_with=name
            )
    return reports, kept


def _cast(candidate: Candidate, config: MXInferenceConfig) -> MXTensor:
    layer, rounding = candidate.layers[0], _rounding_for(config.weight, config)
    packed = to_mx(layer.tensor, config.weight, rounding, block_axis(layer), config.block_size)
    spec = packed._spec._replace(backend=config.backend)
    if config.activation is not None:
        rounding = _rounding_for(config.activation, config)
        spec = spec._replace(activation=as_format(config.activation).value, activation_rounding=rounding.value)
    return packed._with(packed._data, packed._scale, spec)


def _report(candidate: Candidate, packed: MXTensor | None) -> LayerReport:
    name, module, attribute = candidate.layers[0].name, *candidate.layers[0][1:]
    weight: Any = getattr(module, attribute, None)
    shape = () if weight is None or nn.parameter.is_lazy(weight) else tuple(weight.shape)
    before = _stored_bytes(weight) if shape else 0
    if packed is None:
        reason = str(candidate.outcome)
        return LayerReport(name=name, shape=shape, bytes_before=before, bytes_after=before, skipped=reason)
    after, sqnr_db = _stored_bytes(packed), None if weight.is_meta else _sqnr_db(weight, packed)
    return LayerReport(
        name=name, shape=shape, bytes_before=before, bytes_after=after, format=packed.format.value, sqnr_db=sqnr_db
    )


def _replace(candidate: Candidate, packed: MXTensor) -> None:
    parameter = nn.Parameter(packed, requires_grad=False)
    for holder in candidate.holders:
        keep_requires_grad(holder)
        holder.replace(parameter if isinstance(holder.tensor, nn.Parameter) else packed)


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect at the end, so that no model is left half converted."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def _rounding_for(fmt: FormatLike, config: MXInferenceConfig) -> Rounding:
    return as_format(fmt).best_rounding if config.rounding is None else as_rounding(config.rounding)


def _stored_bytes(t: torch.Tensor) -> int:
    return t._data.nbytes + t._scale.nbytes if isinstance(t, MXTensor) else t.numel() * t.element_size()


def _sqnr_db(weight: torch.Tensor, packed: MXTensor) -> float:
    dense, blocks = weight.movedim(packed.axis, 1), packed.movedim(packed.axis, 1)
    squares = []
    for tile in row_tiles(len(dense), dense.shape[1], dense.device):
        exact = dense[tile].float()
        squares.append(torch.stack([exact.norm(), (exact - blocks[tile].dequantize().float()).norm()]))
    signal, noise = torch.stack(squares).norm(dim=0).tolist() if squares else (0.0, 0.0)
    return 20 * math.log10(signal / noise) if noise else math.inf

"""The mix of formats that brings a transformers checkpoint's weight files down to a size."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ...checkpoint.files.shards import STORED_DTYPES
from ...checkpoint.layouts.layout import Layout
from ...checkpoint.reading import Checkpoint
from ...tensor.core import MXTensor
from ...workflow.config import MXInferenceConfig
from ...workflow.naming import is_embedding_or_head
from ...workflow.patterns import Matcher, Patterns
from ...workflow.selection import Candidate, select
from ...workflow.sensitivity.budget import check_size, mix_for_size
from ...workflow.sensitivity.measure import measured
from ...workflow.sensitivity.mixes import by_patterns, with_one_format
from ...workflow.sensitivity.sizes import DENSE, FILE_BYTES, Footprint, bytes_in_file, size_in_words
from .language import Sample, model_and_batches
from .packing import Packing, packing_of
from .rewriting import model_without_data

# Effects are measured with plain rounding. Calibration leaves about this much of one (see docs/accuracy.md), but
# cannot help an embedding, or some families' experts.
_LEFT_BY_CALIBRATION = 1 / 3


def configs_for_size(
    source: Checkpoint,
    size: int,
    given: Patterns,
    choices: Mapping[str, MXInferenceConfig],
    layout: Layout,
    sample: Sample,
    device: torch.device,
) -> Patterns:
    """`given`, and then one of `choices`, or None, for each layer that it leaves open.

    The headers say whether the size can be met, so that is known before any weight is read.
    """
    narrowest = next(iter(choices.values()))
    model = model_without_data(source)[0]
    given = _with_siblings(model, given, narrowest)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Those that hold for the mix come when it is written.
        candidates = _open_layers(model, source, given, narrowest, layout)
        shapes = {c.layers[0].name: c.layers[0].tensor.shape for c in candidates}
        packings = {
            fmt: packing_of(source, _joined(given, dict.fromkeys(shapes, config)), layout)
            for fmt, config in choices.items()
        }
    footprint = _footprint(source, candidates, packings, layout)
    check_size(size, footprint, shapes)
    dense = footprint.rest + sum(sizes[DENSE] for sizes in footprint.layers.values())
    if size >= dense and not any(given.values()):
        fact = f"the original takes at most {size_in_words(dense)}, so it fits as it is"
        warnings.warn(f"{fact}; each layer gets its best format", stacklevel=2)
        packed = {name: {fmt: sizes[fmt] for fmt in choices} for name, sizes in footprint.layers.items()}
        footprint = Footprint(packed, footprint.rest)

    model, batches = model_and_batches(source, sample, device)
    chosen = select(model.to(device), by_patterns(dict.fromkeys(shapes, narrowest)), None)
    chosen = [c for c in chosen if c.layers[0].name in shapes and c.outcome == narrowest]
    effects = {
        layer.name: {fmt: effect * _share_left(candidate) for fmt, effect in layer.effect.items()}
        for candidate, layer in zip(chosen, measured(model, batches, chosen, choices)[0], strict=True)
    }
    mix = mix_for_size(size, footprint, shapes, effects)
    return _joined(given, {name: choices.get(fmt) for name, fmt in mix.items()})


def _joined(given: Patterns, by_name: Mapping[str, MXInferenceConfig | None]) -> Patterns:
    return given | by_patterns(by_name) | given


def _share_left(candidate: Candidate) -> float:
    return _LEFT_BY_CALIBRATION if all(layer.kind.inputs for layer in candidate.layers) else 1


def _left_open(model: Any, given: Patterns, config: MXInferenceConfig) -> list[Candidate]:
    # A layer that `given` decides may be one that `config` cannot rotate.
    decided: Patterns = dict.fromkeys(given)
    candidates = select(model, decided | {"*": config} | decided, None)
    matcher = Matcher(given, (layer.name for c in candidates for layer in c.layers))
    return [c for c in candidates if not any(matcher.matching(layer.name) for layer in c.layers)]


def _with_siblings(model: Any, given: Patterns, narrowest: MXInferenceConfig) -> Patterns:
    """A format that is given for a layer is that of the open layers which engines join with it."""
    candidates = select(model, given, None)
    packed = {c.layers[0].name: c.outcome for c in candidates if isinstance(c.outcome, MXInferenceConfig)}
    is_open = {c.layers[0].name for c in _left_open(model, given, narrowest) if c.outcome == narrowest}
    names = (c.layers[0] for c in candidates if c.layers[0].name in is_open or c.layers[0].name in packed)
    followers: dict[str, MXInferenceConfig] = {}
    for group in with_one_format({layer.name: layer.tensor.shape for layer in names}):
        if config := next((packed[name] for name in group if name in packed), None):
            followers |= {name: config for name in group if name in is_open}
    return _joined(given, followers)


def _open_layers(
    model: Any, source: Checkpoint, given: Patterns, config: MXInferenceConfig, layout: Layout
) -> list[Candidate]:
    """Those that are packed by default, and each embedding or head that the layout can hold."""

    def can_be_held(candidate: Candidate) -> bool:
        try:
            packing_of(source, by_patterns({candidate.layers[0].name: config}), layout)
        except ValueError:
            return False
        return True

    left = _left_open(model, given, config)
    if not (found := [c for c in left if c.outcome == config or (is_embedding_or_head(c) and can_be_held(c))]):
        raise ValueError("--weight and --skip leave no layer for --size to choose a format for; leave one of them out")
    return found


def _footprint(
    source: Checkpoint, candidates: list[Candidate], packings: dict[str, Packing], layout: Layout
) -> Footprint:
    """By the source's own tensors, which may be tied weights stored twice, or ones that the model does not have."""
    headers = {name: source.shards.tensors[first] for name, first in source.sources.items()}
    dense = {name: torch.empty(h.shape, dtype=STORED_DTYPES[h.dtype], device="meta") for name, h in headers.items()}
    total = sum(t.nbytes for t in dense.values())
    owners = {layer.full_name: c.layers[0].name for c in candidates for layer in c.layers}
    layers = {c.layers[0].name: dict.fromkeys([*packings, DENSE], 0) for c in candidates}
    first = next(iter(packings.values()))

    def bytes_of(name: str, t: torch.Tensor) -> int:
        beside = layout.beside(name, t) if isinstance(t, MXTensor) else {}
        own = bytes_in_file(name, t, total, 2 * len(t) if layout.splits_experts and t.ndim == 3 else 1)
        return own + sum(bytes_in_file(*each, total) for each in beside.items())

    # Shards are no larger than the source's, and any two in a row hold more than one could.
    rest = FILE_BYTES * (2 * len(source.shards.metadata) - 1)
    for name, t in dense.items():
        if (owner := owners.get(first.in_model[name].name)) is None:
            rest += bytes_of(name, first.like.get(name, t))
            continue
        layers[owner][DENSE] += bytes_of(name, t)
        for fmt, packing in packings.items():
            layers[owner][fmt] += bytes_of(name, packing.like.get(name, t))
    return Footprint(layers, rest)

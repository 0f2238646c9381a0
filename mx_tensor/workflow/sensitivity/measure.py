"""sensitivity: measures what each format costs in each layer."""

import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from ...calibration.calls import check_one_output
from ...common.messages import shown, some_of
from ...common.progress import progress
from ...numerics.formats import Format, FormatLike, as_format
from ..calibrated import Samples, batches_from, study, target_of
from ..config import MXInferenceConfig
from ..layers.holders import block_axis, holders_by_tensor
from ..naming import is_embedding_or_head
from ..selection import Candidate, FilterFn, select
from ..weights import cast_weight, stored_bytes
from .effects import Effects
from .mixes import by_patterns
from .report import LayerSensitivity, SensitivityReport
from .sizes import DENSE, FILE_BYTES, Footprint, bytes_in_file


def sensitivity(
    model: nn.Module,
    batches: Samples,
    formats: Sequence[FormatLike] = ("mxfp4", "mxfp6", "mxfp8"),
    filter_fn: FilterFn | None = None,
) -> SensitivityReport:
    """For each layer that `quantize_` would convert, the error that each format alone causes on these sample inputs.

    A batch is a tensor, a tuple or a dict of the model's inputs. Each takes a forward and a backward pass, where the
    model is. Embeddings and heads are measured too, unless `filter_fn` chooses the layers, as it does in `quantize_`.
    The model does not change.

    `batches` may also be a function that runs the model, as `calibration` may.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"sensitivity takes an nn.Module, not {type(model).__name__}")
    listed = formats if isinstance(formats, Iterable) and not isinstance(formats, str) else [formats]
    configs = {fmt.value: MXInferenceConfig(weight=fmt) for fmt in sorted(map(as_format, listed), key=_width)}
    if not configs:
        raise ValueError('formats is empty; give at least one, such as "mxfp4"')
    narrowest = next(iter(configs.values()))
    candidates = select(model, {"*": narrowest}, filter_fn)
    chosen = [candidate for candidate in candidates if candidate.outcome == narrowest]
    if not chosen:
        causes = (f"{shown(c.layers[0].full_name)} is skipped: {c.outcome}" for c in candidates)
        cause = next(causes, "it has none")
        raise ValueError(f"this model has no linear layer to study; {cause}")
    count = len(chosen)
    if names := [c.layers[0].name for c in candidates if is_embedding_or_head(c)]:
        chosen += [
            c for c in select(model, by_patterns(dict.fromkeys(names, narrowest)), None) if c.outcome == narrowest
        ]
    layers, measure = measured(model, batches, chosen, configs)
    return SensitivityReport(layers[:count], measure, layers[count:], _footprint(model, chosen, configs))


def measured(
    model: nn.Module, batches: Samples, chosen: list[Candidate], configs: Mapping[str, MXInferenceConfig]
) -> tuple[tuple[LayerSensitivity, ...], str]:
    """With the name of what an effect is. `configs` are by format."""
    narrowest = next(iter(configs.values()))
    variants = {target_of(c, narrowest): [target_of(c, config) for config in configs.values()] for c in chosen}
    effects, inputs = Effects(model, variants), batches_from([model], batches, "batches")
    check_one_output(inputs, "batches")
    study(model, variants, lambda: effects.add(progress(inputs, "measuring", "batch")), with_gradients=True)

    layers = []
    for candidate, (target, own) in zip(chosen, variants.items(), strict=True):
        weight, by_format = target.tensors[0], dict(zip(configs, own, strict=True))
        sizes = {fmt: stored_bytes(each.empty_cast()) for fmt, each in by_format.items()}
        sqnr = {fmt: _decibels(effects.signal[target], effects.noise[each]) for fmt, each in by_format.items()}
        effect = {fmt: effects.effect(each) for fmt, each in by_format.items()}
        if not all(map(math.isfinite, effect.values())):
            raise ValueError(f"the gradient of {target.name} holds NaN or Inf; study the model in bfloat16 or float32")
        layers.append(LayerSensitivity(candidate.layers[0].name, tuple(weight.shape), sizes, sqnr, effect))
    # A lookup table is often there for inputs that these batches do not have.
    used = (target for c, target in zip(chosen, variants, strict=True) if not c.layers[0].kind.is_lookup)
    if missed := [target.name for target in used if target not in effects.with_gradient]:
        cause = "no batch used them, or no gradient reaches them"
        warnings.warn(f"these layers seem to have no effect, since {cause}: {some_of(missed)}", stacklevel=3)
    return tuple(layers), "KL" if effects.is_kl else "relative squared error"


def _footprint(model: nn.Module, chosen: list[Candidate], configs: Mapping[str, MXInferenceConfig]) -> Footprint:
    """Enough for `save`, which also stores unsaved buffers and names ties, and for `save_pretrained`."""
    groups = [each for each in holders_by_tensor(model).values() if not nn.parameter.is_lazy(each[0].tensor)]
    total = sum(stored_bytes(holders[0].tensor) for holders in groups)
    layers = {}
    for candidate in chosen:
        layer = candidate.layers[0]
        dense = torch.empty_like(layer.tensor, device="meta")
        forms = {fmt: cast_weight(dense, block_axis(layer), config) for fmt, config in configs.items()} | {DENSE: dense}
        # Checkpoints often have a gate and an up projection for each expert.
        pieces = 2 * len(dense) if layer.is_experts else 1
        layers[layer.name] = {fmt: bytes_in_file(layer.full_name, t, total, pieces) for fmt, t in forms.items()}
    is_open = {(holder.module, holder.attribute) for candidate in chosen for holder in candidate.holders}
    others = (first for first, *_ in groups if (first.module, first.attribute) not in is_open)
    ties = sum(len(json.dumps(json.dumps({h.full_name: first.full_name}))) for first, *rest in groups for h in rest)
    return Footprint(layers, FILE_BYTES + ties + sum(bytes_in_file(h.full_name, h.tensor, total) for h in others))


def _width(fmt: Format) -> tuple[int, int]:
    return fmt.bits, -fmt.scale_type.block_size


def _decibels(signal: float, noise: float) -> float | None:
    if not signal:
        return None
    return 10 * math.log10(signal / noise) if noise else math.inf

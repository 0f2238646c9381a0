"""sensitivity: measures what each format costs in each layer."""

import math
import warnings
from collections.abc import Iterable, Sequence

from torch import nn

from ...calibration.calls import check_one_output
from ...common.messages import shown, some_of
from ...common.progress import progress
from ...numerics.formats import Format, FormatLike, as_format
from ..calibrated import Samples, batches_from, study, target_of
from ..config import MXInferenceConfig
from ..selection import FilterFn, select
from ..weights import stored_bytes
from .effects import Effects
from .report import LayerSensitivity, SensitivityReport


def sensitivity(
    model: nn.Module,
    batches: Samples,
    formats: Sequence[FormatLike] = ("mxfp4", "mxfp6", "mxfp8"),
    filter_fn: FilterFn | None = None,
) -> SensitivityReport:
    """For each layer that `quantize_` would convert, the error that each format alone causes on these sample inputs.

    A batch is a tensor, a tuple or a dict of the model's inputs. Each takes a forward and a backward pass, where the
    model is. `filter_fn` chooses layers as in `quantize_`. The model does not change.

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
    if missed := [target.name for target in variants if target not in effects.with_gradient]:
        cause = "no batch used them, or no gradient reaches them"
        warnings.warn(f"these layers seem to have no effect, since {cause}: {some_of(missed)}", stacklevel=2)
    return SensitivityReport(tuple(layers), "KL" if effects.is_kl else "relative squared error")


def _width(fmt: Format) -> tuple[int, int]:
    return fmt.bits, -fmt.scale_type.block_size


def _decibels(signal: float, noise: float) -> float | None:
    if not signal:
        return None
    return 10 * math.log10(signal / noise) if noise else math.inf

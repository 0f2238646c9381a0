"""The mix for a size of the weight files."""

import math
import statistics
from collections.abc import Mapping, Sequence

from .mixes import ByLayer, best_mix, grouped, least_bytes
from .sizes import DENSE, Footprint, size_in_words

Shapes = Mapping[str, Sequence[int]]


def check_size(size: int, footprint: Footprint, shapes: Shapes) -> None:
    if size < (least := footprint.rest + least_bytes(grouped(shapes, footprint.layers))):
        raise ValueError(
            f"no mix fits in {size:,} bytes; the least that can be met is {size_in_words(least)} ({least:,} bytes)"
        )


def mix_for_size(size: int, footprint: Footprint, shapes: Shapes, effects: ByLayer) -> dict[str, str]:
    """A format, or DENSE, for each layer of `shapes`."""
    check_size(size, footprint, shapes)
    known = {name: {**effect, DENSE: 0.0} for name, effect in _with_guesses(effects, shapes).items()}
    mix = best_mix(grouped(shapes, footprint.layers, known), size - footprint.rest)
    return {name: mix[name] for name in shapes}


def _with_guesses(effects: ByLayer, shapes: Shapes) -> ByLayer:
    """A layer that the samples never reached, such as a vision tower's, counts as a typical one and not as useless."""
    measured = {name: effect for name, effect in effects.items() if any(effect.values())}
    if not measured:
        return effects
    typical = {
        fmt: statistics.median(effect[fmt] / math.prod(shapes[name]) for name, effect in measured.items())
        for fmt in next(iter(measured.values()))
    }
    return {name: {fmt: each * math.prod(shapes[name]) for fmt, each in typical.items()} for name in shapes} | measured

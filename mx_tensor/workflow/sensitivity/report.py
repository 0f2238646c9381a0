"""What each format costs in each layer: as a table, as a plot, and as a mix for a budget."""

import heapq
import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ...common.messages import shown
from ..config import MXInferenceConfig
from ..patterns import pattern_for
from ..report import table

_NAMED_IN_PLOT = 8


@dataclass(frozen=True)
class LayerSensitivity:
    """One layer's `name`, and its weight's `shape` and packed `bytes`. The dicts are by format, narrowest first."""

    name: str
    shape: tuple[int, ...]
    bytes: dict[str, int]
    sqnr_db: dict[str, float | None]
    """Of the layer's output. None if it had no input but zeros, or is an embedding or a stack of experts."""
    effect: dict[str, float]
    """The estimated error in the model's output if only this layer is rounded. Those of several layers add up."""

    def _best_step(self, now: str, room: float) -> tuple[float, str, int] | None:
        """The gain for each byte, the format and the bytes, of the best change that fits."""
        steps = (
            (gain / max(cost, 1), fmt, cost)
            for fmt in self.bytes
            if (cost := self.bytes[fmt] - self.bytes[now]) <= room and (gain := self.effect[now] - self.effect[fmt]) > 0
        )
        return max(steps, default=None)


@dataclass(frozen=True, repr=False)
class SensitivityReport:
    """What `sensitivity` found for each of the `layers`, in the model's order. Prints as a table."""

    layers: tuple[LayerSensitivity, ...]
    measure: str
    """What an effect is: "KL", in nats, if the model gives `logits`, and otherwise "relative squared error"."""

    @property
    def _formats(self) -> list[str]:
        return list(self.layers[0].bytes)

    def propose(self, bits: float) -> dict[str, MXInferenceConfig]:
        """Configs by layer name, for `quantize_`, that average at most `bits` a weight, scales included.

        From the narrowest format, it keeps widening the layer that gains most for its bytes. In a name, each
        `*`, `?` or `[` is put in brackets, so that it is no wildcard.
        """
        if isinstance(bits, bool) or not isinstance(bits, Real) or math.isnan(bits):
            raise TypeError(f"bits must be a number, such as 5.25, not {bits!r}")
        weights = sum(math.prod(layer.shape) for layer in self.layers)
        mix = [min(layer.bytes, key=layer.bytes.__getitem__) for layer in self.layers]
        used = sum(layer.bytes[fmt] for layer, fmt in zip(self.layers, mix, strict=True))
        room = bits * weights / 8 - used
        if room < 0:
            least = math.ceil(8000 * used / weights) / 1000
            raise ValueError(f"no mix averages {bits} bits: with their scales, these layers take at least {least}")
        queue: list[tuple[float, int, str, int]] = []

        def offer(index: int) -> None:
            if step := self.layers[index]._best_step(mix[index], room):
                heapq.heappush(queue, (-step[0], -index, *step[1:]))

        for index in range(len(mix)):
            offer(index)
        while queue:
            _, negated, fmt, cost = heapq.heappop(queue)
            if cost <= room:
                mix[-negated], room = fmt, room - cost
            offer(-negated)
        # A name also covers what lies below it, and the first match counts.
        ordered = sorted(zip(self.layers, mix, strict=True), key=lambda pair: -pair[0].name.count("."))
        return {pattern_for(layer.name): MXInferenceConfig(weight=fmt) for layer, fmt in ordered}

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib Figure, which is also saved if there is a path."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError("plotting needs matplotlib: pip install matplotlib") from None
        figure = Figure(figsize=(10, 6), layout="constrained")
        axes: Any = figure.subplot_mosaic([["effect", "worst"], ["sqnr", "worst"]], width_ratios=[3, 1])
        for fmt in self._formats:
            axes["effect"].plot([layer.effect[fmt] or math.nan for layer in self.layers], ".", label=fmt)
            axes["sqnr"].plot([layer.sqnr_db[fmt] or math.nan for layer in self.layers], ".")
        first = self._formats[0]
        worst = sorted(self.layers, key=lambda layer: -layer.effect[first])[:_NAMED_IN_PLOT][::-1]
        axes["effect"].set(
            ylabel=f"{self.measure} in the model's output", yscale="log" if worst[-1].effect[first] else "linear"
        )
        axes["effect"].legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        axes["sqnr"].set(xlabel="layer, in the model's order", ylabel="SQNR of the layer's output, dB")
        axes["worst"].barh(range(len(worst)), [layer.effect[first] for layer in worst], 0.4)
        axes["worst"].set(title=f"costliest in {first}", xlabel=self.measure, yticks=[])
        for place, layer in enumerate(worst):
            axes["worst"].text(0, place + 0.3, f" {shown(layer.name)}", size=8, parse_math=False, usetex=False)
        if path is not None:
            figure.savefig(path, dpi=100)
        return figure

    def __repr__(self) -> str:
        rows = [("layer", *(cell for fmt in self._formats for cell in (fmt, "effect")))]
        for layer in self.layers:
            cells = [
                ("-" if (sqnr := layer.sqnr_db[fmt]) is None else f"{sqnr:.1f} dB", f"{layer.effect[fmt]:.1e}")
                for fmt in self._formats
            ]
            rows.append((shown(layer.name), *(cell for pair in cells for cell in pair)))
        totals = (f"{sum(layer.effect[fmt] for layer in self.layers):.1e}" for fmt in self._formats)
        rows.append(("all", *(cell for total in totals for cell in ("", total))))
        legend = f"dB is the SQNR of the layer's output. An effect is the estimated {self.measure} in the model's."
        return "\n".join([*table(rows, "<" + ">>" * len(self._formats)), legend])

"""What each format costs in each layer: as a table, as a plot, and as a mix for a budget."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ...common.messages import shown
from ..config import MXInferenceConfig
from ..report import table
from .budget import mix_for_size
from .mixes import best_mix, by_patterns, grouped, least_bytes
from .sizes import DENSE, Footprint, size_in_bytes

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


@dataclass(frozen=True, repr=False)
class SensitivityReport:
    """What `sensitivity` found for each of the `layers`, in the model's order. Prints as a table."""

    layers: tuple[LayerSensitivity, ...]
    measure: str
    """What an effect is: "KL", in nats, if the model gives `logits`, and otherwise "relative squared error"."""
    # Reports that were pickled without the fields below take these defaults.
    embeddings: tuple[LayerSensitivity, ...] = ()
    """The embeddings and output heads, unless a `filter_fn` chose the layers. Only a `size` packs them."""
    _footprint: Footprint | None = None

    @property
    def _formats(self) -> list[str]:
        return list(self.layers[0].bytes)

    def propose(
        self, bits: float | None = None, *, size: float | str | None = None
    ) -> dict[str, MXInferenceConfig | None]:
        """Configs by layer name, for `quantize_`: the mix with the least effect that keeps to one of two budgets.

        - `bits`: the average for a weight of `layers`, scales included.
        - `size`: of the whole model's weight files, in bytes or as "4.5GB". Embeddings and heads are packed too, and
          a layer gets None if there is room to leave it dense.

        Layers that engines join, such as q, k and v, get one format. In a name, each `*`, `?` or `[` is put in
        brackets, so that it is no wildcard.
        """
        if (bits is None) == (size is None):
            raise TypeError('propose takes one budget: either bits=5.25 or size="4.5GB"')
        mix = self._mix_for_bits(bits) if size is None else self._mix_for_size(size_in_bytes(size))
        return by_patterns({name: None if fmt == DENSE else MXInferenceConfig(weight=fmt) for name, fmt in mix.items()})

    def _mix_for_bits(self, bits: Any) -> dict[str, str]:
        if isinstance(bits, bool) or not isinstance(bits, Real) or math.isnan(bits):
            raise TypeError(f"bits must be a number, such as 5.25, not {bits!r}")
        shapes, sizes, effects = (_column(self.layers, field) for field in ("shape", "bytes", "effect"))
        groups, weights = grouped(shapes, sizes, effects), sum(map(math.prod, shapes.values()))
        if (budget := float(bits) * weights / 8) < least_bytes(groups):
            least = math.ceil(8000 * least_bytes(groups) / weights) / 1000
            raise ValueError(f"no mix averages {bits} bits: with their scales, these layers take at least {least}")
        mix = best_mix(groups, budget)
        return {name: mix[name] for name in shapes}

    def _mix_for_size(self, size: int) -> dict[str, str]:
        if self._footprint is None:
            raise ValueError("this report does not know the size of its model; call sensitivity again, or give bits")
        layers = self.embeddings + self.layers
        return mix_for_size(size, self._footprint, _column(layers, "shape"), _column(layers, "effect"))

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
        rows += map(self._row, self.layers)
        totals = (f"{sum(layer.effect[fmt] for layer in self.layers):.1e}" for fmt in self._formats)
        rows.append(("all", *(cell for total in totals for cell in ("", total))))
        rows += map(self._row, self.embeddings)
        legend = f"dB is the SQNR of the layer's output. An effect is the estimated {self.measure} in the model's."
        return "\n".join([*table(rows, "<" + ">>" * len(self._formats)), legend])

    def _row(self, layer: LayerSensitivity) -> tuple[str, ...]:
        cells = [
            ("-" if (sqnr := layer.sqnr_db[fmt]) is None else f"{sqnr:.1f} dB", f"{layer.effect[fmt]:.1e}")
            for fmt in self._formats
        ]
        return shown(layer.name), *(cell for pair in cells for cell in pair)


def _column(layers: tuple[LayerSensitivity, ...], field: str) -> dict[str, Any]:
    return {layer.name: getattr(layer, field) for layer in layers}

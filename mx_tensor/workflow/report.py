"""What quantize_ did, layer by layer, and what it left dense."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..common.messages import printable, shown, some_of

_MOST_KINDS_SHOWN = 6


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One layer's weight: its `name`, its `shape`, and its size in `bytes_before` and `bytes_after` the call.

    Layers that share a weight count its bytes at the first of them, which the others name in `shares_weight_with`.
    """

    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    format: str | None = None
    """The weight's, such as "mxfp4". None if the layer was skipped."""
    sqnr_db: float | None = None
    """Signal to quantization noise ratio of the weight. None if it was not packed, or has no data."""
    skipped: str | None = None
    """Why the layer was left as it was."""
    shares_weight_with: str | None = None
    prepared_for: str | None = None
    """Is "training" or "QAT" if the weight stays in high precision and is cast to `format` on every call."""
    calibrated: bool | None = None
    """False if calibration was asked for, but the weight was plainly rounded. None if it was not, or was skipped."""
    undersampled_experts: int | None = None
    """Of a calibrated stack's experts, how many met fewer tokens than they have inputs, and so gain little."""
    too_small_to_gain: bool = False
    """It trains in MX, but on a Hopper GPU its casts take longer than its matmuls save, with any number of tokens."""


@dataclass(frozen=True, kw_only=True)
class DenseReport:
    """The parameters or buffers of one `kind` that stay dense, the `reason` for that, and their `bytes` in all."""

    kind: str
    reason: str
    names: tuple[str, ...]
    """As in a state dict. Tied tensors go by their first name."""
    bytes: int


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """What `quantize_` did to each of the `layers`, in the model's order. Prints as a table."""

    layers: tuple[LayerReport, ...]
    # Reports that were pickled without the fields below take these defaults.
    dense: tuple[DenseReport, ...] = ()
    """All that is not packed, largest first."""
    model_bytes_before: int | None = None
    """Like `model_bytes_after`, of every parameter and buffer, ties once."""
    model_bytes_after: int | None = None
    tuned: tuple[str, ...] = ()
    """The vectors that `effort="high"` changed, such as norms and biases, as in a state dict."""

    @property
    def bytes_before(self) -> int:
        """Like `bytes_after`, of the weights of `layers` only."""
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    def __repr__(self) -> str:
        if not self.layers:
            return "\n".join(["Nothing was quantized: the model has no linear layers.", *self._whole_model()])
        lines = table([("layer", "shape", "format", "bytes", "SQNR", ""), *map(_cells, self.layers)], "<<<>><")
        prepared = Counter(layer.prepared_for for layer in self.layers if layer.skipped is None)
        packed, count = prepared.pop(None, 0), len(self.layers)
        total = f"{self.bytes_before:,} -> {self.bytes_after:,} bytes"
        if packed or not prepared:
            lines.append(f"Quantized {packed} of {count} layers: {total}.")
        lines += [
            f"Prepared {n} of {count} layers for {kind}; their weights stay as they are."
            for kind, n in prepared.items()
        ]
        if self.tuned:
            lines.append(f"Tuned {len(self.tuned)} vectors to make up for the rounding: {some_of(list(self.tuned))}.")
        if small := sum(layer.too_small_to_gain for layer in self.layers):
            lines.append(f"Casting costs more time than it saves in {small} of them; filter_fn can leave those out.")
        return "\n".join(lines + (self._whole_model() if packed or not prepared else []))

    def _whole_model(self) -> list[str]:
        if not self.model_bytes_after:
            return []
        parts = [(part.kind, part.bytes, part.reason) for part in self.dense]
        if len(parts) > _MOST_KINDS_SHOWN:
            parts, rest = parts[: _MOST_KINDS_SHOWN - 1], parts[_MOST_KINDS_SHOWN - 1 :]
            parts.append((f"{len(rest)} more kinds", sum(size for _, size, _ in rest), "see report.dense"))
        total = f"The whole model: {self.model_bytes_before:,} -> {self.model_bytes_after:,} bytes"
        if not parts:
            return [f"{total}."]
        rows = [(f"  {kind}", f"{size:,}", f"{size / self.model_bytes_after:.0%}", why) for kind, size, why in parts]
        return [f"{total}, of which these stay dense:", *table(rows, "<>><")]


def table(rows: Sequence[tuple[str, ...]], sides: str) -> list[str]:
    """`sides` has "<" or ">" for each column."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]


def _cells(layer: LayerReport) -> tuple[str, ...]:
    notes = [f"skipped: {layer.skipped}"] if layer.skipped else []
    notes += [f"for {layer.prepared_for}"] if layer.prepared_for else []
    notes += ["too small to gain speed"] if layer.too_small_to_gain else []
    notes += [] if layer.calibrated is None else ["calibrated" if layer.calibrated else "plainly rounded"]
    notes += [f"{few} of {layer.shape[0]} experts met few tokens"] if (few := layer.undersampled_experts) else []
    notes += [f"same weight as {layer.shares_weight_with}"] if layer.shares_weight_with else []
    return (
        shown(layer.name),
        "x".join(map(str, layer.shape)),
        layer.format or "-",
        f"{layer.bytes_after:,}",
        "-" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f} dB",
        "; ".join(notes),
    )

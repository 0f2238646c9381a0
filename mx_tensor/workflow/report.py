"""What quantize_ did, layer by layer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One layer's weight. Layers that share a weight count its bytes once, at the first of them."""

    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    format: str | None = None
    """None if the layer was skipped."""
    sqnr_db: float | None = None
    """Signal to quantization noise ratio of the weight. None if it was skipped or has no data."""
    skipped: str | None = None
    """Why the layer was left as it was."""
    shares_weight_with: str | None = None


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """Prints as a table."""

    layers: tuple[LayerReport, ...]

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    def __repr__(self) -> str:
        if not self.layers:
            return "Nothing was quantized: the model has no linear layers."
        rows = [("layer", "shape", "format", "bytes", "SQNR", ""), *map(_cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>><", widths, strict=True)).rstrip()
            for row in rows
        ]
        converted = sum(layer.skipped is None for layer in self.layers)
        total = f"{self.bytes_before:,} -> {self.bytes_after:,} bytes"
        return "\n".join([*lines, f"Quantized {converted} of {len(self.layers)} layers: {total}."])


def _cells(layer: LayerReport) -> tuple[str, ...]:
    notes = [f"skipped: {layer.skipped}"] if layer.skipped else []
    notes += [f"same weight as {layer.shares_weight_with}"] if layer.shares_weight_with else []
    return (
        layer.name or "(the model)",
        "x".join(map(str, layer.shape)),
        layer.format or "-",
        f"{layer.bytes_after:,}",
        "-" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f} dB",
        "; ".join(notes),
    )

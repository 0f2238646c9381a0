"""Measures speed-up against the number of tokens and draws it: speed_chart.py OUT.png. Needs matplotlib."""

import argparse
import statistics

import torch
from matplotlib.figure import Figure
from timing import SHAPES, layer_of, randn, require_gpu, rotation, time_layers

MODES = {
    "MXFP4 weights": ("mxfp4", None),
    "MXFP6 weights": ("mxfp6", None),
    "MXFP8 weights": ("mxfp8", None),
    "MXFP4 weights, MXFP8 activations": ("mxfp4", "mxfp8"),
    "MXFP8 weights and activations": ("mxfp8", "mxfp8"),
}
ROW_COUNTS = [2**power for power in range(15)]


def measure() -> dict[str, list[float]]:
    dense = [rotation(layer_of(*shape)) for shape in SHAPES]
    packed = {label: [rotation(layer_of(*shape, *mode)) for shape in SHAPES] for label, mode in MODES.items()}
    curves: dict[str, list[float]] = {label: [] for label in MODES}
    for m in ROW_COUNTS:
        inputs = [randn(m, k) for _, k in SHAPES]
        for label, curve in curves.items():
            cases = zip(dense, packed[label], inputs, strict=True)
            curve.append(statistics.geometric_mean(time_layers(a, x) / time_layers(b, x) for a, b, x in cases))
    return curves


def draw(curves: dict[str, list[float]], card: str, path: str) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        weight, activation = MODES[label]
        colour = {"mxfp4": "#0072B2", "mxfp6": "#009E73", "mxfp8": "#D55E00"}[weight]
        axes.plot(ROW_COUNTS, curve, "s--" if activation else "o-", color=colour, markersize=4, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ROW_COUNTS[::2], map(str, ROW_COUNTS[::2]))
    axes.set(xlabel="tokens (M)", ylabel="speed-up over bf16", ylim=(0, None), title=f"A linear layer on an {card}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the image to write")
    path = parser.parse_args().out
    require_gpu()
    curves = measure()
    for label, curve in curves.items():
        print(f"{label:34}", *(f"{ratio:.2f}" for ratio in curve))
    draw(curves, torch.cuda.get_device_name(), path)

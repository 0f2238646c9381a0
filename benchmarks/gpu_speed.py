"""Speed of a quantized nn.Linear and of the casts on a GPU, beside the peers that are installed.

A speed-up is bf16 F.linear's time over the other's, in the same run.
"""

import functools
import statistics
import time

import torch
from peers import PEERS
from timing import (
    SHAPES,
    chosen_parts,
    layer_of,
    microseconds,
    randn,
    require_gpu,
    rotation,
    spread_scales,
    time_layers,
)
from torch import nn

from mx_tensor import explain_route, to_mx

WORK = {
    ("mxfp4", None): (1, 8, 16, 64, 192, 256, 512, 1024, 8192),
    ("nvfp4", None): (1, 16, 64, 8192),
    ("nvfp4", "nvfp4"): (1, 16, 8192),
    ("mxfp6", None): (1, 16),
    ("mxfp8", None): (1, 16, 192, 512, 8192),
    ("mxfp8", "mxfp8"): (16, 1024, 8192),
    ("mxfp4", "mxfp8"): (1024, 8192),
}
FORCED = [("portable", (fmt, None), (1, 16, 64)) for fmt in ("mxfp4", "nvfp4", "mxfp8")]


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def rate(layer: nn.Linear, m: int, us: float) -> str:
    weight = layer.weight
    if m <= 64:
        return f"{(weight.qdata.nbytes + weight.scale.nbytes) / us / 1e3:.0f} GB/s"
    return f"{2 * m * weight.numel() / us / 1e6:.0f} TFLOPS"


def mean_speed_up(dense: list[list[nn.Linear]], packed: list[list[nn.Linear]], m: int) -> float:
    cases = zip(dense, packed, (randn(m, k) for _, k in SHAPES), strict=True)
    return statistics.geometric_mean(time_layers(theirs, x) / time_layers(ours, x) for theirs, ours, x in cases)


def matmuls() -> None:
    print("\nSpeed-up, with our microseconds. The rate is for the last shape, and a mean is geometric.\n")
    print_row("weights", "activations", "M", *(f"{n} x {k}" for n, k in SHAPES), "rate", "mean", *PEERS)
    dense = [rotation(layer_of(*shape)) for shape in SHAPES]
    ours = {mode: [rotation(layer_of(*shape, *mode)) for shape in SHAPES] for mode in WORK}

    @functools.cache
    def peer_layers(name: str, mode: tuple[str, str | None], index: int) -> list:
        return [PEERS[name](dense[index][0].weight, *mode) for _ in ours[mode][index]]

    # Small matmuls come first: a large one leaves the GPU hot, and slows what follows.
    cases = [(m, mode) for mode, row_counts in WORK.items() for m in row_counts]
    for m, mode in sorted(cases, key=lambda case: case[0]):
        cells, ratios = [], {name: [] for name in ("ours", *PEERS)}
        for index, (_, k) in enumerate(SHAPES):
            x = randn(m, k)
            baseline, us = time_layers(dense[index], x), time_layers(ours[mode][index], x)
            cells.append(f"{baseline / us:.2f} ({us:.1f})" if us < 100 else f"{baseline / us:.2f} ({us:.0f})")
            ratios["ours"].append(baseline / us)
            for name in PEERS:
                if None not in (layers := peer_layers(name, mode, index)):
                    ratios[name].append(baseline / time_layers(layers, x))
        means = (statistics.geometric_mean(found) if found else "" for found in ratios.values())
        print_row(mode[0], mode[1] or "bf16", m, *cells, rate(ours[mode][-1][0], m, us), *means)


def large_scales() -> None:
    print("\nMean speed-up with ordinary scales, and with them spread widely:\n")
    dense = [rotation(layer_of(*shape)) for shape in SHAPES]
    for fmt in ("mxfp4", "mxfp6"):
        usual, spread = ([layer_of(*shape, fmt) for shape in SHAPES] for _ in range(2))
        for layer in spread:
            spread_scales(layer.weight)
        kinds = [list(map(rotation, layers)) for layers in (usual, spread)]
        for m in (1, 16, 64):
            print_row(fmt, m, *(mean_speed_up(dense, layers, m) for layers in kinds))


def casts() -> None:
    print("TB/s read and written, for 16384 x 16384 bf16:\n")
    print_row("format", "to_mx", "to_mx, axis=0", "dequantize")
    x = randn(16384, 16384)
    for fmt in ("mxfp8", "mxfp6", "mxfp4", "nvfp4"):
        t = to_mx(x, fmt)
        calls = functools.partial(to_mx, x, fmt), functools.partial(to_mx, x, fmt, axis=0), t.dequantize
        moved = x.nbytes + t.qdata.nbytes + t.scale.nbytes
        print_row(fmt, *(moved / microseconds([call]) / 1e6 for call in calls))
    print(f"Negating the same tensor streams {2 * x.nbytes / microseconds([x.neg]) / 1e6:.2f} TB/s.")


def marked_rows() -> None:
    print("\nmxfp8 x mxfp8, 14336 x 4096, M = 8192, with rows whose scales span too far to fold:")
    dense, packed = rotation(layer_of(14336, 4096)), rotation(layer_of(14336, 4096, "mxfp8", "mxfp8"))
    for rows in (1, 82, 8192):
        x = randn(8192, 4096)
        x[torch.randperm(8192)[:rows], :32] *= 2**20
        print(f"  {rows} such rows: {time_layers(dense, x) / time_layers(packed, x):.2f}")


def forced_routes() -> None:
    print("\nMean speed-up of the kernels that are meant for other GPUs, forced:\n")
    dense = [rotation(layer_of(*shape)) for shape in SHAPES]
    for backend, mode, row_counts in FORCED:
        layers = [rotation(layer_of(*shape, *mode, backend=backend)) for shape in SHAPES]
        for m in row_counts:
            print_row(backend, mode[0], mode[1] or "bf16", m, mean_speed_up(dense, layers, m))


def host_time() -> None:
    def host_microseconds(layer: nn.Linear, x: torch.Tensor) -> float:
        weight = layer.weight
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):  # too few to fill the launch queue
            nn.functional.linear(x, weight)
        return (time.perf_counter() - start) / 50 * 1e6

    print("\nHost microseconds of an eager call, for mxfp4 weights of 4096 x 4096:\n")
    print_row("activations", "M", "route", "bf16", "ours", "multiple")
    dense = layer_of(4096, 4096)
    for activation, row_counts in ((None, (1, 16, 256, 8192)), ("mxfp8", (1, 16, 1024, 8192))):
        packed = layer_of(4096, 4096, "mxfp4", activation)
        for m in row_counts:
            x = randn(m, 4096)
            runs = [(host_microseconds(dense, x), host_microseconds(packed, x)) for _ in range(9)]
            theirs, ours = map(statistics.median, zip(*runs, strict=True))
            print_row(activation or "bf16", m, explain_route(x, packed.weight).backend, theirs, ours, ours / theirs)


if __name__ == "__main__":
    parts = chosen_parts(__doc__, casts, matmuls, large_scales, marked_rows, forced_routes, host_time)
    require_gpu()
    for part in parts:
        part()

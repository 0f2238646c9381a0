"""Speed of a quantized nn.Linear and of the casts on a GPU, as ratios within one run.

Products: bf16 F.linear's time over ours, by CUDA-graph replay, rotating over 200 MB of weights so that none is still
cached when it is reused. Every kernel that a call launches is counted.
"""

import copy
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import nn

from mx_tensor import MXInferenceConfig, explain_route, quantize_, to_mx

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]  # weight (N, K)
WORK = {
    ("mxfp4", None): (1, 8, 16, 64, 256, 1024, 8192),
    ("mxfp6", None): (1, 16),
    ("mxfp8", None): (1, 16, 8192),
    ("mxfp8", "mxfp8"): (16, 1024, 8192),
    ("mxfp4", "mxfp8"): (1024, 8192),
}


def microseconds(calls: Sequence[Callable[[], object]], at_least: int = 8) -> float:
    """Median device time of one call, the calls being replayed in turn."""
    calls = list(calls) * -(-at_least // len(calls))
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(calls)


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def layer_of(n: int, k: int, weight: str | None = None, activation: str | None = None) -> nn.Linear:
    layer = nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16)
    nn.init.normal_(layer.weight, std=0.02)
    if weight is not None:
        quantize_(layer, MXInferenceConfig(weight=weight, activation=activation))
    return layer


def rotation(layer: nn.Linear) -> list[nn.Linear]:
    stored = getattr(layer.weight, "qdata", layer.weight).nbytes
    return [copy.deepcopy(layer) for _ in range(max(2, -(-200_000_000 // stored)))]


def time_layers(layers: list[nn.Linear], x: torch.Tensor) -> float:
    return microseconds([functools.partial(layer, x) for layer in layers])


def products() -> None:
    print("| weights | activations | M | route |", " | ".join(f"{n} x {k}" for n, k in SHAPES), "| geometric mean |")
    dense = [rotation(layer_of(*shape)) for shape in SHAPES]
    for (weight, activation), row_counts in WORK.items():
        packed = [rotation(layer_of(*shape, weight, activation)) for shape in SHAPES]
        for m in row_counts:
            ratios = []
            for (_, k), theirs, ours in zip(SHAPES, dense, packed, strict=True):
                x = randn(m, k)
                ratios.append(time_layers(theirs, x) / time_layers(ours, x))
            route = explain_route(x, ours[0].weight).backend
            cells = " | ".join(f"{ratio:.2f}" for ratio in [*ratios, statistics.geometric_mean(ratios)])
            print(f"| {weight} | {activation or 'bf16'} | {m} | {route} | {cells} |", flush=True)


def casts() -> None:
    print("\n| TB/s read and written, 16384 x 16384 bf16 | to_mx | to_mx, axis=0 | dequantize |")
    x = randn(16384, 16384)
    for fmt in ("mxfp8", "mxfp6", "mxfp4"):
        t = to_mx(x, fmt)
        calls = functools.partial(to_mx, x, fmt), functools.partial(to_mx, x, fmt, axis=0), t.dequantize
        moved = x.nbytes + t.qdata.nbytes + t.scale.nbytes
        print(f"| {fmt} |", " | ".join(f"{moved / microseconds([call]) / 1e6:.2f}" for call in calls), "|")
    print(f"Negating the same tensor streams {2 * x.nbytes / microseconds([x.neg]) / 1e6:.2f} TB/s.")


def marked_rows() -> None:
    print("\nmxfp8 x mxfp8, 14336 x 4096, M = 8192, with rows whose scales span too far to fold:")
    dense, packed = rotation(layer_of(14336, 4096)), rotation(layer_of(14336, 4096, "mxfp8", "mxfp8"))
    for rows in (1, 82, 8192):
        x = randn(8192, 4096)
        x[torch.randperm(8192)[:rows], :32] *= 2**20
        print(f"  {rows} such rows: {time_layers(dense, x) / time_layers(packed, x):.2f}")


def host_time() -> None:
    def seconds(layer: nn.Linear, x: torch.Tensor) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            nn.functional.linear(x, layer.weight)
        return time.perf_counter() - start

    print("\nHost time of an eager mxfp4 call, as a multiple of F.linear's:")
    dense, packed = layer_of(4096, 4096), layer_of(4096, 4096, "mxfp4")
    for m in (1, 16):
        x = randn(m, 4096)
        print(f"  M = {m}: {statistics.median(seconds(packed, x) / seconds(dense, x) for _ in range(9)):.1f}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU; for a CPU, run cpu_speed.py.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Speed-up over bf16:\n")
    with torch.no_grad():
        products()
        casts()
        marked_rows()
        host_time()

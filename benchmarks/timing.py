"""How the GPU benchmarks time a call: on the wall clock, or by CUDA-graph replay with every kernel counted."""

import argparse
import copy
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from mx_tensor import MXInferenceConfig, MXTensor, as_bytes, quantize_

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]  # weight (N, K)

Layer = Callable[[torch.Tensor], torch.Tensor]


def chosen_parts(description: str, *parts: Callable[[], None]) -> list[Callable[[], None]]:
    """Those that the command line names, or else all."""
    by_name, parser = {part.__name__: part for part in parts}, argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=", ".join(by_name))
    if unknown := set(names := parser.parse_args().parts or by_name) - by_name.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(by_name)}")
    return [by_name[name] for name in names]


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU; for a CPU, run cpu_speed.py.")
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")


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


def seconds(work: Callable[[], object]) -> float:
    """On the wall clock."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def best_seconds(works: list[Callable[[], object]], rounds: int) -> list[float]:
    """The first round warms up."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)]
    return [min(each) for each in zip(*times[1:], strict=True)]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def layer_of(n: int, k: int, weight: str | None = None, activation: str | None = None, **config: Any) -> nn.Linear:
    layer = nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16)
    nn.init.normal_(layer.weight, std=0.02)
    if weight is not None:
        quantize_(layer, MXInferenceConfig(weight=weight, activation=activation, **config))
    return layer


def spread_scales(weight: MXTensor) -> MXTensor:
    """In place, over 2^-16 to 2^11, the range that is reported of gpt-oss's checkpoints. A row spans 2^8 of that."""
    scale = as_bytes(weight.scale)
    levels = torch.randint_like(scale.narrow(weight.axis, 0, 1), 127 - 16, 127 + 4)
    scale.random_(9).add_(levels)
    return weight


def rotation(layer: nn.Linear) -> list[nn.Linear]:
    """Copies that hold 200 MB of weights, so that none is still cached when it is reused."""
    stored = getattr(layer.weight, "qdata", layer.weight).nbytes
    return [copy.deepcopy(layer) for _ in range(max(2, -(-200_000_000 // stored)))]


def time_layers(layers: Sequence[Layer], x: torch.Tensor) -> float:
    # With thousands of rows, the input and output alone turn the cache over.
    large = len(x) >= 4096
    return microseconds([functools.partial(layer, x) for layer in layers[: 2 if large else None]], 2 if large else 8)

"""Looks for cliffs: times every route over the layer shapes of real models, and compares the default with the best."""

import argparse
import csv
import statistics
from pathlib import Path

from timing import layer_of, randn, require_gpu, rotation, time_layers

from mx_tensor import explain_route

LAYERS = {
    "Qwen2.5-7B up": (18944, 3584),
    "Qwen2.5-7B down": (3584, 18944),
    "Qwen3-8B k": (1024, 4096),
    "Gemma-3-12B up": (15360, 3840),
    "Gemma-3-12B down": (3840, 15360),
    "gpt-oss expert up": (5760, 2880),
    "gpt-oss q": (4096, 2880),
    "gpt-oss head": (201088, 2880),
}
ROUTES = {
    ("mxfp4", None): ("triton", "dequantize"),
    ("mxfp6", None): ("triton", "dequantize"),
    ("mxfp8", None): ("triton", "dequantize"),
    ("mxfp8", "mxfp8"): ("triton", "dequantize", "scaled_mm", "triton_fp8"),
    ("mxfp4", "mxfp8"): ("triton", "dequantize", "scaled_mm", "triton_fp8"),
}
ROW_COUNTS = (1, 5, 16, 64, 100, 256, 400, 700, 1024, 2500, 8192, 16384)
MOST_WORK = 2e12  # multiplications in one matmul; more only repeats the same tiles


def survey() -> list[tuple[object, ...]]:
    regrets, records = [], []
    print("Speed-up over bf16 by the default route, at M =", *ROW_COUNTS)
    for name, (n, k) in LAYERS.items():
        dense = rotation(layer_of(n, k))
        inputs = [randn(m, k) for m in ROW_COUNTS if m * n * k <= MOST_WORK]
        baselines = [time_layers(dense, x) for x in inputs]
        for mode, routes in ROUTES.items():
            layers = {route: rotation(layer_of(n, k, *mode, backend=route)) for route in routes}
            weight, ratios = layer_of(n, k, *mode).weight, []
            for x, baseline in zip(inputs, baselines, strict=True):
                times = {route: time_layers(layers[route], x) for route in routes}
                default = explain_route(x, weight).backend
                records += [(len(x), n, k, *mode, route, us, baseline) for route, us in times.items()]
                ratios.append(baseline / times[default])
                case = f"{name}, {mode}, M = {len(x)}: {default} against {min(times, key=times.get)}"
                regrets.append((times[default] / min(times.values()), case))
            print(f"{name:18} {mode[0]} x {mode[1] or 'bf16 '}", *(f"{ratio:.2f}" for ratio in ratios), flush=True)
    mean = statistics.mean(regret for regret, _ in regrets)
    print(f"\nThe default's time over the best route's, in {len(regrets)} cases: {mean:.3f} on average. The worst:")
    for regret, case in sorted(regrets, reverse=True)[:16]:
        print(f"  {regret:.2f} {case}")
    return records


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="a file for every time measured, in microseconds")
    path = parser.parse_args().csv
    require_gpu()
    records = survey()
    if path:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("m", "n", "k", "weight", "activation", "route", "time", "bf16"), *records])

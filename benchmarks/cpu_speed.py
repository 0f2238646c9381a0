"""Time of a 4096 x 4096 MX layer at one token on one CPU thread, as a multiple of float32's."""

import copy
import statistics
import time

import torch
from torch import nn

from mx_tensor import Format, MXInferenceConfig, quantize_


def seconds(layer: nn.Module, x: torch.Tensor) -> float:
    """CPU time of the second of two calls, which other processes disturb less than they do the clock."""
    layer(x)
    start = time.thread_time()
    layer(x)
    return time.thread_time() - start


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    dense, x = nn.Linear(4096, 4096), torch.randn(1, 4096)
    for fmt in Format:
        layer = copy.deepcopy(dense)
        quantize_(layer, MXInferenceConfig(weight=fmt))
        # In turns, so that a busy moment slows both alike.
        times = [(seconds(layer, x), seconds(dense, x)) for _ in range(15)]
        ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
        print(f"{fmt:<11} {ours * 1e3:5.1f} ms   float32 {theirs * 1e3:4.1f} ms   {ours / theirs:.1f}x")


if __name__ == "__main__":
    main()

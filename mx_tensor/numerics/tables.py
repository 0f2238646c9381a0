"""Lookup tables on any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def lookup_table(build: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Caches a table by its arguments, the first of which is its device.

    On CUDA it is built anew each time, there. A kept one could land in the memory pool of a CUDA graph, and a copy
    from the host cannot be captured.
    """

    @functools.cache
    def kept(device: torch.device, *args: Any) -> torch.Tensor:
        return build(torch.device("cpu"), *args).to(device)

    @functools.wraps(build)
    def table(device: torch.device, *args: Any) -> torch.Tensor:
        return (build if device.type == "cuda" else kept)(device, *args)

    return table

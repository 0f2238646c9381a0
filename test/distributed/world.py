"""What the scenarios share. Every rank runs each of them, and works out for itself what one process would get."""

import contextlib
import copy
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from mx_tensor import MXTensor, quantize_


class World(NamedTuple):
    rank: int
    size: int
    device: str
    mesh: Any
    folder: Path

    @property
    def width(self):
        """Of a layer in bf16: enough for a GPU's fast routes, and little on a CPU, where bf16 is slow."""
        return 256 if self.device == "cuda" else 32

    def batch(self, rank, width, dtype=torch.float32, tokens=32):
        generator = torch.Generator().manual_seed(rank)
        return torch.randn(tokens, width, generator=generator, device="cpu").to(self.device, dtype)

    def model(self, config, *widths, dtype=torch.float32):
        layers = [nn.Linear(k, n, device=self.device, dtype=dtype) for k, n in pairwise(widths)]
        model = nn.Sequential(*layers)
        if config is not None:
            quantize_(model, config, filter_fn=lambda *_: True)
        return model

    def sharded(self, model, mesh=None, **options):
        model = copy.deepcopy(model)
        for module in (*model, model):
            fully_shard(module, mesh=mesh or self.mesh, **options)
        return model


def whole(t):
    return t.full_tensor() if isinstance(t, DTensor) else t


def assert_equal(actual, expected):
    torch.testing.assert_close(whole(actual), whole(expected), rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, tolerance=1e-5):
    """For sums taken in another order. Other blocks would be some 3e-2 away in fp4, and so would no cast at all."""
    actual, expected = whole(actual).double(), expected.double()
    # A GPU's routes round differently for different shapes.
    tolerance = max(tolerance, 3e-3) if actual.is_cuda else tolerance
    assert actual.shape == expected.shape
    assert (error := (actual - expected).norm() / expected.norm()) <= tolerance, error


def assert_same_bytes(actual, expected):
    assert isinstance(actual, MXTensor), type(actual)
    assert (actual.shape, actual._spec) == (expected.shape, expected._spec)
    assert all(torch.equal(*pair) for pair in zip(actual._parts, expected._parts, strict=True))


@contextlib.contextmanager
def bytes_gathered():
    """Gives a list of the size of each all-gather's input, as the process group gets it."""
    sizes = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "c10d" and "allgather" in op.name():
                sizes.append(args[1].nbytes)
            return op(*args, **(kwargs or {}))

    with Count():
        yield sizes

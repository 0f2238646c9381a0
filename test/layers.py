"""Layers for the tests of matmuls, with their float64 results."""

import oracle
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mx_tensor import MXInferenceConfig, quantize_


class Dispatched(TorchDispatchMode):
    """Under a mode, no call goes around the dispatcher."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def quantized(dense, bias=None, device="cpu", **config):
    layer = torch.nn.Linear(*dense.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(dense.to(device))
    layer.bias = None if bias is None else torch.nn.Parameter(bias.to(device), requires_grad=False)
    quantize_(layer, MXInferenceConfig(rounding="rceil", **config), lambda module, name: True)
    return layer


def check_layer(x, dense, fmt, device, bias=None, activation=None, block_size=32, backend="auto"):
    layer = quantized(dense, bias, device, weight=fmt, activation=activation, block_size=block_size, backend=backend)
    got = layer(x.to(device))
    inputs = x if activation is None else oracle.round_trip(x, activation, "rceil", block_size)
    want = inputs.double() @ oracle.round_trip(dense, fmt, "rceil", block_size).double().T
    want += 0 if bias is None else bias.double()
    assert got.dtype == x.dtype
    oracle.assert_matmul(got, want)
    return got, want

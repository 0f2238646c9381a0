"""Other libraries' MX matmuls, for gpu_speed.py to time beside ours.

PEERS holds those that are installed (written against humming-kernels 0.1.21.post1 and torchao 0.18).
PEERS[name](weight, weight_format, activation_format) quantizes a bf16 weight [N, K] into storage of its own and returns
a function from bf16 [M, K] to bf16 [M, N], or None if the library has no such mode. The first call at each shape and M
compiles; later ones can be captured in a CUDA graph.
"""

import functools
import importlib.util
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Matmul = Callable[[torch.Tensor], torch.Tensor]

HUMMING_ELEMENTS = {"mxfp4": "float4e2m1", "mxfp6": "float6e2m3", "mxfp8": "float8e4m3"}
HUMMING_INPUTS = {None: "bfloat16", "mxfp8": "float8e4m3"}


@functools.cache
def humming_schedule(layer_config: Any, m: int) -> str:
    """The entry that Humming's default table holds for M rows. Left to itself, it compiles the whole table."""
    from humming.tune import get_heuristics_config

    return next(json.dumps(entry) for above, up_to, entry in get_heuristics_config(layer_config) if above < m <= up_to)


def humming_matmul(weight: torch.Tensor, weight_format: str, activation_format: str | None) -> Matmul | None:
    """Humming with MX weights.

    Hopper has no block-scaled matmul, so "mxfp8" activations stand for Humming's plain e4m3 with one float32 scale a
    row, which is coarser than MX. They are quantized inside the call.
    """
    from humming.layer import HummingLayer

    if weight_format not in HUMMING_ELEMENTS or activation_format not in HUMMING_INPUTS:
        return None
    stored = {"dtype": HUMMING_ELEMENTS[weight_format], "scale_dtype": "float8e8m0", "group_size": 32}
    inputs = {"dtype": HUMMING_INPUTS[activation_format]}
    with weight.device:
        layer = HummingLayer(*weight.shape, weight_config=stored, input_config=inputs, torch_dtype=weight.dtype)
    layer.load_from_unquantized(weight.detach())
    layer.transform()
    return lambda x: layer(x, tuning_config=humming_schedule(layer.humming_config, len(x)))


@functools.cache
def compiled_linear() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    # The weight is an argument so that its copies share one graph. fullgraph makes the recompile limit an error,
    # where it would otherwise leave us timing eager code.
    compiled = torch.compile(lambda x, weight: nn.functional.linear(x, weight), dynamic=False, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)


def torchao_matmul(weight: torch.Tensor, weight_format: str, activation_format: str | None) -> Matmul | None:
    """torchao's emulated MX matmul, the only one it has before Blackwell, under torch.compile.

    Its config requires activations in the weight's format, so it has no weight-only or mixed mode.
    """
    from torchao.prototype.mx_formats.inference_workflow import MXDynamicActivationMXWeightConfig
    from torchao.quantization import quantize_
    from torchao.quantization.quantize_.common import KernelPreference

    if (weight_format, activation_format) != ("mxfp8", "mxfp8"):
        return None
    layer = nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    quantize_(layer, MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED))
    return lambda x: compiled_linear()(x, layer.weight)


PEERS: dict[str, Callable[[torch.Tensor, str, str | None], Matmul | None]] = {
    name: build
    for name, module, build in [("Humming", "humming", humming_matmul), ("torchao", "torchao", torchao_matmul)]
    if importlib.util.find_spec(module)
}

"""Forward and backward in MXFP8 against bf16, in the same run: single layers, and a compiled Llama-3-8B-shaped block.

The two take turns, since a GPU slows down as it heats.
"""

import copy
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import layer_of, microseconds, randn, require_gpu
from torch import nn

from mx_tensor import MXTrainingConfig, quantize_

DEFAULT = MXTrainingConfig()
WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_WIDTH = 4096, 14336, 32, 8, 128


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    """With seven separate layers, as in transformers."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.q, self.k, self.v = (nn.Linear(WIDTH, n * HEAD_WIDTH, bias=False) for n in (HEADS, KV_HEADS, KV_HEADS))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.out, self.down = (nn.Linear(width, WIDTH, bias=False) for width in (WIDTH, HIDDEN))

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def pair_of(module: nn.Module, config: MXTrainingConfig = DEFAULT) -> tuple[nn.Module, nn.Module]:
    quantize_(twin := copy.deepcopy(module), config)
    return module, twin


def step_of(module: nn.Module, grad: torch.Tensor, x: torch.Tensor, *others: torch.Tensor) -> Callable[[], object]:
    def step() -> object:
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(module(leaf, *others), [leaf, *module.parameters()], grad)

    return step


def eager_microseconds(step: Callable[[], object], repeats: int = 10) -> float:
    """Without a CUDA graph, so that host time counts."""
    step()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / repeats


def compare(pair: tuple[nn.Module, nn.Module], *tensors: torch.Tensor) -> str:
    steps, figures = [step_of(module, *tensors) for module in pair], []
    for name, timer in (("eager", eager_microseconds), ("graph", lambda step: microseconds([step], 1))):
        rounds = [[timer(step) for step in steps] for _ in range(5)]
        dense, mx = map(statistics.median, zip(*rounds, strict=True))
        figures.append(f"{name} {dense / 1e3:.2f} -> {mx / 1e3:.2f} ms, {dense / mx:.2f}x")
    return "; ".join(figures)


def saved_megabytes(module: nn.Module, x: torch.Tensor, *others: torch.Tensor) -> float:
    """What stays allocated after a forward pass, apart from its output, once its input is dropped."""
    before = torch.cuda.memory_allocated()
    out = module(x.detach().requires_grad_() + 0, *others)
    saved = torch.cuda.memory_allocated() - before - out.nbytes
    return saved / 1e6


def report(name: str, pair: tuple[nn.Module, nn.Module], grad: torch.Tensor, *inputs: torch.Tensor) -> None:
    times = compare(pair, grad, *inputs)
    dense, mx = (saved_megabytes(module, *inputs) for module in pair)
    print(f"{name}: {times}; saved {dense:.0f} -> {mx:.0f} MB", flush=True)


if __name__ == "__main__":
    require_gpu()
    torch.set_grad_enabled(True)
    # Waking autograd's thread can take milliseconds, which a model pays once a step and this would pay for each layer.
    torch.autograd.set_multithreading_enabled(False)
    for m, n, k in [
        (8192, 14336, 4096),
        (8192, 4096, 14336),
        (8192, 4096, 4096),
        (2048, 14336, 4096),
        (8192, 1024, 1024),
    ]:
        report(f"({n}, {k}), M = {m}", pair_of(layer_of(n, k)), randn(m, n), randn(m, k))

    layer, grad, x = layer_of(14336, 4096), randn(8192, 14336), randn(8192, 4096)
    report("stochastic gradients", pair_of(layer, MXTrainingConfig(stochastic="gradient")), grad, x)
    for share in (0.01, 0.1):
        spiky = grad.clone()
        spiky[0, :: round(1 / share)] = 2**16
        report(f"{share:.0%} of the gradient's columns not folded", pair_of(layer), spiky, x)

    blocks = pair_of(Block().to("cuda", torch.bfloat16))
    for block in blocks:
        block.compile(fullgraph=True, dynamic=False)
    angles = randn(4096, HEAD_WIDTH // 2)
    report("block, 2 x 4096 tokens", blocks, randn(2, 4096, WIDTH), randn(2, 4096, WIDTH), angles.cos(), angles.sin())

"""Speed and peak memory of a Llama-3-8B-shaped decoder with random weights, against bf16 in the same run.

Each block is compiled, and a whole step is replayed from a CUDA graph. As in serving engines, q, k and v are one
layer, and so are gate and up. The embedding and the output head stay in bf16.
"""

import gc
import sys

import torch
import torch.nn.functional as F
from timing import microseconds, require_gpu
from torch import nn

from mx_tensor import MXInferenceConfig, quantize_

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_WIDTH, VOCABULARY = 32, 4096, 14336, 32, 8, 128, 128256


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, context: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.keys, self.values = (nn.Buffer(torch.randn(1, KV_HEADS, context, HEAD_WIDTH)) for _ in range(2))

    def forward(self, x: torch.Tensor, places: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).view(1, x.shape[1], -1, HEAD_WIDTH).transpose(1, 2)
        q, k, v = heads.split_with_sizes([HEADS, KV_HEADS, KV_HEADS], 1)
        self.keys[:, :, places], self.values[:, :, places] = rotate(k, cos, sin), v
        # The tokens are either the whole context or its last one, which sees everything.
        mixed = F.scaled_dot_product_attention(
            rotate(q, cos, sin), self.keys, self.values, is_causal=x.shape[1] > 1, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, context: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(context) for _ in range(LAYERS))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Logits of the next token."""
        x = self.embed(tokens)
        angles = places[:, None] * 500_000 ** -(torch.arange(0, HEAD_WIDTH, 2).float() / HEAD_WIDTH)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, places, cos, sin)
        return self.lm_head(self.norm(x[:, -1]))


def measure(tokens: int, context: int, config: MXInferenceConfig | None) -> tuple[float, float]:
    """Milliseconds for a step, and peak GB from the end of quantization on."""
    torch.compiler.reset()
    gc.collect()
    model = Decoder(context)
    if config is not None:
        quantize_(model, config)
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=False)
    torch.cuda.reset_peak_memory_stats()
    inputs = torch.randint(VOCABULARY, (1, tokens)), torch.arange(context - tokens, context)
    if not model(*inputs).isfinite().all():
        sys.exit("The logits are not finite, so the timing would mean nothing.")
    return microseconds([lambda: model(*inputs)], at_least=1) / 1e3, torch.cuda.max_memory_allocated() / 1e9


if __name__ == "__main__":
    require_gpu()
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    for work, tokens, context, config in (
        ("decode 1 token after 1023, mxfp4 weights", 1, 1024, MXInferenceConfig(weight="mxfp4")),
        ("prefill 8192 tokens, mxfp8 x mxfp8", 8192, 8192, MXInferenceConfig(weight="mxfp8", activation="mxfp8")),
    ):
        (dense_ms, dense_gb), (ms, gb) = (measure(tokens, context, c) for c in (None, config))
        print(f"{work}: {dense_ms:.2f} -> {ms:.2f} ms, {dense_ms / ms:.2f}x; peak {dense_gb:.1f} -> {gb:.1f} GB")

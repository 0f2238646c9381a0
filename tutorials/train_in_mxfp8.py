"""Trains a small transformer on the bytes of a text, once in bf16 and once in MXFP8, and plots both validation losses.

    python tutorials/train_in_mxfp8.py wikitext2_valid.txt wikitext2_test.txt

It takes about two minutes on an H100, and needs matplotlib. Both runs start from the same weights and see the same
batches. The last twentieth of the text is kept for validation. docs/training.md has the plot.
"""

import argparse
import copy
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import nn

from mx_tensor import MXTrainingConfig, quantize_

LAYERS, WIDTH, HEADS, CONTEXT, BATCH = 4, 384, 6, 256, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        half = WIDTH // HEADS // 2
        self.angles = nn.Buffer(torch.arange(CONTEXT)[:, None] * 10_000 ** -(torch.arange(half) / half))

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        (first, second), cos, sin = x.chunk(2, -1), self.angles.cos(), self.angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*self.rotate(heads[:2]), heads[2], is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.blocks = nn.Embedding(256, WIDTH), nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte from those before it."""
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = self.lm_head(self.norm(self.blocks(self.embed(windows[:, :-1]))))
        return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def train(model: nn.Module, text: torch.Tensor, steps: int) -> dict[int, float]:
    """Gives the validation loss at twenty steps along the way. Nothing here knows of MX."""
    held_out = len(text) // 20
    windows, validation = text[:-held_out].unfold(0, CONTEXT + 1, 1), text[-held_out:].unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.randint(len(windows), (steps, BATCH), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    optimizer, curve = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True), {}
    for step, batch in enumerate(order, 1):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 100, (1 + math.cos(math.pi * step / steps)) / 2)
        optimizer.zero_grad()
        model(windows[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % max(steps // 20, 1) == 0 or step == steps:
            with torch.no_grad():
                curve[step] = sum(model(part).item() * len(part) for part in validation.split(BATCH)) / len(validation)
    return curve


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure, (losses, gap) = pyplot.subplots(2, sharex=True, figsize=(7, 4.5), height_ratios=[3, 1], layout="tight")
    for (name, curve), style in zip(curves.items(), ("-", "--"), strict=True):
        losses.plot(curve.keys(), curve.values(), style, label=f"{name}, ends at {curve[max(curve)]:.4f}")
    losses.set(ylabel="validation loss, nats a byte")
    losses.legend()
    dense, mx = curves.values()
    gap.plot(dense.keys(), [100 * (mx[step] / dense[step] - 1) for step in dense], color="C1")
    gap.axhline(0, color="C0")
    gap.set(xlabel="step", ylabel="gap, %")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+", help="files to join, a few megabytes in all")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", type=Path, default=Path("training.png"))
    options = parser.parse_args()
    try:
        data = b"".join(path.read_bytes() for path in options.texts)
    except OSError as error:
        sys.exit(f"cannot read {error.filename}: {error.strerror}")
    if len(data) < 20 * (CONTEXT + 1) or options.steps < 1:
        sys.exit(f"give at least {20 * (CONTEXT + 1)} bytes of text, and at least one step")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(DEVICE).long()

    torch.manual_seed(0)
    dense = Model().to(DEVICE)
    mx = copy.deepcopy(dense)
    quantize_(mx, MXTrainingConfig())  # The only line that MX needs. It leaves lm_head in bf16.

    curves = {"bf16": train(dense, text, options.steps), "MXFP8": train(mx, text, options.steps)}
    dense_loss, mx_loss = (curve[options.steps] for curve in curves.values())
    print(f"validation loss: bf16 {dense_loss:.4f}, MXFP8 {mx_loss:.4f} ({mx_loss / dense_loss - 1:+.2%})")
    plot(curves, options.plot)


if __name__ == "__main__":
    main()

"""Trains a small mixture of experts twice, in bf16 and with its experts in MXFP8, and prints both validation losses.

    python benchmarks/experts_training_loss.py wikitext2_valid.txt wikitext2_test.txt

Both runs start from the same weights and see the same batches. docs/experts.md has the results.
"""

import argparse
import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from experts_quality import SIZES, VOCABULARY, tokenized

from mx_tensor import MXTrainingConfig, quantize_

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS, LENGTH, WINDOWS_IN_A_STEP, SCORED_WINDOWS, POINTS = 2, 64, 8, 128, 5


def loss_of(model: Any, batch: torch.Tensor, balances: bool) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(batch, labels=batch, output_router_logits=balances, use_cache=False).loss


def curve(model: Any, batches: torch.Tensor, scored: torch.Tensor) -> Iterator[tuple[int, float]]:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches), pct_start=0.1)
    for step, batch in enumerate(batches, 1):
        loss_of(model, batch, True).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if (len(batches) - step) % (len(batches) // POINTS) == 0:
            with torch.no_grad():
                loss = loss_of(model, scored, False).item()
            yield step, loss


def run(args: argparse.Namespace) -> None:
    texts = [path.read_text(encoding="utf-8") for path in (args.training_text, args.scored_text)]
    seen, unseen = (tokens.to(DEVICE) for tokens in tokenized(texts))
    if min(len(seen), len(unseen)) < LENGTH * SCORED_WINDOWS or args.steps < 4 * POINTS:
        raise ValueError(f"give texts of at least {LENGTH * SCORED_WINDOWS:,} tokens, and {4 * POINTS} steps or more")
    torch.manual_seed(args.seed)
    sizes = SIZES | {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    # Of transformers' implementations, only this one follows autocast.
    config = transformers.Qwen3MoeConfig(
        norm_topk_prob=True, router_aux_loss_coef=0.01, experts_implementation="eager", **sizes
    )
    dense = transformers.Qwen3MoeForCausalLM(config).to(DEVICE)
    quantize_(mx := copy.deepcopy(dense), {"*.experts": MXTrainingConfig()})
    windows = seen.unfold(0, LENGTH, 1)
    batches = windows[torch.randint(len(windows), (args.steps, WINDOWS_IN_A_STEP))]
    scored = unseen[: LENGTH * SCORED_WINDOWS].view(-1, LENGTH)
    print(f"{dense.num_parameters():,} parameters on {DEVICE}\n step    bf16   MXFP8     gap")
    for (step, theirs), (_, ours) in zip(curve(dense, batches, scored), curve(mx, batches, scored), strict=True):
        print(f"{step:>5}{theirs:>8.4f}{ours:>8.4f}{ours / theirs - 1:>+8.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("training_text", type=Path, help="in UTF-8")
    parser.add_argument("scored_text", type=Path, help="in UTF-8")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    try:
        run(parser.parse_args())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

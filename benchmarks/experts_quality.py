"""Trains a small mixture of experts on one text, and measures on another what calibration gains over plain rounding.

    python benchmarks/experts_quality.py wikitext2_valid.txt wikitext2_test.txt

The model has Qwen3-MoE's architecture, and runs in fp32. docs/accuracy.md has the results.
"""

import argparse
import copy
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from mx_tensor import MXInferenceConfig, quantize_
from mx_tensor.integrations.transformers.language import predictions, scores

VOCABULARY, LENGTH, STEPS, WINDOWS_IN_A_STEP, SCORED_WINDOWS = 1024, 256, 800, 4, 64
SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}
SIZES |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
FP4, NVFP4 = MXInferenceConfig(weight="mxfp4"), MXInferenceConfig(weight="nvfp4")
# The layers to pack, their config, and the numbers of windows to calibrate on.
ROWS = (
    ("*", FP4, (32,)),
    ("*.experts", FP4, (1, 4, 32, 128)),
    ("*", NVFP4, (32,)),
    ("*", MXInferenceConfig(weight="mxfp4", activation="mxfp8"), (32,)),
)


def tokenized(texts: list[str]) -> list[torch.Tensor]:
    """By a tokenizer that is trained on the first."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[0].splitlines(), VOCABULARY, show_progress=False)
    return [torch.tensor(tokenizer.encode(text).ids) for text in texts]


def trained(tokens: torch.Tensor, seed: int) -> Any:
    torch.manual_seed(seed)
    config = transformers.Qwen3MoeConfig(vocab_size=VOCABULARY, norm_topk_prob=True, router_aux_loss_coef=0.01, **SIZES)
    model = transformers.Qwen3MoeForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS, pct_start=0.1)
    windows = tokens.unfold(0, LENGTH, 1)
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (WINDOWS_IN_A_STEP,))]
        model(batch, labels=batch, output_router_logits=True, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


def measure(model: Any, samples: list[torch.Tensor], windows: list[torch.Tensor]) -> None:
    reference = list(predictions(model, windows))
    print(f"unquantized perplexity {scores(windows, reference)[0].perplexity:.2f}")
    print("layers     weights  activations  tokens  plain KL  calibrated KL  ratio  undersampled  seconds", flush=True)
    for pattern, config, counts in ROWS:
        quantize_(plain := copy.deepcopy(model), {pattern: config})
        before = scores(windows, predictions(plain, windows), reference)[0].kl
        for count in counts:
            start = time.monotonic()
            report = quantize_(calibrated := copy.deepcopy(model), {pattern: config}, calibration=samples[:count])
            seconds = time.monotonic() - start
            after = scores(windows, predictions(calibrated, windows), reference)[0].kl
            stacks = [layer for layer in report.layers if layer.undersampled_experts is not None]
            few = f"{sum(s.undersampled_experts for s in stacks)} of {sum(s.shape[0] for s in stacks)}"
            print(
                f"{pattern:<11}{config.weight!s:<9}{config.activation or '-'!s:<12}{count * LENGTH:>7}{before:>10.4f}"
                f"{after:>15.4f}{after / before:>7.2f}{few:>14}{seconds:>9.0f}",
                flush=True,
            )


def run(args: argparse.Namespace) -> None:
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "calibration does little")  # The table says so.
    seen, unseen = tokenized([path.read_text(encoding="utf-8") for path in (args.training_text, args.scored_text)])
    needed = LENGTH * max(count for *_, counts in ROWS for count in counts)
    if len(seen) < needed or len(unseen) < LENGTH * SCORED_WINDOWS:
        raise ValueError(f"the texts need {needed:,} and {LENGTH * SCORED_WINDOWS:,} tokens; give longer ones")
    if args.keep is not None and args.keep.exists():
        model = transformers.Qwen3MoeForCausalLM.from_pretrained(args.keep)
    else:
        start, model = time.monotonic(), trained(seen, args.seed)
        print(f"trained {model.num_parameters():,} parameters in {time.monotonic() - start:.0f} s")
        if args.keep is not None:
            model.save_pretrained(args.keep)
    measure(model, list(seen[None].split(LENGTH, 1)), list(unseen[None].split(LENGTH, 1))[:SCORED_WINDOWS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("training_text", type=Path, help="in UTF-8; its start also calibrates")
    parser.add_argument("scored_text", type=Path, help="in UTF-8")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the trained model, which is read if it exists")
    try:
        run(parser.parse_args())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

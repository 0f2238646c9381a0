"""Charts a language model's quality against bits per weight: formats, roundings, calibration, and mixes of formats.

    python tutorials/choose_a_format.py wikitext2_valid.txt wikitext2_test.txt

The first text calibrates and the second scores; both are UTF-8. On one CPU core it takes about half an hour. It needs
transformers and matplotlib. docs/accuracy.md has the results.
"""

import argparse
import copy
import math
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from matplotlib.figure import Figure

from mx_tensor import MXInferenceConfig, quantize_, sensitivity

MAIN_FORMATS, OTHER_FORMATS = ("mxfp4", "mxfp6_e2m3", "mxfp8_e4m3"), ("mxfp6_e3m2", "mxfp8_e5m2", "mxint8")
ROUNDINGS = {"floor": "v", "ceil": "^", "rne": "o", "rceil": "s"}
BUDGET, WINDOW = 5.25, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Point(NamedTuple):
    weights: str
    method: str
    bits: float
    kl: float


def windows_of(path: Path, count: int, tokenizer: Any) -> list[torch.Tensor]:
    """The start of a text, as batches of one row. If the tokenizer starts a text with a special token, each has it."""
    with path.open(encoding="utf-8-sig") as file:
        tokens = tokenizer(file.read(2**20), add_special_tokens=False, verbose=False).input_ids
    start = [token for token in tokenizer("a").input_ids[:1] if token in tokenizer.all_special_ids]
    step = WINDOW - len(start)
    if len(tokens) < count * step:
        sys.exit(f"{path} has {len(tokens)} tokens; give a text with at least {count * step}")
    return [torch.tensor([start + tokens[at : at + step]]) for at in range(0, count * step, step)]


def at_random(layers: Any, seed: int) -> dict[str, MXInferenceConfig]:
    """Spends the budget on fp6 for layers in a random order."""
    room = sum(BUDGET * math.prod(layer.shape) / 8 - layer.bytes["mxfp4"] for layer in layers)
    mix = {}
    for layer in random.Random(seed).sample(layers, len(layers)):
        fmt = "mxfp6_e2m3" if layer.bytes["mxfp6_e2m3"] - layer.bytes["mxfp4"] <= room else "mxfp4"
        room -= layer.bytes[fmt] - layer.bytes["mxfp4"]
        mix[layer.name] = MXInferenceConfig(weight=fmt)
    return mix


def trials(model: Any, batches: list[torch.Tensor], folder: Path) -> Iterator[tuple[str, str, Any]]:
    """The weights, the method, and a config for `quantize_`."""
    for fmt in MAIN_FORMATS:
        yield fmt, "calibrated", MXInferenceConfig(weight=fmt)
        for rounding in ROUNDINGS:
            yield fmt, rounding, MXInferenceConfig(weight=fmt, rounding=rounding)
    for fmt in OTHER_FORMATS:
        yield fmt, "rceil", MXInferenceConfig(weight=fmt, rounding="rceil")

    # A few windows are enough to rank the layers.
    report = sensitivity(model, batches[:4])
    report.plot(folder / "sensitivity.png")
    for bits in (4.5, BUDGET):
        yield "mix", "proposed", report.propose(bits)
    for seed in range(3):
        yield "mix", "at random", at_random(report.layers, seed)
    yield "mix", "calibrated", report.propose(BUDGET)


@torch.no_grad()
def predict(model: Any, window: torch.Tensor) -> torch.Tensor:
    return model(window.to(DEVICE), use_cache=False).logits[0, :-1].log_softmax(-1)


def measure(model: Any, batches: list[torch.Tensor], scored: list[torch.Tensor], folder: Path) -> Iterator[Point]:
    reference = [predict(model, window) for window in scored]
    for weights, method, config in trials(model, batches, folder):
        quantized, start = copy.deepcopy(model), time.monotonic()
        report = quantize_(quantized, config, calibration=batches if method == "calibrated" else None)
        seconds, packed = time.monotonic() - start, [layer for layer in report.layers if layer.format]
        bits = 8 * sum(layer.bytes_after for layer in packed) / sum(math.prod(layer.shape) for layer in packed)
        loss = kl = 0.0
        for window, exact in zip(scored, reference, strict=True):
            ours = predict(quantized, window)
            loss += torch.nn.functional.nll_loss(ours, window[0, 1:].to(DEVICE)).item() / len(scored)
            kl += (exact.exp() * (exact - ours)).sum(1).mean().item() / len(scored)
        figures = f"{bits:.2f} bits  perplexity {math.exp(loss):6.2f}  KL {kl:.4f}  quantized in {seconds:.0f} s"
        print(f"{weights:<12}{method:<12}{figures}", flush=True)
        yield Point(weights, method, bits, kl)


def chart(points: list[Point], title: str, path: Path) -> None:
    axes = Figure(figsize=(8, 5), layout="constrained").subplots()
    styles = {name: {"marker": marker, "ls": "", "mfc": "none"} for name, marker in ROUNDINGS.items()}
    styles |= {"at random": {"marker": "x", "ls": ""}, "proposed": {"marker": "D", "ls": ""}}
    styles |= {"calibrated": {"marker": "*", "ms": 11, "color": "black", "lw": 0.8}}
    for method, style in styles.items():
        line = sorted((point.bits, point.kl) for point in points if point.method == method)
        label = f"mix, {method}" if method in ("at random", "proposed") else method
        axes.plot(*zip(*line, strict=True), label=label, **style)
    for point in points:
        if point.method == "rceil":
            axes.annotate(point.weights, (point.bits, point.kl), (8, -3), textcoords="offset points", size=8)
    axes.set(title=title, xlabel="bits a weight, with scales", ylabel="KL from the unquantized model", yscale="log")
    axes.set_xlim(4, 9)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    axes.figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("scored", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path(), help="for quality.png and sensitivity.png")
    options = parser.parse_args()
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        windows = windows_of(options.calibration, 16, tokenizer), windows_of(options.scored, 8, tokenizer)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    points = list(measure(model, *windows, options.folder))
    chart(points, Path(options.model).name, options.folder / "quality.png")


if __name__ == "__main__":
    main()

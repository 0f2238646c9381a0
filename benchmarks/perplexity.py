"""Perplexity of a language model in each MX format, and its KL divergence from the unquantized model.

    python benchmarks/perplexity.py wikitext2_test.txt
    python benchmarks/perplexity.py wikitext2_test.txt --rows mxfp4:rne mxfp4:best:mxfp8
    python benchmarks/perplexity.py wikitext2_test.txt --rows mxfp4 --calibration wikitext2_valid.txt

The model runs in fp32, so that quantization is the only source of error. docs/accuracy.md has the results.
"""

import argparse
import copy
import sys
import time
from pathlib import Path

import torch
import transformers
from peer_calibration import TOOLS, calibrate_with

from mx_tensor import Format, MXInferenceConfig, quantize_
from mx_tensor.common.text import Text
from mx_tensor.integrations.transformers.language import Sample, predictions, scores, windows_of
from mx_tensor.workflow.calibrated import EFFORTS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ROWS = (
    "mxfp8:floor",
    "mxfp8:rne",
    "mxfp8:rceil",
    "mxfp8:rceil:mxfp8",
    "mxfp6_e2m3:floor",
    "mxfp6_e3m2:floor",
    "mxfp4:floor",
    "mxfp4:ceil",
    "mxfp4:rne",
    "mxfp4:rceil",
    "mxfp4:best:mxfp8",
    "mxfp4:rne:mxfp4",
)


def parse_row(row: str, hadamard: int | None = None) -> MXInferenceConfig:
    """The config for `format[:rounding[:activation]]`."""
    parts = row.split(":")
    if len(parts) > 3:
        raise ValueError(f"row {row!r} is not format[:rounding[:activation]]")
    weight, rounding, activation = parts + [""] * (3 - len(parts))
    try:
        return MXInferenceConfig(
            weight=weight,
            rounding=None if rounding.lower() in ("", "best") else rounding,
            activation=activation or None,
            hadamard=hadamard,
        )
    except ValueError as error:
        raise ValueError(f"row {row!r}: {error}") from None


def describe(fmt: object, config: MXInferenceConfig) -> str:
    if fmt is None or Format(fmt).has_tensor_scale:
        return str(fmt or "-")
    return f"{fmt} {config.rounding or Format(fmt).best_rounding}"


def run(args: argparse.Namespace) -> None:
    if args.windows < 1 or args.window_length < 2:
        raise ValueError("--windows must be at least 1, and --window-length at least 2")
    configs, texts = [parse_row(row, args.hadamard) for row in args.rows], [Text(path) for path in args.texts]
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    scored = [windows_of(Sample(text, args.windows, args.window_length), tokenizer, model.config) for text in texts]
    batches = None
    if args.calibration is not None:
        batches = windows_of(Sample(Text(args.calibration), args.samples, args.window_length), tokenizer, model.config)

    names = ", ".join(
        f"{len(w)} x {args.window_length} tokens of {p.name}" for w, p in zip(scored, args.texts, strict=True)
    )
    print(f"{args.model} in fp32, {names}" + (f", rotated in groups of {args.hadamard}" if args.hadamard else ""))
    print(f"{'weights':<18}{'activations':<18}{'perplexity       KL  ' * len(texts)}seconds to quantize", flush=True)
    # Keeping these costs 4 bytes per token and vocabulary entry, and halves the time of every row.
    pairs = [(windows, list(predictions(model, windows))) for windows in scored]
    exact = "".join(f"{scores(*pair)[0].perplexity:>10.2f}{'':11}" for pair in pairs)
    print(f"{'unquantized':<18}{'-':<18}{exact.rstrip()}", flush=True)
    for config in configs:
        quantized, start = copy.deepcopy(model), time.monotonic()
        if args.tool is None:
            quantize_(quantized, config, calibration=batches, effort=args.effort)
        elif batches is None or config != MXInferenceConfig(weight="mxfp4"):
            raise ValueError("--tool needs --calibration and --rows mxfp4, and takes no --hadamard")
        else:
            calibrate_with(args.tool, quantized, tokenizer, batches)
        seconds = time.monotonic() - start
        found = (scores(windows, predictions(quantized, windows), reference)[0] for windows, reference in pairs)
        figures = "".join(f"{score.perplexity:>10.2f}  {score.kl:>7.4f}  " for score in found)
        weights = describe(config.weight, config) if batches is None else f"{config.weight} calibrated"
        print(f"{weights:<18}{describe(config.activation, config):<18}{figures}{seconds:.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "texts", type=Path, nargs="+", metavar="TEXT", help="files in UTF-8 or UTF-16, each scored alone"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=DEFAULT_ROWS,
        metavar="ROW",
        help="format[:rounding[:activation]]; the rounding 'best', or none, gives each format its default",
    )
    parser.add_argument("--hadamard", type=int, metavar="N", help="rotate every row in groups of 16, 32, 64 or 128")
    parser.add_argument("--calibration", type=Path, help="another text, whose first windows calibrate every row")
    parser.add_argument("--samples", type=int, default=16, help="windows to calibrate on (default: %(default)s)")
    parser.add_argument("--effort", choices=EFFORTS, default="normal", help="of the calibration")
    parser.add_argument("--tool", choices=TOOLS, help="another library to calibrate with")
    parser.add_argument("--windows", type=int, default=8, help="windows to score (default: %(default)s)")
    parser.add_argument("--window-length", type=int, default=512, help="tokens per window (default: %(default)s)")
    try:
        run(parser.parse_args())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

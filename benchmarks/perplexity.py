"""Perplexity of a language model in each MX format, and its KL divergence from the unquantized model.

    python benchmarks/perplexity.py wikitext2_test.txt
    python benchmarks/perplexity.py wikitext2_test.txt --rows mxfp4:rne mxfp4:best:mxfp8

The model runs in fp32, so that quantization is the only source of error. docs/accuracy.md has the results.
"""

import argparse
import codecs
import copy
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from mx_tensor import Format, MXInferenceConfig, quantize_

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


class InputError(Exception):
    """A problem with the user's input, which needs a message and no traceback."""


def parse_row(row: str) -> MXInferenceConfig:
    """The config for `format[:rounding[:activation]]`."""
    parts = row.split(":")
    if len(parts) > 3:
        raise InputError(f"row {row!r} is not format[:rounding[:activation]]")
    weight, rounding, activation = parts + [""] * (3 - len(parts))
    try:
        return MXInferenceConfig(
            weight=weight,
            rounding=None if rounding.lower() in ("", "best") else rounding,
            activation=activation or None,
        )
    except ValueError as error:
        raise InputError(f"row {row!r}: {error}") from None


def read_text(path: Path) -> str:
    """The file's text without a byte-order mark or carriage returns, which would change the tokens."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 4 * data.count(0) > len(data):
        # UTF-16 without a mark: Latin text has a zero in the high byte of each character.
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text: {error.reason} at byte {error.start}") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text: it has NUL characters")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load(name: str, path: Path, count: int, length: int) -> tuple[nn.Module, torch.Tensor]:
    """The model, and the text's first `count` windows of `length` tokens."""
    text = read_text(path)
    # Imported late, so that --help and a bad file answer at once.
    try:
        import transformers
    except ImportError:
        raise InputError("this benchmark needs transformers: pip install '.[transformers]'") from None
    transformers.logging.disable_progress_bar()
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        if len(tokens) < count * length:
            raise InputError(
                f"{path} is too short: it has {len(tokens)} tokens, and --windows {count} "
                f"with --window-length {length} needs {count * length}"
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {' '.join(str(error).split())}") from None
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit is not None and length > limit:
        raise InputError(f"--window-length {length} is more than the {limit} positions of {name}")
    return model.eval(), torch.tensor(tokens[: count * length]).view(count, length)


@torch.no_grad()
def predict(model: nn.Module, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    """Per window, the log-probabilities of the next token at each position that has one."""
    for window in windows:
        yield model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def score(predictions: Iterator[torch.Tensor], reference: list[torch.Tensor], windows: torch.Tensor) -> str:
    """The perplexity and KL columns of one row."""
    loss = kl = 0.0
    for log_q, log_p, window in zip(predictions, reference, windows, strict=True):
        loss += nn.functional.nll_loss(log_q, window[1:]).item()
        kl += (log_p - log_q).mul_(log_p.exp()).sum(-1).mean().item()
    return f"{math.exp(loss / len(windows)):>10.2f}  {kl / len(windows):>7.4f}"


def describe(fmt: object, config: MXInferenceConfig) -> str:
    return "-" if fmt is None else f"{fmt} {config.rounding or Format(fmt).best_rounding}"


def run(args: argparse.Namespace) -> None:
    if args.windows < 1 or args.window_length < 2:
        raise InputError("--windows must be at least 1, and --window-length at least 2")
    configs = [parse_row(row) for row in args.rows]
    model, windows = load(args.model, args.text, args.windows, args.window_length)

    print(f"{args.model} in fp32, {args.windows} x {args.window_length} tokens of {args.text.name}")
    print(f"{'weights':<18}{'activations':<18}{'perplexity':>10}  {'KL':>7}", flush=True)
    # Keeping these costs 4 bytes per token and vocabulary entry, and halves the time of every row.
    reference = list(predict(model, windows))
    print(f"{'unquantized':<18}{'-':<18}{score(iter(reference), reference, windows)}", flush=True)
    for config in configs:
        quantized = copy.deepcopy(model)
        quantize_(quantized, config)
        figures = score(predict(quantized, windows), reference, windows)
        print(f"{describe(config.weight, config):<18}{describe(config.activation, config):<18}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file in UTF-8 or UTF-16")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=DEFAULT_ROWS,
        metavar="ROW",
        help="format[:rounding[:activation]]; the rounding 'best', or none, gives each format its default",
    )
    parser.add_argument("--windows", type=int, default=8, help="windows to score (default: %(default)s)")
    parser.add_argument("--window-length", type=int, default=512, help="tokens per window (default: %(default)s)")
    try:
        run(parser.parse_args())
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

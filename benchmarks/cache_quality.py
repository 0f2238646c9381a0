"""What each pair of formats costs in an MXCache: KL divergence from the same model with a dense cache.

    python benchmarks/cache_quality.py wikitext2_test.txt
    python benchmarks/cache_quality.py wikitext2_test.txt --rows mxfp8 mxfp6:mxfp4

The model runs in fp32 with dense weights, as in perplexity.py. Every token is seen as it was cast, even by itself.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from perplexity import DEFAULT_MODEL

import mx_tensor
from mx_tensor.common.text import Text
from mx_tensor.integrations.transformers.language import Sample, predictions, scores, windows_of

ROWS = ("mxint8", "mxfp8", "mxfp6", "mxint8:mxfp4", "mxfp8:mxfp4", "mxfp6:mxfp4", "mxfp4:mxfp8", "mxfp4")


@torch.no_grad()
def cached_predictions(model: Any, windows: list[torch.Tensor], keys: str, values: str) -> Iterator[torch.Tensor]:
    for window in windows:
        cache = mx_tensor.MXCache(model.config, keys=keys, values=values)
        yield model(window, past_key_values=cache).logits[0, :-1].log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="ROW", help="format, or keys:values")
    parser.add_argument("--windows", type=int, default=8, help="windows to score (default: %(default)s)")
    parser.add_argument("--window-length", type=int, default=512, help="tokens per window (default: %(default)s)")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    windows = windows_of(Sample(Text(args.text), args.windows, args.window_length), tokenizer, model.config)
    reference = list(predictions(model, windows))
    print(f"{args.model} in fp32, {len(windows)} x {args.window_length} tokens of {args.text.name}")
    print(f"{'keys':<12}{'values':<12}perplexity       KL")
    print(f"{'dense':<12}{'dense':<12}{scores(windows, reference)[0].perplexity:>10.2f}", flush=True)
    for row in args.rows:
        keys, _, values = row.partition(":")
        score = scores(windows, cached_predictions(model, windows, keys, values or keys), reference)[0]
        print(f"{keys:<12}{values or keys:<12}{score.perplexity:>10.2f}  {score.kl:>7.4f}", flush=True)


if __name__ == "__main__":
    main()

"""mx-tensor eval."""

import argparse
from typing import Any

from ..integrations.lazy import module_needing_transformers
from ..workflow.comparison import Comparison
from .options import add_sample_options, open_checkpoint, sample_and_device

_SCORED_WINDOWS = 8


def add_eval(commands: Any) -> None:
    evaluate = commands.add_parser("eval", help="a model's perplexity on a text, and its error against a reference")
    evaluate.set_defaults(run=_evaluate)
    evaluate.add_argument("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    evaluate.add_argument(
        "--text", required=True, metavar="FILE", help="plain text, or JSON records with text or messages"
    )
    evaluate.add_argument("--reference", metavar="MODEL", help="the unquantized model, for KL or the relative error")
    add_sample_options(evaluate, _SCORED_WINDOWS)


def _evaluate(options: argparse.Namespace) -> str:
    study = sample_and_device(options, options.text, _SCORED_WINDOWS)
    source = open_checkpoint(options.source)
    reference = None if options.reference is None else open_checkpoint(options.reference)
    result = module_needing_transformers("language").evaluate(source, reference, *study)
    if isinstance(result, Comparison):
        return f"{result}."
    ours, *theirs = result
    line = f"Perplexity {ours.perplexity:.2f} on {ours.tokens:,} tokens"
    if not theirs:
        return f"{line}. For KL, name the unquantized model with --reference."
    return f"{line}; the reference has {theirs[0].perplexity:.2f}. KL {ours.kl:.4g} nats a token."

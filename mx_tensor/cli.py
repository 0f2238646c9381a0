"""The command line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import __version__
from .checkpoint import native
from .checkpoint.reading import Checkpoint
from .checkpoint.summary import describe
from .checkpoint.writing import LAYOUTS
from .integrations.lazy import module_needing_transformers
from .workflow.config import MXInferenceConfig
from .workflow.info import describe_machine


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mx-tensor", description="OCP Microscaling (MX) formats for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    quantize = commands.add_parser("quantize", help="quantize a transformers checkpoint, a tensor at a time")
    quantize.set_defaults(run=_quantize)
    quantize.add_argument("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    quantize.add_argument("--weight", required=True, metavar="FORMAT", help="such as mxfp4, mxfp6 or mxfp8")
    quantize.add_argument("--activation", metavar="FORMAT", help="left out, activations are not cast")
    quantize.add_argument("--rounding", help="floor, ceil, rne or rceil; left out, each format's best")
    quantize.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="layers to leave dense, such as '*.mlp'; repeatable",
    )
    quantize.add_argument("--layout", choices=LAYOUTS, default=native.NAME, help="vLLM serves compressed-tensors")

    dequantize = commands.add_parser("dequantize", help="write a checkpoint's values as plain tensors")
    dequantize.set_defaults(run=_dequantize)
    inspect = commands.add_parser("inspect", help="list a checkpoint's tensors and formats")
    inspect.set_defaults(run=lambda options: describe(_open(options.source)))
    for command in (dequantize, inspect):
        command.add_argument("source", metavar="CHECKPOINT", help="a safetensors file, a folder, or a name on the Hub")
    for command in (quantize, dequantize):
        command.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
        command.add_argument("--overwrite", action="store_true", help="replace the checkpoint that OUT holds")

    info = commands.add_parser("info", help="show versions, the devices, and the route that each format takes there")
    info.set_defaults(run=lambda options: describe_machine(__version__))
    return parser


def _open(source: str) -> Checkpoint:
    is_local = os.path.exists(source) or source.endswith(".safetensors")
    return Checkpoint(source if is_local else module_needing_transformers("pretrained").local_folder(source))


def _open_for_conversion(options: argparse.Namespace) -> Checkpoint:
    out: Path = options.out
    if out.is_dir() and any(out.iterdir()) and not options.overwrite:
        raise FileExistsError(f"{out} is not empty; give another folder, or --overwrite")
    source = _open(options.source)
    if out.exists() and any(out.samefile(f.parent) for file in source.shards.metadata for f in (file, file.resolve())):
        raise ValueError(f"{out} holds the source, which would be lost; give another folder")
    return source


def _quantize(options: argparse.Namespace) -> str:
    config = MXInferenceConfig(weight=options.weight, activation=options.activation, rounding=options.rounding)
    source, configs = _open_for_conversion(options), dict.fromkeys(options.skip)
    configs.setdefault("*", config)
    count, size = module_needing_transformers("convert").quantize_checkpoint(
        source, options.out, configs, options.layout
    )
    return f"Quantized {count} weights to {config.weight}. {options.out} holds {size:,} bytes of tensors."


def _dequantize(options: argparse.Namespace) -> str:
    source = _open_for_conversion(options)
    size = module_needing_transformers("convert").dequantize_checkpoint(source, options.out)
    return f"Dequantized {len(source.packed)} weights. {options.out} holds {size:,} bytes of tensors."


def _one_line(message: object) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(message)).split())


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"mx-tensor: warning: {_one_line(text)}", file=sys.stderr)
            print(options.run(options), flush=True)
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # transformers meets a bad config with errors of every type.
        sys.exit(f"mx-tensor: error: {_one_line(error) or type(error).__name__}")

"""The command line."""

import argparse
import contextlib
import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from .. import __version__
from ..checkpoint.diffusers_folders import open_path
from ..checkpoint.files.paths import destination, expanded
from ..checkpoint.layouts import NATIVE, layout_named, written_layouts
from ..checkpoint.reading import Checkpoint
from ..checkpoint.summary import describe
from ..common.messages import printable
from ..common.text import Text
from ..integrations.lazy import check_for_transformers, module_needing_transformers, module_that_rewrites
from ..workflow.calibrated import usable_device
from ..workflow.config import MXInferenceConfig
from .info import describe_machine

_CALIBRATION_WINDOWS, _SCORED_WINDOWS = 16, 8
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mx-tensor", description="OCP Microscaling (MX) formats for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    quantize = commands.add_parser("quantize", help="quantize a transformers or diffusers model, a tensor at a time")
    quantize.set_defaults(run=_quantize)
    quantize.add_argument("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    quantize.add_argument("--weight", required=True, metavar="FORMAT", help="such as mxfp4, nvfp4, mxfp6 or mxfp8")
    quantize.add_argument("--activation", metavar="FORMAT", help="left out, activations are not cast")
    quantize.add_argument("--rounding", help="floor, ceil, rne or rceil; left out, each format's best")
    quantize.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="layers to leave dense, such as '*.mlp'; repeatable",
    )
    quantize.add_argument(
        "--calibration", metavar="TEXT_FILE", help="round so as to keep the outputs on this text; loads the whole model"
    )

    evaluate = commands.add_parser("eval", help="a language model's perplexity on a text, and its KL from a reference")
    evaluate.set_defaults(run=_evaluate)
    evaluate.add_argument("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    evaluate.add_argument("--text", required=True, metavar="FILE", help="plain text, in UTF-8 or UTF-16")
    evaluate.add_argument("--reference", metavar="MODEL", help="the unquantized model, for KL")
    for command, count in ((quantize, _CALIBRATION_WINDOWS), (evaluate, _SCORED_WINDOWS)):
        command.add_argument("--windows", type=_at_least(1), help=f"how many to take from the text; left out, {count}")
        command.add_argument("--window-length", type=_at_least(2), metavar="TOKENS", help="left out, 512")
        command.add_argument("--device", help="where to run the model; left out, a GPU if there is one")

    convert = commands.add_parser("convert", help="write a packed checkpoint in another layout, without rounding again")
    convert.set_defaults(run=_convert)
    convert.add_argument("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    for command in (quantize, convert):
        command.add_argument(
            "--layout",
            choices=[layout.name for layout in written_layouts()],
            default=NATIVE.name,
            help="; ".join(f"{layout.name} {layout.help}" for layout in written_layouts())
            + f". Left out, {NATIVE.name}",
        )

    dequantize = commands.add_parser("dequantize", help="write a checkpoint's values as plain tensors")
    dequantize.set_defaults(run=_dequantize)
    inspect = commands.add_parser("inspect", help="list a checkpoint's tensors and formats")
    inspect.set_defaults(run=lambda options: describe(_open(options.source)))
    for command in (dequantize, inspect):
        command.add_argument("source", metavar="CHECKPOINT", help="a safetensors file, a folder, or a name on the Hub")
    for command in (quantize, convert, dequantize):
        command.add_argument("out", metavar="OUT", type=expanded, help="the folder to write")
        command.add_argument("--overwrite", action="store_true", help="replace the checkpoint that OUT holds")

    info = commands.add_parser("info", help="show versions, the devices, and the route that each format takes there")
    info.set_defaults(run=lambda options: describe_machine(__version__))
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"give a whole number of at least {least}, not {text!r}")
        return int(text)

    return number


def _open(source: str, with_companions: bool = False) -> Checkpoint:
    if (path := expanded(source)).exists() or source.endswith(".safetensors"):
        return open_path(path)
    check_for_transformers()
    from ..integrations import hub  # Its client comes with transformers.

    return open_path(hub.whole_folder(source) if with_companions else hub.local_folder(source))


def _open_for_conversion(options: argparse.Namespace) -> Checkpoint:
    if (out := destination(options.out)).is_dir() and any(out.iterdir()) and not options.overwrite:
        raise FileExistsError(f"{options.out} is not empty; give another folder, or --overwrite")
    return _open(options.source, with_companions=True)


def _quantize(options: argparse.Namespace) -> str:
    config = MXInferenceConfig(weight=options.weight, activation=options.activation, rounding=options.rounding)
    if options.calibration is None and (options.windows or options.window_length or options.device):
        raise ValueError("--windows, --window-length and --device are for calibration; add --calibration TEXT_FILE")
    layout = layout_named(options.layout)
    if layout.why_no_calibration and options.calibration is not None:
        raise ValueError(f"the {layout.name} layout {layout.why_no_calibration}; leave --calibration out")
    study = None if options.calibration is None else _study(options, options.calibration, _CALIBRATION_WINDOWS)
    source, configs = _open_for_conversion(options), dict.fromkeys(options.skip)
    configs.setdefault(layout.packs, config)
    calibrate: Callable[[], Any] = dict
    if study is not None:
        calibrate = functools.partial(module_needing_transformers("language").calibrated_state, source, configs, *study)
    count, size = module_that_rewrites(source, "packing").quantize_checkpoint(
        source, options.out, configs, layout, calibrate
    )
    how = "" if study is None else ", with calibration"
    return f"Quantized {count} weights to {config.weight}{how}. {options.out} holds {size:,} bytes of tensors."


def _study(options: argparse.Namespace, path: str, count: int) -> tuple[Any, torch.device]:
    """The sample of text, and the device to run it on."""
    text, device = Text(path), usable_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return module_needing_transformers("language").Sample(text, options.windows or count, options.window_length), device


def _evaluate(options: argparse.Namespace) -> str:
    study = _study(options, options.text, _SCORED_WINDOWS)
    source, reference = _open(options.source), None if options.reference is None else _open(options.reference)
    ours, *theirs = module_needing_transformers("language").evaluate(source, reference, *study)
    line = f"Perplexity {ours.perplexity:.2f} on {ours.tokens:,} tokens"
    if not theirs:
        return f"{line}. For KL, name the unquantized model with --reference."
    return f"{line}; the reference has {theirs[0].perplexity:.2f}. KL {ours.kl:.4g} nats a token."


def _convert(options: argparse.Namespace) -> str:
    source, layout = _open_for_conversion(options), layout_named(options.layout)
    size = module_needing_transformers("convert").convert_checkpoint(source, options.out, layout)
    done = f"Converted {len(source.packed)} weights from {source.layout.name} to {layout.name}"
    return f"{done}. {options.out} holds {size:,} bytes of tensors."


def _dequantize(options: argparse.Namespace) -> str:
    source = _open_for_conversion(options)
    size = module_that_rewrites(source, "convert").dequantize_checkpoint(source, options.out)
    return f"Dequantized {len(source.packed)} weights. {options.out} holds {size:,} bytes of tensors."


def _one_line(message: object) -> str:
    return printable(" ".join(str(message).split()))


def _print(text: str) -> None:
    """Names come from files, and must neither steer the terminal nor fail in its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(printable, text.split("\n"))).encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    """For warnings, and for other libraries' logs: transformers' has the names of a checkpoint's tensors."""
    make_record = logging.getLogRecordFactory()

    def make_plain_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        # A log call whose arguments do not fit its text is for logging to report.
        with contextlib.suppress(TypeError, ValueError):
            lines = _COLOUR.sub("", record.getMessage()).split("\n")
            record.msg, record.args = "\n".join(map(printable, lines)), ()
        return record

    logging.setLogRecordFactory(make_plain_record)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"mx-tensor: warning: {_one_line(text)}", file=sys.stderr)
            yield
    finally:
        logging.setLogRecordFactory(make_record)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        with _plain_messages():
            _print(options.run(options))
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # transformers meets a bad config with errors of every type.
        sys.exit(f"mx-tensor: error: {_one_line(error) or type(error).__name__}")

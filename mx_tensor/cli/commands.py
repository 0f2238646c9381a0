"""The command line."""

import argparse
import contextlib
import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..checkpoint.files.paths import expanded
from ..checkpoint.layouts import GGUF, NATIVE, layout_named, written_layouts
from ..checkpoint.summary import describe
from ..common.messages import printable
from ..integrations.lazy import convert_to_gguf, default_layout, module_needing_transformers, module_that_rewrites
from .chat import add_chat
from .evaluate import add_eval
from .info import describe_machine
from .options import open_checkpoint, open_for_conversion
from .quantize import add_quantize
from .terminal import write

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mx-tensor", description="OCP Microscaling (MX) formats for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    quantize = add_quantize(commands)
    add_eval(commands)
    add_chat(commands)

    convert = commands.add_parser("convert", help="write a packed checkpoint in another layout, without rounding again")
    convert.set_defaults(run=_convert)
    convert.add_argument("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    helps = {layout.name: layout.help for layout in written_layouts()}
    for command, layouts in ((quantize, helps), (convert, helps | {GGUF: "is one file, for llama.cpp"})):
        described = "; ".join(f"{name} {text}" for name, text in layouts.items())
        default = NATIVE.name if command is quantize else None
        left_out = default or f"{GGUF} if OUT ends in .gguf, and otherwise {NATIVE.name}"
        command.add_argument("--layout", choices=layouts, default=default, help=f"{described}. Left out, {left_out}")

    dequantize = commands.add_parser("dequantize", help="write a checkpoint's values as plain tensors")
    dequantize.set_defaults(run=_dequantize)
    inspect = commands.add_parser("inspect", help="list a checkpoint's tensors and formats")
    inspect.set_defaults(run=lambda options: describe(open_checkpoint(options.source)))
    for command in (dequantize, inspect):
        command.add_argument("source", metavar="CHECKPOINT", help="a safetensors file, a folder, or a name on the Hub")
    for command in (quantize, convert, dequantize):
        out = "the folder to write" + ", or the file if it ends in .gguf" * (command is convert)
        command.add_argument("out", metavar="OUT", type=expanded, help=out)
        command.add_argument("--overwrite", action="store_true", help="replace the checkpoint that OUT holds")

    info = commands.add_parser("info", help="show versions, the devices, and the route that each format takes there")
    info.set_defaults(run=lambda options: describe_machine(__version__))
    return parser


def _convert(options: argparse.Namespace) -> str:
    name = options.layout or default_layout(options.out, NATIVE.name)
    if name == GGUF and options.out.is_file() and not options.overwrite:
        raise FileExistsError(f"{options.out} exists; give another name, or --overwrite")
    if name == GGUF:
        source = open_checkpoint(options.source, with_companions=True)
        size = convert_to_gguf(source, options.out)
    else:
        source = open_for_conversion(options)
        size = module_needing_transformers("convert").convert_checkpoint(source, options.out, layout_named(name))
    done = f"Converted {len(source.packed)} weights from {source.layout.name} to {name}"
    return f"{done}. {options.out} holds {size:,} bytes{'' if name == GGUF else ' of tensors'}."


def _dequantize(options: argparse.Namespace) -> str:
    source = open_for_conversion(options)
    size = module_that_rewrites(source, "convert").dequantize_checkpoint(source, options.out)
    return f"Dequantized {len(source.packed)} weights. {options.out} holds {size:,} bytes of tensors."


def _one_line(message: object) -> str:
    return printable(" ".join(str(message).split()))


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

    @functools.cache  # Python forgets what it has shown whenever a filter changes.
    def warn_once(text: str) -> None:
        print(f"mx-tensor: warning: {text}", file=sys.stderr)

    logging.setLogRecordFactory(make_plain_record)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: warn_once(_one_line(text))
            yield
    finally:
        logging.setLogRecordFactory(make_record)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        with _plain_messages():
            if (said := options.run(options)) is not None:
                write("".join(f"{printable(line)}\n" for line in said.split("\n")))
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # transformers meets a bad config with errors of every type.
        sys.exit(f"mx-tensor: error: {_one_line(error) or type(error).__name__}")

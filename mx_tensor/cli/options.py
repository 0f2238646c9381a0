"""The options that several commands take, and what they name."""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..checkpoint.diffusers_folders import open_path
from ..checkpoint.files.paths import destination, expanded
from ..checkpoint.reading import Checkpoint
from ..common.text import Text
from ..integrations.lazy import check_for_transformers, module_needing_transformers
from ..workflow.calibrated import usable_device


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"give a whole number of at least {least}, not {text!r}")
        return int(text)

    return number


def open_checkpoint(source: str, with_companions: bool = False) -> Checkpoint:
    if (path := expanded(source)).exists() or source.endswith(".safetensors"):
        return open_path(path)
    check_for_transformers()
    from ..integrations import hub  # Its client comes with transformers.

    return open_path(hub.whole_folder(source) if with_companions else hub.local_folder(source))


def open_for_conversion(options: argparse.Namespace) -> Checkpoint:
    """For a command that writes a folder."""
    if (out := destination(options.out)).is_dir() and any(out.iterdir()) and not options.overwrite:
        raise FileExistsError(f"{options.out} is not empty; give another folder, or --overwrite")
    if options.out.suffix.lower() == ".gguf":
        warnings.warn(
            f"{options.out} will be a folder of safetensors, which llama.cpp cannot read; for a GGUF file, quantize to "
            "a folder, and then run mx-tensor convert FOLDER NAME.gguf",
            stacklevel=2,
        )
    return open_checkpoint(options.source, with_companions=True)


def device_of(options: argparse.Namespace) -> torch.device:
    return usable_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def add_sample_options(command: argparse.ArgumentParser, count: int) -> None:
    command.add_argument("--windows", type=at_least(1), help=f"how many to take from the text; left out, {count}")
    command.add_argument("--window-length", type=at_least(2), metavar="TOKENS", help="left out, 512")
    command.add_argument("--device", help="where to run the model; left out, a GPU if there is one")


def sample_and_device(options: argparse.Namespace, path: str, count: int) -> tuple[Any, torch.device]:
    text, device = Text(path), device_of(options)
    return module_needing_transformers("language").Sample(text, options.windows or count, options.window_length), device

"""Finding a checkpoint: a folder here, or a name on the Hugging Face Hub."""

import contextlib
import os
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from ..checkpoint.reading import CONFIG_FILE
from ..checkpoint.shards import SINGLE_FILE

COMPANIONS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.spm", "*.codes", "LICENSE*", "NOTICE*")
"""The files besides weights that make up a model: configs, tokenizers, chat templates and licences."""


def local_folder(folder_or_name: str | os.PathLike[str], subfolder: str = "", **hub_options: Any) -> Path:
    if (path := Path(folder_or_name).expanduser()).is_dir():
        return path / subfolder
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the model's folder")
    wanted = [str(PurePosixPath(subfolder, name)) for name in (*COMPANIONS, SINGLE_FILE, "model*-of-*.safetensors")]
    try:
        return Path(
            huggingface_hub.snapshot_download(str(folder_or_name), allow_patterns=wanted, **hub_options), subfolder
        )
    except (OSError, ValueError) as error:
        # Offline, the Hub's client refuses a cached model that lacks any of those files, such as its licence.
        with contextlib.suppress(ValueError):
            place = {key: hub_options.get(key) for key in ("revision", "cache_dir")}
            if isinstance(
                cached := huggingface_hub.try_to_load_from_cache(str(folder_or_name), CONFIG_FILE, **place), str
            ):
                return Path(cached).parent / subfolder
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{folder_or_name} is not a folder, and could not be fetched from the Hub: {cause}"
        ) from None

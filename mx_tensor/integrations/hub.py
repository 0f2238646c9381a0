"""Finding a checkpoint: a folder here, or a name on the Hugging Face Hub."""

import contextlib
import glob
import os
import warnings
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from ..checkpoint.companions import CONFIGS, unwanted
from ..checkpoint.diffusers_folders import (
    PIPELINE_CONFIG,
    DiffusersFolder,
    Weights,
    components_of,
    is_diffusers,
    stem_of,
    weights_in,
)
from ..checkpoint.files.paths import expanded
from ..checkpoint.files.shards import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG_FILE, SINGLE_FILE, index_of, read_index


def local_folder(folder_or_name: str | os.PathLike[str], subfolder: str = "", **hub_options: Any) -> Path:
    """From the Hub, it fetches the weights, the configs and the tokenizer."""
    if (path := expanded(folder_or_name)).is_dir():
        return path / subfolder
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the model's folder")
    name, wanted = os.fspath(folder_or_name), [*CONFIGS, SINGLE_FILE, ADAPTER_FILE]

    def fetch(patterns: list[str]) -> Path:
        within = [str(PurePosixPath(glob.escape(subfolder), pattern)) for pattern in patterns]
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=within, **hub_options), subfolder)
        except Exception as error:  # Each of the client's transports has errors of its own.
            # Offline, the client refuses a cached model that lacks any of those files, such as its licence.
            if hub_options.get("force_download") or (cached := _cached(name, subfolder, hub_options)) is None:
                raise FileNotFoundError(
                    f"{name} is not a folder, and could not be fetched from the Hub: {_cause(error)}"
                ) from error
            if not _is_offline(error):
                warnings.warn(f"using the cached files of {name}, since a fetch failed: {_cause(error)}", stacklevel=2)
            return cached

    folder = fetch(wanted)
    if is_diffusers(folder):
        return _with_components(folder, fetch)
    # Whether a single file is one shard of several, only the index tells.
    shards = {glob.escape(file.relative_to(folder).as_posix()) for file in (index_of(folder) or {}).values()}
    return fetch([*wanted, *sorted(shards)]) if shards else folder


def _with_components(folder: Path, fetch: Callable[[list[str]], Path]) -> Path:
    """A diffusers repository often has its weights several times over. This takes one kind for each model."""
    models = {name: stem for name in components_of(folder) if (stem := stem_of(folder / name))}

    def within(name: str, file: str) -> str:
        return str(PurePosixPath(glob.escape(name), file))

    plain = ["*.md"]
    for name, stem in models.items():
        is_sharded = (folder / name / (index := Weights(stem).index_file)).is_file()
        files = read_index(folder / name, index).values() if is_sharded else [folder / name / Weights(stem).file()]
        plain += {glob.escape(file.relative_to(folder).as_posix()) for file in files}
    folder = fetch(plain)
    lacking = [name for name, stem in models.items() if weights_in(folder / name) != Weights(stem)]
    if lacking:
        folder = fetch([within(name, f"{models[name]}*.safetensors") for name in lacking])
    # A pipeline's, which are only copied.
    pickled = [within(name, "*.bin") for name in lacking if name and not weights_in(folder / name)]
    return fetch(pickled) if pickled else folder


def whole_folder(name: str) -> Path:
    """Fetches the rest of a repository too, but not its weights in other formats."""
    if is_diffusers(folder := local_folder(name)):
        return folder
    try:
        huggingface_hub.snapshot_download(name, ignore_patterns=unwanted(folder))
    except Exception as error:
        if not _is_offline(error):
            raise OSError(f"could not fetch the files that go with {name}: {_cause(error)}") from error
        warnings.warn(f"only the cached files of {name} are carried over: {_cause(error)}", stacklevel=2)
    return folder


def _cached(name: str, subfolder: str, hub_options: dict[str, Any]) -> Path | None:
    """Only if all its weights are there."""
    place = {key: hub_options.get(key) for key in ("revision", "cache_dir")}
    for config, weights in ((CONFIG_FILE, SINGLE_FILE), (ADAPTER_CONFIG, ADAPTER_FILE), (PIPELINE_CONFIG, "")):
        with contextlib.suppress(OSError, ValueError):
            found = huggingface_hub.try_to_load_from_cache(name, str(PurePosixPath(subfolder, config)), **place)
            if isinstance(found, str):
                folder = Path(found).parent
                if is_diffusers(folder):
                    return DiffusersFolder(folder).path  # Opening it checks that no shard is missing.
                if all(file.is_file() for file in set((index_of(folder) or {"": folder / weights}).values())):
                    return folder
    return None


def _is_offline(error: Exception) -> bool:
    """The client's errors for a file that is not cached, and for offline mode, derive from these."""
    return isinstance(error, FileNotFoundError | ConnectionError)


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    deeper = "" if error.__cause__ is None else _cause(error.__cause__)
    return text if deeper in text else f"{text} ({deeper})"

"""Plans: configs by pattern, as JSON that people edit. docs/command-line.md specifies it."""

import dataclasses
import json
import os
import re
from collections import Counter
from typing import Any

from ..common.messages import printable
from ..numerics.formats import as_format
from ..workflow.config import MXInferenceConfig
from ..workflow.patterns import Configs, as_patterns
from ..workflow.sensitivity.sizes import DENSE
from .files.paths import expanded
from .files.staging import staged_file
from .writing import write_json

VERSION = 1
_MOST_BYTES = 2**26
_FIELDS = [field.name for field in dataclasses.fields(MXInferenceConfig)]
_EXAMPLE = '{"version": 1, "layers": {"*.down_proj": "mxfp6", "*": "mxfp4"}}'


def save_plan(config: Configs, path: str | os.PathLike[str]) -> None:
    """Writes an `MXInferenceConfig`, or a dict of them by pattern such as `propose` gives, as JSON to edit by hand.

    `load_plan` and `mx-tensor quantize --plan` read it. The file is replaced whole, or not at all.
    """
    layers = {pattern: _entry(each) for pattern, each in as_patterns(config).items()}
    # What follows "*" never counts, and load_plan would take it for a mistake.
    layers = dict(list(layers.items())[: [*layers, "*"].index("*") + 1])
    with staged_file(path) as staged:
        write_json(staged, {"version": VERSION, "layers": layers})


def _entry(config: object) -> str | dict[str, Any]:
    if config is None:
        return DENSE
    if not isinstance(config, MXInferenceConfig):
        raise TypeError(f"a plan says how to pack weights, so it takes MXInferenceConfig, not {type(config).__name__}")
    plain = MXInferenceConfig(weight=config.weight)
    changed = {name: value for name in _FIELDS if (value := getattr(config, name)) != getattr(plain, name)}
    return {"weight": config.weight} | changed if changed else str(config.weight)


def load_plan(path: str | os.PathLike[str]) -> dict[str, MXInferenceConfig | None]:
    """The configs by pattern in a plan's JSON file, in its order, for `quantize_` or `MXQuantizationConfig`."""
    plan = _parsed(path)
    if not isinstance(plan, dict) or "version" not in plan:
        raise ValueError(f"{path} is not a plan, which looks like {_EXAMPLE}")
    if (version := _tidied(plan["version"])) != VERSION:
        cure = "upgrade mx_tensor" if isinstance(version, int) and version > VERSION else f'write "version": {VERSION}'
        raise ValueError(f"{path} has version {version!r}, and this mx_tensor reads {VERSION}; {cure}")
    if unknown := [key for key in plan if key not in ("version", "layers")]:
        raise ValueError(f"{path} has the unknown key {unknown[0]!r}; a plan looks like {_EXAMPLE}")
    if not isinstance(layers := plan.get("layers"), dict) or not layers:
        raise ValueError(f"{path} gives no layers by pattern; a plan looks like {_EXAMPLE}")
    # As after a tool has sorted the keys.
    if "*" in list(layers)[:-1]:
        raise ValueError(f'in {path} the first match counts, so nothing after "*" would; move it to the end')
    configs = {}
    for pattern, entry in layers.items():
        try:
            configs[pattern] = _config(entry)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, at {pattern!r}: {error}") from None
    return configs


def _parsed(path: str | os.PathLike[str]) -> Any:
    try:
        with expanded(path).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise type(error)(f"cannot read the plan {path}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} is over {_MOST_BYTES >> 20} MiB, so it is not a plan")
    try:
        # From bytes, json itself takes a byte-order mark, UTF-16 and UTF-32.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = printable(error.doc.split("\n")[error.lineno - 1][max(error.colno - 40, 0) :][:80].strip())
        raise ValueError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}): `{line}`. It takes "
            "straight double quotes, a comma between entries but none after the last, and no comments"
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 or UTF-16; save the plan as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read the plan {path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """json would keep the last value, where the first match is meant to count."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"{repeated[0]!r} is there twice; remove one")
    return dict(pairs)


def format_or_dense(text: str) -> str:
    """The full name of a format, or DENSE."""
    try:
        return DENSE if text.strip().lower() == DENSE else as_format(text.strip()).value
    except ValueError as error:
        raise ValueError(f"{error}, or {DENSE} to leave a layer as it is") from None


def _config(entry: Any) -> MXInferenceConfig | None:
    if entry is None or (isinstance(entry, str) and format_or_dense(entry) == DENSE):
        return None
    fields = {"weight": entry} if isinstance(entry, str) else entry
    if not isinstance(fields, dict) or "weight" not in fields:
        raise ValueError(f'give a format, "{DENSE}", or an object with a "weight", not {json.dumps(entry)}')
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise ValueError(f"unknown field {unknown[0]!r}; use {', '.join(_FIELDS)}")
    return MXInferenceConfig(**{name: _tidied(value) for name, value in fields.items()})


def _tidied(value: Any) -> Any:
    """Without spaces around it, and as an int if it is a whole number, even in quotes or with a point."""
    if whole := re.fullmatch(r"([0-9]{1,9})(\.0*)?", str(value).strip()):
        return int(whole[1])
    return value.strip() if isinstance(value, str) else value

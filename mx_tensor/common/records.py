"""JSON records with `text` or `messages`: one after another, as in JSON Lines, or in an array."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .messages import some_of

_FIELDS = ("text", "messages", "tools")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    place: str
    """Names it in an error."""


class _Lines:
    """Gives the parser no more than a line at a time, so that `number` is where the parser is."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces, self.number = pieces, 1
        self.failure: BaseException | None = None
        """The parser wraps whatever is raised while it reads."""

    def __iter__(self) -> Iterator[bytes]:
        try:
            for piece in self._pieces:
                for line in io.StringIO(piece):
                    yield line.encode()
                    self.number += line.endswith("\n")
        except (ValueError, OSError, KeyboardInterrupt) as error:
            self.failure = error
            raise


def read_records(pieces: Iterable[str], path: str) -> Iterator[str | Chat]:
    """Takes no more of `pieces` than the records that are asked for."""
    for place, record in _parsed(pieces, path):
        if isinstance(record, str):
            yield record
        elif not isinstance(record, dict):
            raise ValueError(f'{place} is {_kind(record)}; give an object with "text" or "messages"')
        # A text beside messages is usually those, in the template of some other model.
        elif (messages := record.get("messages")) is not None:
            yield Chat(_checked(messages, place), record.get("tools"), place)
        elif "text" not in record:
            has = f"only {some_of(list(record))}" if record else "no field at all"
            raise ValueError(f'{place} has no "text" or "messages", but {has}; give each record one of the two')
        elif not isinstance(record["text"], str):
            raise ValueError(f'{place} has {_kind(record["text"])} as its "text"; give each record one string')
        else:
            yield record["text"]


def _parsed(pieces: Iterable[str], path: str) -> Iterator[tuple[str, Any]]:
    """Each after its place. Fields that we do not read are None, and are never held."""
    import json_stream
    from json_stream.base import StreamingJSONList

    lines, numbers, place, plain = _Lines(pieces), itertools.count(1), None, json_stream.to_standard_types
    try:
        for outer in json_stream.load_many(iter(lines)):
            for record in outer if isinstance(outer, StreamingJSONList) else [outer]:
                # The number too, since an array may be all on one line.
                place = f"record {next(numbers)}, at line {lines.number} of {path},"
                if isinstance(record, Mapping):
                    yield place, {key: plain(value) if key in _FIELDS else None for key, value in record.items()}
                else:
                    yield place, plain(record)
                place = None
    except (ValueError, OSError, RuntimeError) as error:
        if lines.failure is not None:
            raise lines.failure from None
        cause = str(error).partition(" at index ")[0]
        where = place or f"line {lines.number} of {path}"
        raise ValueError(f"{where} is not valid JSON ({cause}); correct or remove it") from None


def _checked(messages: Any, place: str) -> list[dict[str, Any]]:
    cure = 'give a list such as [{"role": "user", "content": "Hello"}]'
    if not (isinstance(messages, list) and messages):
        raise ValueError(f'{place} has {"nothing" if messages == [] else _kind(messages)} as its "messages"; {cure}')
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise ValueError(f'{place} has no "role" in message {number}; {cure}')
        content = message.get("content")
        # A template that expects a string would print the list's brackets.
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            message["content"] = "".join(part["text"] for part in content)
        elif content is None and message.get("tool_calls"):
            message["content"] = ""
        elif not isinstance(content, str):
            raise ValueError(f'{place} has a "content" that is not text in message {number}; {cure}')
    return messages


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "a number")

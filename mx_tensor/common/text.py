"""Text files, as people save them."""

import codecs
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from .records import Chat, read_records

MOST_BYTES = 2**30
_PIECE_BYTES = 2**16
# Any bytes are valid in some legacy code page, so a guess among those could misread a file in silence.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_NOT_TEXT = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Word", b"%PDF-": "PDF", b"PAR1": "Parquet", b"{\\rtf": "RTF"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Or else a line of it starts as a record does, and what is before that must not make prose of them all.
_LIKE_JSON = re.compile(r'\A\s*[{\["]|^\s*\{', re.MULTILINE)
_FIRST_RECORD = re.compile(r'(?:[\s\[,]|\{\})*(?=\{\s*"[^"\n]*"\s*:)|\s*\[[\s\[]*(?=")')


class Text:
    """A file or a pipe of prose or of JSON records, read only as far as it is used. Opening one checks its start.

    It has no byte-order marks or carriage returns, which would change the tokens.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        pieces = _decoded(path)
        self._unread: Iterator[str | Chat] = pieces
        self._read: list[str | Chat] = []
        self._has_records, size = False, _PIECE_BYTES // 8
        while not (start := self.start(size)).strip() and len(start) == size:
            size *= 2
        is_named_json = Path(path).suffix.lower() in _JSON_SUFFIXES and _LIKE_JSON.search(start)
        if is_named_json or _is_records(start, is_whole=len(start) < size):
            records = read_records(itertools.chain(map(str, self._read), pieces), str(path))
            self._unread = (record for record in records if isinstance(record, Chat) or record.strip())
            self._read, self._has_records = list(itertools.islice(self._unread, 1)), True
        if not (self._read and start.strip()):
            raise ValueError(f"{path} has no text; give a file with some")

    def start(self, characters: int, template: Callable[[Chat], str] | None = None) -> str:
        """Fewer only if that is the whole text. A blank line follows a record's text, and a chat ends by itself."""
        pieces, length, gap = [], 0, ""
        for item in self._items():
            if isinstance(item, str):
                pieces.append(gap + item)
            elif template is None:
                raise ValueError(f"{item.place} has messages, which are no text without a model's chat template")
            else:
                pieces.append(gap + template(item))
            length, gap = length + len(pieces[-1]), "\n\n" * (self._has_records and isinstance(item, str))
            if length >= characters:
                break
        return "".join(pieces)[:characters]

    def _items(self) -> Iterator[str | Chat]:
        yield from self._read
        for item in self._unread:
            self._read.append(item)
            yield item


def read_text(path: str | os.PathLike[str]) -> str:
    """The whole of a `Text`."""
    return Text(path).start(sys.maxsize)


def _bytes_of(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """The last piece is empty."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            while data := file.read(_PIECE_BYTES):
                yield data
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}; give a text file") from None
    yield b""


def _decoded(path: str | os.PathLike[str]) -> Iterator[str]:
    import chardet

    newlines, total = io.IncrementalNewlineDecoder(None, translate=True), 0
    for data in _bytes_of(path):
        if not total:
            if kind := next((kind for start, kind in _NOT_TEXT.items() if data.startswith(start)), None):
                raise ValueError(f"{path} is a {kind} file; save its text as UTF-8")
            # It names none for a text that is tiny, damaged, full of control codes, or starts as "GIF89a" does.
            found = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding=None)["encoding"]
            wide = (name for at, name in enumerate(("utf-16-be", "utf-16-le")) if data[at::2].count(0) > len(data) / 4)
            encoding = found or next(wide, "utf-8")
            decoder = codecs.getincrementaldecoder(encoding)()
        if (total := total + len(data)) > MOST_BYTES:
            raise ValueError(f"over 1 GiB of {path} would be used; ask for less of it")
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            at = total - len(error.object) + error.start
            raise ValueError(f"{path} is not UTF-8 or UTF-16 ({error.reason} at byte {at}); save it as UTF-8") from None
        if "\0" in text:
            raise ValueError(f"{path} is not text: it has NUL characters; save it as UTF-8")
        # U+0A00 is no character, but a line feed with its bytes swapped.
        if "\u0a00" in text and encoding.lower() in ("utf-16-le", "utf-16-be"):
            raise ValueError(f"{path} is UTF-16 with no mark, and its byte order is unclear; save it as UTF-8")
        # Files that were joined have a mark at the start of each.
        yield newlines.decode(text.replace("\ufeff", ""), final=not data)


def _is_records(start: str, is_whole: bool) -> bool:
    """Prose may open with a bracket or a bit of JSON too, but then it goes on as prose."""
    if (first := _FIRST_RECORD.match(start)) is None:
        return False
    try:
        end = json.JSONDecoder(strict=False).raw_decode(start, first.end())[1]
    except json.JSONDecodeError as error:
        # A record may be longer than what has been read, and be cut within a string, a number or an escape.
        return not is_whole and (error.msg.startswith("Unterminated") or error.pos > len(start) - 16)
    except RecursionError:
        return True
    return re.compile(r'[\s,\]]*($|[{\["])').match(start, end) is not None

"""Text files, as people save them."""

import codecs
import os
from pathlib import Path

MOST_BYTES = 2**30
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Word", b"%PDF-": "PDF", b"PAR1": "Parquet", b"{\\rtf": "RTF"}


def read_text(path: str | os.PathLike[str]) -> str:
    """Without a byte-order mark or carriage returns, which would change the tokens."""
    try:
        with Path(path).expanduser().open("rb") as file:
            # A pipe has no size.
            is_too_long = (
                os.fstat(file.fileno()).st_size > MOST_BYTES or len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES
            )
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}; give a text file") from None
    if is_too_long:
        raise ValueError(f"{path} is larger than 1 GiB; give a part of it, since only its start is used")
    if kind := next((kind for start, kind in _NOT_TEXT.items() if data.startswith(start)), None):
        raise ValueError(f"{path} is a {kind} file; save its text as UTF-8")
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 or UTF-16 ({error.reason} at byte {error.start}); save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: it has NUL characters; save it as UTF-8")
    # Files that were joined have a mark at the start of each.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} has no text; give a file with some")
    return text


def _encoding_of(data: bytes) -> str:
    if marked := next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None):
        return marked
    # In UTF-16 without a mark, spaces and Latin letters have a zero for their high byte.
    even, odd = (data[start : 2**16 : 2].count(0) for start in (0, 1))
    if len(data) % 2 == 0 and max(even, odd) > max(4 * min(even, odd), min(len(data), 2**16) / 50):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"

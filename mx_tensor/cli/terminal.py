"""Writing to the terminal."""

import re
import sys

# Control characters other than tabs and line feeds, and those that reorder text.
_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def write(text: str) -> None:
    """Text from a file or a model must neither steer the terminal nor fail in its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    plain = _STEERING.sub(lambda found: repr(found[0])[1:-1], text)
    print(plain.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)

"""Naming layers and tensors in a message, without filling the screen or steering the terminal."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """With control characters spelled out, as in a string literal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown(name: str) -> str:
    return printable(name) or "(the model)"


def some_of(names: list[str]) -> str:
    return ", ".join(map(shown, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")


def listed(names: Iterable[str]) -> str:
    """For names that have no order of their own."""
    return some_of(sorted(names))

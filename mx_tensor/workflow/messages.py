"""Naming layers and tensors in a message, without filling the screen."""

from collections.abc import Iterable


def some_of(names: list[str]) -> str:
    return ", ".join(name or "(the model)" for name in names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def listed(names: Iterable[str]) -> str:
    """For names that have no order of their own."""
    return some_of(sorted(names))

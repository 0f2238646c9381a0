"""The progress bar."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0


def progress(items: Sequence[Item], doing: str, unit: str = "layer") -> Iterable[Item]:
    """Shows only on a terminal, only once the work has proved long, and leaves nothing behind."""
    return tqdm(items, desc=doing, unit=unit, disable=None, delay=_QUIET_SECONDS, leave=False)

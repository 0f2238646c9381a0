"""The progress bar."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0


def progress(layers: Sequence[Item], doing: str) -> Iterable[Item]:
    """Shows only on a terminal, only once the work has proved long, and leaves nothing behind."""
    return tqdm(layers, desc=doing, unit="layer", disable=None, delay=_QUIET_SECONDS, leave=False)

"""Threads that generate stand still while one of them captures a graph.

During a capture, torch refuses random numbers to every other thread, and joining moves weights that they may read.
"""

import contextlib
import threading
from collections.abc import Iterator

PATIENCE = 5.0
"""Seconds. A thread may be stuck in its streamer, or in a decoding method that has no place to stop."""

_changed = threading.Condition()
_running: set[int] = set()
_capturing: set[int] = set()
_late: set[int] = set()
"""Threads that a capture has waited for in vain. None waits for them again until they have stopped."""


@contextlib.contextmanager
def running() -> Iterator[None]:
    thread = threading.get_ident()
    is_nested = thread in _running
    _resume()
    try:
        yield
    finally:
        if not is_nested:
            _pause()


def give_way() -> None:
    """For a running thread, between two steps."""
    if _capturing or _late:
        _resume()


@contextlib.contextmanager
def alone() -> Iterator[bool]:
    """For a running thread. Gives whether all the others stopped in time."""
    thread = threading.get_ident()
    try:
        with _changed:
            _resume()
            _capturing.add(thread)
            is_alone = not _late and _changed.wait_for(lambda: _running == {thread}, PATIENCE)
            _late.update(_running - {thread})
        yield is_alone
    finally:
        with _changed:
            _capturing.discard(thread)
            _changed.notify_all()


def _pause() -> None:
    with _changed:
        _running.discard(threading.get_ident())
        _late.discard(threading.get_ident())
        _changed.notify_all()


def _resume() -> None:
    with _changed:
        _pause()
        _changed.wait_for(lambda: not _capturing)
        _running.add(threading.get_ident())

"""Holding back the signals that ask a process to stop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")
# Windows has no SIGHUP.
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Gate:
    """Stands in front of the handlers of those signals. Only the main thread has any."""

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        found = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
        self._handlers: dict[int, Any] = {n: h for n, h in found.items() if h not in (None, signal.SIG_IGN)}
        self._held: dict[int, FrameType | None] = {}
        self._is_open = self._has_passed = False

    def interruptible(self, work: Callable[[], Result]) -> Result:
        """Lets signals through during `work`, and in none of the cleanup that follows it.

        Deferring only once the cleanup starts would be too late, since a signal can land just before that.
        """
        try:
            self._is_open = True
            while self._held:
                self._receive(*self._held.popitem())
            return work()
        finally:
            self._is_open = False

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_unwinding = self._has_passed and sys.exc_info()[1] is not None
        if not self._is_open or is_unwinding:
            self._held[number] = None
        elif callable(handler := self._handlers[number]):
            self._has_passed = True
            handler(number, frame)
        else:
            signal.signal(number, handler)
            signal.raise_signal(number)

    def _remove(self) -> None:
        for number in self._handlers:
            # A handler may have put another in its place.
            if signal.getsignal(number) == self._receive:
                signal.signal(number, self._handlers[number])


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[Gate]:
    """Ctrl-C, SIGTERM and SIGHUP take effect at the end, so that a change is not left half made."""
    gate = Gate()
    try:
        try:
            for number in gate._handlers:
                signal.signal(number, gate._receive)
            yield gate
        finally:
            gate._remove()
    finally:
        # Again, since the first handler to be put back may have raised before the second was.
        gate._remove()
        with contextlib.ExitStack() as signals:
            for number in gate._held:
                signals.callback(signal.raise_signal, number)

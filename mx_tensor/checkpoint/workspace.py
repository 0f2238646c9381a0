"""A hidden folder for files that are still being written."""

import contextlib
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

_ENDING = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def workspace_in(folder: Path) -> Iterator[Path]:
    """It is on the folder's disk, so a rename from it is atomic. Only SIGKILL leaves it behind."""
    workspace = folder / f".mx_tensor-{uuid.uuid4().hex[:12]}"
    with _unwinding_before_the_end():
        try:
            try:
                workspace.mkdir(0o700, parents=True)
                yield workspace
            finally:
                shutil.rmtree(workspace, ignore_errors=True)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)  # A signal may have cut that short.


@contextlib.contextmanager
def _unwinding_before_the_end() -> Iterator[None]:
    """These signals end a process without running any `finally`. One that is ignored or handled is left as it is."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        if not received:
            received.append(number)
            raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _ENDING if is_main and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, unwind)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])

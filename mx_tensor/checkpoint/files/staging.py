"""Writing files and folders aside and then moving them in, so that a failure leaves what was there before."""

import contextlib
import os
import shutil
import signal
import threading
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from ...common.interrupts import interrupts_deferred
from .paths import destination
from .shards import ADAPTER_CONFIG, INDEX_FILE, SINGLE_FILE, index_of, weight_files

_ENDING = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def _workspace_in(folder: Path) -> Iterator[Path]:
    """It is on the folder's disk, so a rename from it is atomic. Only SIGKILL leaves it behind."""
    workspace = folder / f".mx_tensor-{uuid.uuid4().hex[:12]}"
    with _unwinding_before_the_end():
        try:
            try:
                workspace.mkdir(0o700, parents=True)
                yield workspace
            except SafetensorError as error:
                raise OSError(f"could not write the checkpoint ({error}); is the disk full?") from None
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


@contextlib.contextmanager
def staged_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    if (target := destination(path)).is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file's name, such as {Path(path, SINGLE_FILE)}")
    with _workspace_in(target.parent) as workspace:
        yield workspace / target.name
        (workspace / target.name).replace(target)


@contextlib.contextmanager
def staged_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A new folder appears whole. In an old one, only the files that were written, and stale weights, are replaced."""
    target = destination(path)
    if (exists := target.exists()) and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file; give a folder's name")
    with _workspace_in(target if exists else target.parent) as workspace:
        staged = workspace / "new"
        staged.mkdir()
        yield staged
        if not exists:
            staged.rename(target)
            return
        written = {file.name for file in staged.iterdir()}
        with interrupts_deferred():
            _move_into(target, staged, workspace / "old")
    # It may be the only copy of a training run, so it stays.
    if written & {SINGLE_FILE, INDEX_FILE} and ADAPTER_CONFIG not in written and (target / ADAPTER_CONFIG).is_file():
        warnings.warn(
            f"{path} also holds an adapter, which a load will add to the new weights; if it is merged into them or "
            f"is another model's, move its {ADAPTER_CONFIG} away",
            stacklevel=2,
        )


def _move_into(folder: Path, staged: Path, aside: Path) -> None:
    """What is replaced is first put aside, so that it can be put back if a move fails."""
    new = {folder / file.relative_to(staged): file for file in staged.rglob("*") if file.is_file()}
    for target in new:
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder, where a file belongs; remove it, or write elsewhere")
        target.parent.mkdir(parents=True, exist_ok=True)
    # An adapter or a variant is written beside the weights, and does not replace them.
    entries = (folder / INDEX_FILE, folder / SINGLE_FILE)
    stale = _old_weights(folder) if any(entry in new for entry in entries) else set()
    old = [file for file in stale | new.keys() if file.is_file() or file.is_symlink()]
    # The old index goes first and the new one last, so that no reader finds a mixture of the two.
    moves = [(file, aside / str(n)) for n, file in enumerate(sorted(old, key=lambda file: file not in entries))]
    moves += [(new[target], target) for target in sorted(new, key=lambda file: file in entries)]
    aside.mkdir()
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def _old_weights(folder: Path) -> set[Path]:
    files = weight_files(folder)
    with contextlib.suppress(OSError, ValueError):  # A damaged checkpoint can be replaced too.
        named = set((index_of(folder) or {}).values())
        files |= {file for file in named if file.parent == folder and file.suffix == ".safetensors"}
    return files

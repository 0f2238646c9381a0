"""Paths as users give them. Every check and every write goes by what these return."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. Links stay, since a file in the Hub's cache has its config beside the link."""
    found = Path(os.path.expanduser(path))
    # Path drops the start of "./~", which must not be expanded when it is passed on.
    return found.absolute() if str(found).startswith("~") else found


def destination(path: str | os.PathLike[str]) -> Path:
    """Where a write would land, even by way of links, or of folders that do not exist."""
    return Path(os.path.realpath(expanded(path)))


def holds_any(folders: Iterable[Path], files: Iterable[Path]) -> bool:
    """Whether one of the files, or anything that it links to, lies directly in one of the folders."""
    holders = {step.parent for file in files for step in _link_by_link(file)}
    return not _identities(folders).isdisjoint(_identities(holders))


def _link_by_link(file: Path) -> Iterator[Path]:
    yield file
    while file.is_symlink() and file.exists():
        yield (file := file.parent / file.readlink())


def _identities(folders: Iterable[Path]) -> set[tuple[int, int]]:
    """Names do not tell: a folder may be mounted twice, or on a disk that ignores case."""
    return {(status.st_dev, status.st_ino) for status in (folder.stat() for folder in folders if folder.is_dir())}

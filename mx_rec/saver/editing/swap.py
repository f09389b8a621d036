"""Replaces the files of several checkpoints of one directory in one step.

A rename replaces only one file. So each file first becomes a symbolic link to its own old bytes, by
way of one shared link, `current`. Pointing that at the new files changes them all at once, and then
each becomes a plain file again. At any moment, any reader finds all of them old or all of them new.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import Iterator

from mx_rec import files
from mx_rec.saver.errors import CheckpointError
from mx_rec.saver.output import sync

# Not hidden, since a copy of the directory that left it out could have links that lead nowhere.
FOLDER = "mx-rec-edit"


class Swap:
    """New contents for some files of `directory`. Until `commit`, none of them changes."""

    def __init__(self, directory: files.AnyPath, work: Path) -> None:
        self.directory, self._work = directory, work
        self._ahead: list[str] = []
        self._together: list[str] = []

    def new(self, name: str, *, is_ahead: bool = False) -> Path:
        """A local path to write. A file that `is_ahead` suits the old files as well as the new."""
        (self._ahead if is_ahead else self._together).append(name)
        (self._work / "new").mkdir(parents=True, exist_ok=True)
        return self._work / "new" / name

    def commit(self) -> None:
        if isinstance(self.directory, Path):
            self._rename(self.directory)
            return
        for name in (*self._ahead, *self._together):
            with (self._work / "new" / name).open("rb") as source:
                with files.atomic_write(self.directory / name) as file:
                    shutil.copyfileobj(source, file)

    def _rename(self, directory: Path) -> None:
        new = self._work / "new"
        for name in (*self._ahead, *self._together):
            with contextlib.suppress(PermissionError):
                shutil.copymode(directory / name, new / name)
            sync(new / name)
        for name in self._ahead:
            os.replace(new / name, directory / name)
        sync(directory)
        if len(self._together) > 1 and self._link_to_old(directory):
            self._put_link(self._work / "current", "new")
            sync(self._work)
        for name in self._together:
            os.replace(new / name, directory / name)
        sync(directory)

    def _link_to_old(self, directory: Path) -> bool:
        """False on a file system that has no links."""
        old = self._work / "old"
        old.mkdir()
        try:
            os.symlink("old", self._work / "current")
            for name in self._together:
                os.link(os.path.realpath(directory / name), old / name)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV):
                raise
            return False
        for folder in (old, self._work / "new", self._work, directory):
            sync(folder)
        for name in self._together:
            self._put_link(directory / name, _link_for(name))
        sync(directory)
        return True

    def _put_link(self, path: Path, target: str) -> None:
        os.symlink(target, self._work / "link")
        os.replace(self._work / "link", path)


@contextlib.contextmanager
def swap_in(directory: files.AnyPath) -> Iterator[Swap]:
    """Keeps other edits out of a local directory, and first clears up after one that was killed."""
    if not isinstance(directory, Path):
        with tempfile.TemporaryDirectory(prefix="mx_rec-") as work:
            yield Swap(directory, Path(work))
        return
    with _locked(directory):
        _settle(directory)
        try:
            yield Swap(directory, directory / FOLDER)
        finally:
            _settle(directory)


def _link_for(name: str) -> str:
    return f"{FOLDER}/current/{name}"


def _settle(directory: Path) -> None:
    """Turns each of our links into the file that it leads to, which changes what no reader sees."""
    work = directory / FOLDER
    if not work.exists():
        return
    if not set(os.listdir(work)) <= {"new", "old", "current", "link"}:
        raise CheckpointError(f"An edit works in '{work}', which holds other files. Rename it.")
    for path in directory.iterdir():
        if path.is_symlink() and os.readlink(path) == _link_for(path.name):
            os.replace(os.path.realpath(path), path)
    sync(directory)
    shutil.rmtree(work)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"Another edit of '{directory}' is running. Wait for it."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield
    finally:
        os.close(descriptor)

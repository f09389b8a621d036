"""Output directories that appear whole or not at all, and progress reports."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Callable, Iterator, Sequence, Union

from tqdm import tqdm

from mx_rec import files
from mx_rec.files import AnyPath, RemotePath

PathLike = Union[str, "os.PathLike[str]"]
Advance = Callable[[int], object]  # Moves a progress bar on by a count.

# In a remote directory while its files arrive, since they cannot all appear at once.
INCOMPLETE = "mx-rec-incomplete"


@contextlib.contextmanager
def new_directory(
    path: PathLike, overwrite: bool, markers: Sequence[str], inputs: Sequence[PathLike]
) -> Iterator[Path]:
    """A hidden local directory to fill, which becomes `path` if the block ends well.

    `overwrite` replaces only a directory that holds one of `markers`, and so is output of
    the same kind. A mistyped path then costs nothing. On a remote path the markers arrive last.
    """
    target = files.path_of(path).resolve()
    for source in (files.path_of(source).resolve() for source in inputs):
        if target == source or target in source.parents:
            raise ValueError(f"The output '{path}' would replace the input '{source}'.")
    _check_free(target, overwrite, markers)
    if isinstance(target, RemotePath):
        with tempfile.TemporaryDirectory(prefix="mx_rec-") as folder:
            yield Path(folder)
            _upload(Path(folder), target, _check_free(target, overwrite, markers), markers)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    work = target.with_name(f".{target.name[:100]}.incomplete-{secrets.token_hex(4)}")
    work.mkdir()
    try:
        yield work
        for written in (*work.rglob("*"), work):
            sync(written)
        _put_in_place(work, target, _check_free(target, overwrite, markers))
    finally:
        shutil.rmtree(work, ignore_errors=True)


def is_vacant(path: AnyPath) -> bool:
    """Whether it is missing, empty, or what an interrupted upload left."""
    if not path.is_dir():
        return not path.exists()
    names = [entry.name for entry in path.iterdir()]
    return not names or INCOMPLETE in names


def check_complete(directory: AnyPath) -> None:
    if (directory / INCOMPLETE).exists():
        raise ValueError(
            f"'{directory}' is still being written, or its upload was interrupted. Wait for it, or "
            "write it again."
        )


def _check_free(target: AnyPath, overwrite: bool, markers: Sequence[str]) -> bool:
    """Whether there is something to replace."""
    if is_vacant(target):
        return False
    if not overwrite:
        raise FileExistsError(
            f"'{target}' exists. Choose another path, or ask to overwrite it (--overwrite)."
        )
    if not any((target / name).is_file() for name in markers):
        raise FileExistsError(
            f"'{target}' has no {markers[0]}, so it is not earlier output of this kind, and is not "
            "overwritten. Remove it yourself, or choose another path."
        )
    return True


def _put_in_place(work: Path, target: Path, replaces: bool) -> None:
    old = work.with_name(f"{work.name}-replaced")
    if replaces:
        target.rename(old)
    try:
        work.rename(target)
    except BaseException:
        if replaces:
            old.rename(target)
        raise
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def _upload(work: Path, target: RemotePath, replaces: bool, markers: Sequence[str]) -> None:
    """Earlier output stays until the store has all of the new, which then only has to be copied."""
    if not replaces:
        return _fill(target, work, markers)
    staged = target / f".incomplete-{secrets.token_hex(4)}"
    try:
        files.copy(work, staged)
    except BaseException:
        with contextlib.suppress(OSError):
            files.remove_tree(staged)
        raise
    _fill(target, staged, markers)
    files.remove_tree(staged)


def _fill(target: RemotePath, source: AnyPath, markers: Sequence[str]) -> None:
    def order(entry: AnyPath) -> tuple[bool, bool, bool]:
        """What readers look for first comes last."""
        return entry.name in markers, entry.name == "checkpoint", entry.suffix == ".index"

    target.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(target / INCOMPLETE):
        pass
    for entry in sorted(target.iterdir(), key=order, reverse=True):
        if entry.name != INCOMPLETE and entry != source:
            files.remove_tree(entry)
    entries: list[AnyPath] = list(source.iterdir())
    for new in sorted(entries, key=order):
        files.copy(new, target / new.name)
    (target / INCOMPLETE).unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def progress(is_wanted: bool, label: str, total: int, unit: str = " keys") -> Iterator[Advance]:
    """A bar that shows only if stderr is a terminal."""
    hidden = None if is_wanted else True
    with tqdm(
        desc=label, total=total, unit=unit, unit_scale=True, leave=False, disable=hidden
    ) as bar:
        yield bar.update

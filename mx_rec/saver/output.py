"""Output directories that appear whole or not at all, and progress reports."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Callable, Iterator, Sequence, Union

from tqdm import tqdm

PathLike = Union[str, "os.PathLike[str]"]
Advance = Callable[[int], object]  # Moves a progress bar on by a count.


def local_path(path: PathLike) -> Path:
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"Expected a path on a local or mounted file system, not {text!r}.")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def new_directory(
    path: PathLike, overwrite: bool, markers: Sequence[str], inputs: Sequence[PathLike]
) -> Iterator[Path]:
    """A hidden directory to fill, which becomes `path` if the block ends well.

    `overwrite` replaces only a directory that holds one of `markers`, and so is output of
    the same kind. A mistyped path then costs nothing.
    """
    target = local_path(path).resolve()
    for source in (local_path(source).resolve() for source in inputs):
        if target == source or target in source.parents:
            raise ValueError(f"The output '{path}' would replace the input '{source}'.")
    _check_free(target, overwrite, markers)
    target.parent.mkdir(parents=True, exist_ok=True)
    work = target.with_name(f".{target.name[:100]}.incomplete-{secrets.token_hex(4)}")
    work.mkdir()
    try:
        yield work
        for written in (*work.rglob("*"), work):
            _sync(written)
        _put_in_place(work, target, _check_free(target, overwrite, markers))
    finally:
        shutil.rmtree(work, ignore_errors=True)


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not os.listdir(path))


def _check_free(target: Path, overwrite: bool, markers: Sequence[str]) -> bool:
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
    _sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def _sync(path: Path) -> None:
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

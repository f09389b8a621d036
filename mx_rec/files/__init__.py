"""Files on a local disk, or anywhere that `tf.io.gfile` reaches. Only those import TensorFlow."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO, Iterator, TypeVar, Union, cast

from mx_rec.files import remote
from mx_rec.files.paths import RemotePath

AnyPath = Union[Path, RemotePath]
SomePath = TypeVar("SomePath", bound=AnyPath)
PathLike = Union[str, bytes, "os.PathLike[str]"]

_LOCAL = "file://"
_SCHEME = re.compile(r"[^/]*://")


def is_remote(path: PathLike) -> bool:
    text = os.fsdecode(path)
    return bool(_SCHEME.match(text)) and not text.startswith(_LOCAL)


def _plain(path: PathLike) -> str:
    text = os.fsdecode(path)
    return text[len(_LOCAL) :] if text.startswith(_LOCAL) else text


def expanded(path: PathLike) -> str:
    """With no `file://` or `~`."""
    return os.path.expanduser(_plain(path))


def path_of(path: PathLike) -> AnyPath:
    text = expanded(path)
    if not text:
        raise ValueError("Expected a path, not ''.")
    return RemotePath(text) if is_remote(text) else Path(text)


def absolute(path: PathLike) -> str:
    text = _plain(path)
    return str(RemotePath(text)) if is_remote(text) else os.path.abspath(text)


@contextlib.contextmanager
def atomic_write(path: AnyPath) -> Iterator[BinaryIO]:
    """A hidden file to fill, which replaces `path` if the block ends well."""
    if isinstance(path, RemotePath):
        with tempfile.TemporaryFile(prefix="mx_rec-") as spool:
            yield cast(BinaryIO, spool)
            spool.seek(0)
            remote.put(str(path), spool)
        return
    work = path.with_name(f".incomplete-{secrets.token_hex(8)}")
    try:
        with work.open("xb") as file:
            yield file
        work.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            work.unlink()


def copy(source: AnyPath, target: AnyPath) -> None:
    """Copies a file, which appears whole or not at all, or a directory with all that it holds."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for entry in source.iterdir():
            copy(entry, target / entry.name)
    elif isinstance(source, Path) and source.exists() and not source.is_file():
        raise OSError(f"Cannot copy '{source}': it is not a plain file. Remove it.")
    elif isinstance(source, RemotePath) and isinstance(target, RemotePath):
        remote.copy(str(source), str(target))
    elif isinstance(target, RemotePath):
        with source.open("rb") as original:
            remote.put(str(target), original)
    else:
        with source.open("rb") as original, atomic_write(target) as copied:
            shutil.copyfileobj(original, copied, remote.BLOCK_BYTES)


def remove_tree(path: AnyPath) -> None:
    """Removes a file, or a directory with all that it holds. It may be missing."""
    with contextlib.suppress(FileNotFoundError):
        if isinstance(path, Path):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        elif path.is_dir():
            for entry in path.iterdir():
                remove_tree(entry)
            path.rmdir()
        else:
            path.unlink()


@contextlib.contextmanager
def local_copy(path: AnyPath) -> Iterator[Path]:
    """`path` if it is local, or else a temporary copy of that file or directory, of the same name."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="mx_rec-") as folder:
        local = Path(folder, path.name or "root")
        copy(path, local)
        yield local

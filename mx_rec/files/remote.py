"""`tf.io.gfile`, made to behave alike on every file system. A failure is an `OSError`.

Its clients differ in ways that could lose data. Both S3 clients report a failed request for a
file's size as a missing file, and TensorFlow 1.15's reports a failed read as the end of the file.
`ram://` takes every start of a name for a directory.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import glob
import importlib
import importlib.util
import io
import os
import posixpath
import secrets
import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, Iterator, NamedTuple

from mx_rec.files import exiting, staging

BLOCK_BYTES = 4 * 2**20

_BLOCKS_AHEAD = 4
_ATTEMPTS = 3  # For failures that a client hides. It repeats the others itself.
_OBJECT_STORES = ("s3", "gs")  # A file appears only when it is closed, and then whole.
_REMEDY = "Check the path, the credentials and the connection, and try again."


class Status(NamedTuple):
    is_directory: bool
    st_size: int
    st_mtime: float


def split(path: str) -> tuple[str, str]:
    scheme, _, rest = path.partition("://")
    return scheme, rest


def _tensorflow() -> Any:
    return importlib.import_module("tensorflow")


def _is_first_s3_client(scheme: str) -> bool:
    return scheme == "s3" and _tensorflow().__version__.startswith("1.")


@functools.lru_cache(maxsize=None)
def load_client(scheme: str) -> None:
    """From 2.6, TensorFlow leaves S3 and HDFS to tensorflow-io, which registers them on import."""
    registered = getattr(_tensorflow().io.gfile, "get_registered_schemes", None)
    if registered and scheme not in registered() and importlib.util.find_spec("tensorflow_io"):
        importlib.import_module("tensorflow_io")
    version = getattr(sys.modules.get("tensorflow_io"), "__version__", "")
    if scheme == "s3" and version.startswith(("0.35.", "0.36.", "0.37.")):
        atexit.register(exiting.skip_static_destructors)


@contextlib.contextmanager
def _gfile(action: str, path: str) -> Iterator[Any]:
    if not path.isprintable():
        raise OSError(f"Cannot {action} {path!r}: a remote path must be printable text. Rename it.")
    scheme, tf = split(path)[0], _tensorflow()
    load_client(scheme)
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        kind, remedy = OSError, _REMEDY
        if isinstance(error, tf.errors.NotFoundError):
            kind = FileNotFoundError
        elif isinstance(error, tf.errors.UnimplementedError) and "scheme" in error.message:
            remedy = "Check the scheme. From TensorFlow 2.6, s3:// and hdfs:// need tensorflow-io."
        reason = error.message.strip().rstrip(".:") or type(error).__name__
        raise kind(f"Cannot {action} '{path}': {reason}. {remedy}") from None


def _reported_status(path: str) -> Status | None:
    scheme, rest = split(path)
    with contextlib.suppress(FileNotFoundError), _gfile("inspect", path) as gfile:
        found = gfile.stat(path if "/" in rest else f"{path}/")
        of_ram = (gfile.glob(_ram_pattern(path) + inside) for inside in ("", "/*", "/*/*"))
        if scheme == "ram" and found.is_directory and rest and not any(of_ram):
            return None
        return Status(found.is_directory, found.length, found.mtime_nsec / 1e9)
    return None


def _ram_pattern(path: str) -> str:
    return glob.escape(path).replace("\\", "\\\\")


def _reported_names(path: str) -> list[str] | None:
    scheme, rest = split(path)
    with contextlib.suppress(FileNotFoundError), _gfile("list", path) as gfile:
        if scheme != "ram":
            return sorted({name.rstrip("/") for name in gfile.listdir(f"{path}/")} - {""})
        if _reported_status(path) is not None:
            found = gfile.glob(f"{_ram_pattern(path)}/*" if rest else "ram://*")
            return sorted(map(posixpath.basename, found))
    return None


def _is_surely_missing(path: str) -> bool:
    """By the nearest directory that can be listed, since a listing does report its failure."""
    scheme, rest = split(path)
    while "/" in rest:
        rest, name = rest.rsplit("/", 1)
        if "/" not in rest and _is_first_s3_client(scheme):
            break  # It cannot list a bucket.
        names = _reported_names(f"{scheme}://{rest}")
        if names is not None:
            return name not in names
    return True


def status(path: str) -> Status | None:
    """None if nothing is there."""
    for _ in range(_ATTEMPTS):
        found = _reported_status(path)
        if found is not None or _is_surely_missing(path):
            return found
    raise OSError(f"Cannot inspect '{path}': it is listed, and requests for it fail. {_REMEDY}")


def existing(path: str) -> Status:
    found = status(path)
    if found is None:
        raise FileNotFoundError(f"'{path}' does not exist. {_REMEDY}")
    return found


def names_in(path: str) -> list[str]:
    """Sorted."""
    for _ in range(_ATTEMPTS):
        names = _reported_names(path)
        if names is not None:
            return names
        if not existing(path).is_directory:
            raise NotADirectoryError(f"'{path}' is not a directory. Check the path.")
    raise OSError(f"Cannot list '{path}': the requests fail. {_REMEDY}")


def make_directories(path: str) -> None:
    """An object store may have no directory until a file is in it."""
    scheme, rest = split(path)
    if "/" in rest and _is_first_s3_client(scheme):  # It would open this file with no `staging`.
        if _reported_status(path) is None:
            Writer(f"{path}/").close()
        return
    with _gfile("make the directory", path) as gfile:
        gfile.makedirs(path if "/" in rest else f"{path}/")


def remove_file(path: str) -> None:
    """It may be missing."""
    with contextlib.suppress(FileNotFoundError), _gfile("remove", path) as gfile:
        gfile.remove(path)


def remove_directory(path: str) -> None:
    """Does nothing unless it is empty."""
    if _reported_names(path) == []:
        with contextlib.suppress(FileNotFoundError), _gfile("remove", path) as gfile:
            (gfile.remove if split(path)[0] == "ram" else gfile.rmtree)(path)


class Writer:
    """Writes a file from front to back. Until `close` returns, any part of it may be there."""

    def __init__(self, path: str) -> None:
        self._path, scheme = path, split(path)[0]
        if scheme == "ram":  # It would append.
            remove_file(path)
        if _is_first_s3_client(scheme):
            self._file = staging.opened_alone(path, self._open)
        else:
            self._file = self._open()

    def _open(self) -> Any:
        with _gfile("create", self._path) as gfile:
            file = gfile.GFile(self._path, "wb")
            file.write(b"")
        return file

    def write(self, data: bytes) -> None:
        with _gfile("write", self._path):
            self._file.write(data)

    def close(self) -> None:
        with _gfile("write", self._path):
            self._file.close()


def put(path: str, source: IO[bytes]) -> None:
    """Makes or replaces a file, which is never seen in part."""
    is_direct = split(path)[0] in _OBJECT_STORES
    work = path if is_direct else f"{posixpath.dirname(path)}/.incomplete-{secrets.token_hex(8)}"
    try:
        writer = Writer(work)
        shutil.copyfileobj(source, writer, BLOCK_BYTES)  # type: ignore[misc, unused-ignore]
        writer.close()
        if not is_direct:
            with _gfile("replace", path) as gfile:
                gfile.rename(work, path, overwrite=True)
    except BaseException:
        if not is_direct:
            with contextlib.suppress(OSError):
                remove_file(work)
        raise


def copy(source: str, target: str) -> None:
    """As `put`. Within one object store the bytes stay there, unless its client is 1.15's."""
    scheme = split(source)[0]
    is_native = scheme in _OBJECT_STORES and not _is_first_s3_client(scheme)
    with Reader(source) as original:
        if not is_native or split(target)[0] != scheme or not original.size:
            return put(target, original)  # type: ignore[arg-type]
    if scheme == "s3":
        # tensorflow-io knows the size of a copy's parts only once it has opened a file to write.
        # This one is never closed, and so never sent.
        Writer(target)
    with _gfile(f"copy '{source}' to", target) as gfile:
        gfile.copy(source, target, overwrite=True)


class Reader(io.RawIOBase):
    """Reads a file in blocks, and fetches the next few while they are asked for in order."""

    def __init__(self, path: str) -> None:
        self._blocks: dict[int, Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(_BLOCKS_AHEAD)
        self._position, self._next_block = 0, 1
        found = existing(path)
        if found.is_directory:
            raise IsADirectoryError(f"Cannot open '{path}': it is a directory. Check the path.")
        self.name, self.size = path, found.st_size

    def _block(self, index: int) -> bytes:
        if index not in self._blocks or index == self._next_block:
            count = _BLOCKS_AHEAD if index == self._next_block else 1
            wanted = range(index, min(index + count, -(-self.size // BLOCK_BYTES)))
            blocks = {i: self._blocks[i] for i in wanted if i in self._blocks}
            for i in wanted:
                if i not in blocks:
                    blocks[i] = self._pool.submit(_fetch, self.name, i * BLOCK_BYTES, self.size)
            self._blocks, self._next_block = blocks, index + 1
        try:
            return self._blocks[index].result()
        except OSError:
            del self._blocks[index]
            raise

    def readinto(self, buffer: Any) -> int:
        """Fills `buffer`, unless the file ends."""
        view, done = memoryview(buffer).cast("B"), 0
        while done < len(view) and self._position < self.size:
            index, start = divmod(self._position, BLOCK_BYTES)
            part = memoryview(self._block(index))[start : start + len(view) - done]
            view[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek to before the start of '{self.name}'.")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._blocks = {}
        self._pool.shutdown(wait=False)
        super().close()


def _fetch(path: str, offset: int, size: int) -> bytes:
    count = min(BLOCK_BYTES, size - offset)
    for _ in range(_ATTEMPTS):
        with _gfile("read", path) as gfile, gfile.GFile(path, "rb") as file:
            with contextlib.suppress(_tensorflow().errors.OutOfRangeError):
                file.seek(offset)
                data: bytes = file.read(count)
                if len(data) == count:
                    return data
    raise OSError(f"Cannot read '{path}': the requests fail, or it has been replaced. {_REMEDY}")

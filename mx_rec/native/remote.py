"""What the engine calls for a path with a scheme. See ops/engine/base/remote.h."""

from __future__ import annotations

import atexit
import os
import shutil
import sys
import tempfile
from typing import Any

from mx_rec.files import absolute, leases, remote


def install(engine: Any) -> None:
    engine.install_remote(sys.modules[__name__])
    atexit.register(leases.release_all)
    atexit.register(engine.install_remote, None)


class _Input:
    def __init__(self, path: bytes) -> None:
        self._reader = remote.Reader(absolute(path))
        self.size, self.release = self._reader.size, self._reader.close

    def read_into(self, offset: int, buffer: memoryview) -> int:
        self._reader.seek(offset)
        return self._reader.readinto(buffer)


class _Output:
    """Nothing is there before the first bytes, so that the lease can come first."""

    def __init__(self, path: bytes) -> None:
        self._path, self.size = absolute(path), 0
        self._writer: remote.Writer | None = None
        self._lease: leases.Lease | None = None

    def lease(self) -> None:
        self._lease = self._lease or leases.Lease(self._path)

    def append(self, data: bytes) -> None:
        self._opened().write(data)
        self.size += len(data)

    def close(self) -> None:
        self._opened().close()

    def _opened(self) -> remote.Writer:
        self._writer = self._writer or remote.Writer(self._path)
        return self._writer

    def release(self) -> None:
        self._writer = None
        if self._lease is not None:
            self._lease.release()


open_to_read, create = _Input, _Output


def download(path: bytes) -> int:
    with remote.Reader(absolute(path)) as source, tempfile.TemporaryFile() as copied:
        try:
            shutil.copyfileobj(source, copied, remote.BLOCK_BYTES)
            copied.flush()
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(
                f"Cannot copy '{source.name}' into '{tempfile.gettempdir()}', to look its rows up: "
                f"{error.strerror}. Set TMPDIR to a directory with room for it."
            ) from None
        return os.dup(copied.fileno())


def is_directory(path: bytes) -> bool | None:
    found = remote.status(absolute(path))
    return None if found is None else found.is_directory


def names_in(path: bytes) -> list[bytes]:
    return sorted(map(os.fsencode, remote.names_in(absolute(path))))


def make_directories(path: bytes) -> None:
    remote.make_directories(absolute(path))


def copy(source: bytes, target: bytes) -> None:
    remote.copy(absolute(source), absolute(target))


def remove(path: bytes) -> None:
    (remote.remove_directory if is_directory(path) else remote.remove_file)(absolute(path))


def is_leased(path: bytes) -> bool:
    return leases.is_leased(absolute(path))

"""Leases, which tell a running save's remote files from those that a killed one left.

See docs/formats.md#lease.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time

from mx_rec.files import remote

SUFFIX = ".lock"
SECONDS = 15 * 60  # As far as S3 lets a client's clock be from its own.
RENEWAL_SECONDS = 60

_held: dict[str, Lease] = {}
os.register_at_fork(after_in_child=_held.clear)


class Lease:
    """On the file at `path`, which need not be there yet. It lasts until `release`."""

    def __init__(self, path: str) -> None:
        self._path = path + SUFFIX
        self._is_over, self._writing = threading.Event(), threading.RLock()
        _held[self._path] = self
        try:
            remote.Writer(self._path).close()
        except BaseException:
            del _held[self._path]
            raise
        threading.Thread(target=self._renew, name="mx_rec lease", daemon=True).start()

    def _renew(self) -> None:
        while not self._is_over.wait(RENEWAL_SECONDS):
            with self._writing, contextlib.suppress(OSError):
                if not self._is_over.is_set():
                    remote.Writer(self._path).close()

    def release(self) -> None:
        if _held.pop(self._path, None) is None:
            return
        self._is_over.set()
        with self._writing, contextlib.suppress(OSError):  # It then runs out.
            remote.remove_file(self._path)


def is_leased(path: str) -> bool:
    if path + SUFFIX in _held:
        return True
    found = remote.status(path + SUFFIX)
    return found is not None and time.time() - found.st_mtime < SECONDS


def release_all() -> None:
    for lease in list(_held.values()):
        lease.release()

"""Keeps a file that TensorFlow 1.15's S3 client writes from sharing its staging file.

That client collects a file's bytes in /tmp, under the name of the millisecond in which it was opened.
So two files that one host opens together get each other's bytes, with no error. It never uses the name
again, so taking the name away harms no file.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from typing import Callable, TypeVar

File = TypeVar("File")

_ATTEMPTS = 200
_LONGEST_PAUSE_MS = 50


def opened_alone(path: str, open_file: Callable[[], File]) -> File:
    """`open_file` must write nothing. What it gives is dropped unless its staging file is its own."""
    from mxrec_pybind import open_files  # Not through `mx_rec.native`, which imports this package.

    for attempt in range(_ATTEMPTS):
        start = _millisecond()
        _unlink_names(start, start)  # Or opening it would empty another's.
        file = open_file()
        found = open_files(_unlink_names(start, _millisecond()))
        if len({inode for inode, size in found if size == 0}) == len(found):
            return file
        del file
        time.sleep((1 + secrets.randbelow(min(2 + attempt, _LONGEST_PAUSE_MS))) / 1000)
    raise OSError(
        f"Cannot create '{path}': other files keep taking its place in /tmp, where TensorFlow 1.15 "
        "stages them. Write fewer files to S3 at a time on this host, or use TensorFlow 2."
    )


def _millisecond() -> int:
    return time.time_ns() // 10**6


def _unlink_names(first: int, last: int) -> list[str]:
    """Gives the names of those milliseconds. Whoever opens one of them from now on gets a new file."""
    names = []
    for millisecond in range(first, last + 1):
        second = time.strftime("%Y%m%dT%H%M%S", time.gmtime(millisecond // 1000))
        names.append(f"s3_filesystem_XXXXXX{second}{millisecond}")
        with contextlib.suppress(OSError):
            os.unlink(f"/tmp/{names[-1]}")
    return names

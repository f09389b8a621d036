"""What a disk can do with the page cache bypassed. It shares no code with the engine."""

from __future__ import annotations

import ctypes
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Iterator, Sequence

import numpy as np

_BLOCK_BYTES = 8 * 2**20
_PAGE_BYTES = 4096
_HUGE_PAGE_BYTES = 2 * 2**20
_SEQUENTIAL_DEPTHS = (1, 4)
_RANDOM_DEPTHS = (32, 128, 256)
# io_setup, io_destroy, io_submit and io_getevents.
_SYSTEM_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
_IOCB = np.dtype(
    {
        "names": ["descriptor", "buffer", "bytes", "offset"],
        "formats": ["u4", "u8", "u8", "i8"],
        "offsets": [20, 24, 32, 40],
        "itemsize": 64,
    }
)

Transfer = Callable[[int, np.ndarray, Iterator[int]], None]


def measure(directory: str, file_bytes: int, reads: int) -> dict[str, float]:
    """Bytes a second for `write`, `read` and `copy`, and 4 KiB reads a second for `random`.

    `copy` reads one file while it writes another. Each is the best of several queue depths.
    """
    blocks = max(file_bytes // _BLOCK_BYTES, 1)
    size = blocks * _BLOCK_BYTES
    source, target = _unnamed_file(directory), _unnamed_file(directory)
    try:
        rates = {"write": 0.0, "read": 0.0, "copy": 0.0}
        for depth in _SEQUENTIAL_DEPTHS:
            for name, jobs in (
                ("write", [(_write, source)]),
                ("read", [(_read, source)]),
                ("copy", [(_read, source), (_write, target)]),
            ):
                rates[name] = max(rates[name], size / _seconds(jobs, blocks, depth))
        rates["random"] = max(_random_rate(source, size, reads, depth) for depth in _RANDOM_DEPTHS)
        return rates
    finally:
        os.close(source)
        os.close(target)


def _unnamed_file(directory: str) -> int:
    path = os.path.join(directory, "disk_rates")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_DIRECT)
    os.unlink(path)
    return descriptor


def _buffer(size: int) -> np.ndarray:
    """Aligned, and large enough that NumPy asks for huge pages."""
    memory = np.empty(size + 2 * _HUGE_PAGE_BYTES, np.uint8)
    buffer = memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:size]
    buffer[:] = np.frombuffer(os.urandom(size), np.uint8)
    return buffer


def _seconds(jobs: Sequence[tuple[Transfer, int]], blocks: int, depth: int) -> float:
    """Runs the jobs at once, each on `depth` threads that take its blocks in order."""
    threads = []
    for transfer, descriptor in jobs:
        if transfer is _write:
            os.ftruncate(descriptor, 0)
        offsets = iter(range(0, blocks * _BLOCK_BYTES, _BLOCK_BYTES))
        threads += [(transfer, descriptor, _buffer(_BLOCK_BYTES), offsets) for _ in range(depth)]
    with ThreadPoolExecutor(len(threads)) as pool:
        start = time.perf_counter()
        for future in [pool.submit(*thread) for thread in threads]:
            future.result()
        return time.perf_counter() - start


def _write(descriptor: int, buffer: np.ndarray, offsets: Iterator[int]) -> None:
    for offset in offsets:
        os.pwrite(descriptor, buffer.data, offset)
    os.fdatasync(descriptor)


def _read(descriptor: int, buffer: np.ndarray, offsets: Iterator[int]) -> None:
    for offset in offsets:
        os.preadv(descriptor, [buffer.data], offset)


def _random_rate(descriptor: int, size: int, reads: int, depth: int) -> float:
    setup, destroy, submit, get_events = _SYSTEM_CALLS[platform.machine()]
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int) -> int:
        result = int(libc.syscall(*map(ctypes.c_long, arguments)))
        if result < 0:
            raise OSError(ctypes.get_errno(), "Asynchronous I/O failed")
        return result

    buffers = _buffer(depth * _PAGE_BYTES)
    requests = np.zeros(reads, _IOCB)
    requests["descriptor"] = descriptor
    requests["buffer"] = buffers.ctypes.data + np.arange(reads) % depth * _PAGE_BYTES
    requests["bytes"] = _PAGE_BYTES
    pages = np.random.RandomState(depth).randint(size // _PAGE_BYTES, size=reads)
    requests["offset"] = pages * _PAGE_BYTES
    pointers = requests.ctypes.data + np.arange(reads) * _IOCB.itemsize
    events, context = np.zeros((reads, 4), np.int64), np.zeros(1, np.int64)
    pointers_at, events_at = pointers.ctypes.data, events.ctypes.data

    call(setup, depth, context.ctypes.data)
    ring, sent, done = int(context[0]), 0, 0
    try:
        start = time.perf_counter()
        while done < reads:
            sent += call(submit, ring, min(done + depth, reads) - sent, pointers_at + 8 * sent)
            least = (sent - done + 3) // 4
            done += call(get_events, ring, least, sent - done, events_at + 32 * done, 0)
        seconds = time.perf_counter() - start
    finally:
        call(destroy, ring)
    if (events[:, 2] != _PAGE_BYTES).any():
        raise OSError("Some random reads failed.")
    return reads / seconds

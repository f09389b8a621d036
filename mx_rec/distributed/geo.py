"""The "geo" mode: each rank trains a copy of the table, and tells the others how its rows moved."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from mx_rec.distributed.job import Job
from mx_rec.distributed.keys import NO_TIME
from mx_rec.distributed.shards import Address, Shards
from mx_rec.distributed.wire import Message
from mx_rec.native import engine

_MOST_BATCHES = 8  # In a window, before they are merged.


class Touched(NamedTuple):
    keys: np.ndarray
    counts: np.ndarray  # Empty if the table keeps no history.
    rows: np.ndarray  # Before this rank changed them.
    found: np.ndarray


class _Window:
    """The keys that this rank has looked up since it last took in the others' changes."""

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.batches: list[Touched] = []
        self.time = NO_TIME

    def merge(self) -> Touched:
        keys, counts, rows, found = map(np.concatenate, zip(*self.batches))
        distinct, positions = engine.distinct(keys)
        # A key starts from the first row that it had.
        none = keys.size
        first = np.full(distinct.size, none)
        with_rows = np.flatnonzero(found)[::-1]
        first[positions[with_rows]] = with_rows
        if counts.size:
            counts = np.minimum(np.bincount(positions, counts), 2**31 - 1).astype(np.int32)
        merged = Touched(distinct, counts, rows[np.minimum(first, none - 1)], first != none)
        self.batches = [merged]
        return merged


class Differences:
    def __init__(self, job: Job) -> None:
        self._job, self._shards = job, job.part(Shards)
        self._lock = threading.RLock()
        self._windows: dict[Address, _Window] = {}
        self._arrived: list[Message] = []
        job.handle("differences", lambda message: self._arrived.append(message))

    def note(self, address: Address, touched: Touched, time: int, by_mean: bool) -> None:
        with self._lock:
            window = self._windows.setdefault(
                address, _Window(1 / self._job.size if by_mean else 1)
            )
            window.batches.append(touched)
            window.time = max(window.time, time)
            if len(window.batches) > _MOST_BATCHES:
                window.merge()

    def send(self) -> None:
        """Tells the others what has changed since the last call. A step may be running."""
        with self._lock:
            for address, window in list(self._windows.items()):
                handle = self._shards.handle_of(address)
                if handle is None:
                    del self._windows[address]
                    continue
                keys, counts, before, had_rows = window.merge()
                rows, found = engine.read_rows(handle, keys)
                moved = np.where((found & had_rows)[:, None], rows - before, np.float32(0))
                window.batches = [Touched(keys, np.zeros_like(counts), rows, found)]
                body = (address, window.time)
                self._job.tell_peers("differences", body, [keys, counts, moved * window.weight])
                if window.weight != 1:
                    own = [keys, np.zeros_like(counts), moved * (window.weight - 1)]
                    with self._job.lock:
                        self._arrived.append(Message(self._job.rank, "", body, own))

    def close_windows(self) -> None:
        """As `send`, between steps."""
        with self._lock:
            self.send()
            self._windows.clear()

    def take_in(self) -> None:
        """Applies what the others have sent. Between steps."""
        with self._lock:
            self.close_windows()
            with self._job.lock:
                arrived, self._arrived = self._arrived, []
            early = []
            for message in sorted(arrived, key=lambda message: message.sender):
                (address, time), (keys, counts, moved) = message.body, message.arrays
                handle = self._shards.handle_of(address)
                if handle is not None and engine.is_bound(handle):
                    self._add(handle, keys, counts, time, moved)
                elif handle is not None or self._shards.is_ahead(address):
                    early.append(message)
            with self._job.lock:
                self._arrived[:0] = early

    def _add(
        self, handle: int, keys: np.ndarray, counts: np.ndarray, time: int, moved: np.ndarray
    ) -> None:
        try:
            engine.add_to_rows(handle, keys, counts, time, moved)
        except engine.EngineError as error:
            cause = f"Rank {self._job.rank} could not take in another rank's rows. {error}"
            raise self._job.fail(cause) from error

"""The "geo" mode: each rank trains a copy of the table, and tells the others how its rows moved."""

from __future__ import annotations

import contextlib
import threading
from typing import NamedTuple

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.shards import Address, Replaced, ShardDirectory
from mx_rec.distributed.wire import Message
from mx_rec.native import engine

_MOST_BATCHES = 8  # In a window, before they are merged.


class Touched(NamedTuple):
    keys: np.ndarray
    counts: np.ndarray  # Empty if the table keeps no history.
    rows: np.ndarray  # Before this rank changed them.
    found: np.ndarray


class _Window:
    """The keys that this rank has looked up since it last applied the others' changes."""

    def __init__(self, weight: float, time: int) -> None:
        self.weight = weight
        self.batches: list[Touched] = []
        self.time = time
        self.strings = [np.empty(0, np.int64)]  # Packed. Those that are not sent yet.
        self.evicted = 0  # What the table had evicted to make room, at the last batch.

    def merge(self) -> Touched:
        keys, counts, rows, found = map(np.concatenate, zip(*self.batches))
        distinct, inverse = engine.distinct(keys)
        # A key starts from the first row that it had.
        none = keys.size
        first = np.full(distinct.size, none)
        with_rows = np.flatnonzero(found)[::-1]
        first[inverse[with_rows]] = with_rows
        if counts.size:
            counts = np.minimum(np.bincount(inverse, counts), 2**31 - 1).astype(np.int32)
        merged = Touched(distinct, counts, rows[np.minimum(first, none - 1)], first != none)
        self.batches = [merged]
        self.strings = [engine.distinct_strings(np.concatenate(self.strings))]
        return merged

    def forget_evicted(self, handle: int) -> None:
        """A key that leaves and comes back must not be compared with its old row."""
        evicted = dict(engine.stats_at(handle))["evicted_when_full"]
        if evicted != self.evicted and self.batches:
            merged = self.merge()
            is_held = engine.read_rows(handle, merged.keys)[1]
            self.batches = [Touched(*(c[is_held | ~merged.found] if c.size else c for c in merged))]
        self.evicted = evicted


class GeoDeltas:
    def __init__(self, comm: Communicator, shards: ShardDirectory) -> None:
        self._comm, self._shards = comm, shards
        self._lock = threading.RLock()
        self._windows: dict[Address, _Window] = {}
        self._arrived: list[Message] = []
        comm.on("deltas", lambda message: self._arrived.append(message))

    def record(
        self, address: Address, touched: Touched, strings: np.ndarray, time: int, by_mean: bool
    ) -> None:
        with self._lock:
            weight = 1 / self._comm.size if by_mean else 1
            window = self._windows.setdefault(address, _Window(weight, time))
            handle = self._shards.handle_of(address)
            if handle is not None:
                window.forget_evicted(handle)
            window.batches.append(touched)
            window.strings.append(strings)
            window.time = max(window.time, time)
            if len(window.batches) > _MOST_BATCHES:
                window.merge()

    def send(self) -> None:
        """Tells the others what has changed since the last call. A step may be running."""
        with self._lock:
            for address, window in list(self._windows.items()):
                try:
                    handle = self._shards.handle_of(address)
                except Replaced:
                    del self._windows[address]
                    continue
                keys, counts, before, had_rows = window.merge()
                rows, found = engine.read_rows(handle, keys)
                deltas = np.where((found & had_rows)[:, None], rows - before, np.float32(0))
                window.batches = [Touched(keys, np.zeros_like(counts), rows, found)]
                body = (address, window.time)
                (strings,) = window.strings
                window.strings = [strings[:0]]
                arrays = [keys, counts, deltas * window.weight, strings]
                self._comm.send_to_peers("deltas", body, arrays)
                if window.weight != 1:
                    own = [keys, np.zeros_like(counts), deltas * (window.weight - 1), strings]
                    with self._comm.lock:
                        self._arrived.append(Message(self._comm.rank, "", body, own))

    def close_windows(self) -> None:
        """As `send`, between steps."""
        with self._lock:
            self.send()
            self._windows.clear()

    def apply_received(self) -> None:
        """Applies what the others have sent. Between steps."""
        with self._lock:
            self.close_windows()
            with self._comm.lock:
                arrived, self._arrived = self._arrived, []
            early = []
            for message in sorted(arrived, key=lambda message: message.sender):
                (address, time), (keys, counts, deltas, strings) = message.body, message.arrays
                with contextlib.suppress(Replaced):
                    handle = self._shards.handle_of(address)
                    if handle is None or not engine.is_bound(handle):
                        early.append(message)
                    else:
                        engine.offer_strings(handle, strings)
                        self._add(handle, keys, counts, time, deltas)
            with self._comm.lock:
                self._arrived[:0] = early

    def _add(
        self, handle: int, keys: np.ndarray, counts: np.ndarray, time: int, deltas: np.ndarray
    ) -> None:
        try:
            engine.add_to_rows(handle, keys, counts, time, deltas)
        except engine.EngineError as error:
            cause = f"Rank {self._comm.rank} could not take in another rank's rows. {error}"
            raise self._comm.fail(cause) from error

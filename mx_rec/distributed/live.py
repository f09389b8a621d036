"""Operations on a table between its steps, over all its shards or copies.

Any rank may read alone, and the others answer from their service threads. All ranks make a change
together, since an owner may change its shard only between its own steps.
"""

from __future__ import annotations

import zlib
from typing import Any, Callable, Sequence

import numpy as np

from mx_rec.distributed import exchanges
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.exchanges import CollectiveKey, Column
from mx_rec.distributed.geo import GeoDeltas
from mx_rec.distributed.gradient_queue import GradientQueue
from mx_rec.distributed.rpc import Payload, Replying, Rpc
from mx_rec.distributed.shards import Shard, ShardDirectory
from mx_rec.distributed.waits import PeerError, Work
from mx_rec.distributed.wire import Message, bytes_of
from mx_rec.native import engine
from mx_rec.native.ops import NO_KEY


class LiveOperations:
    def __init__(
        self,
        comm: Communicator,
        rpc: Rpc,
        shards: ShardDirectory,
        gradient_queue: GradientQueue,
        geo: GeoDeltas,
    ) -> None:
        self._comm, self._rpc, self._shards = comm, rpc, shards
        self._gradient_queue, self._geo = gradient_queue, geo
        rpc.register("export", self._serve_export)
        rpc.register("top_k", self._serve_top_k)

    def export(self, shard: Shard, handle: int, as_strings: bool) -> Work:
        """Every shard's keys, in ascending order, and their rows."""
        parts = yield from self._ask_all("export", shard, handle, [])
        keys = np.concatenate([own for own, _, _ in parts])
        keys.sort(kind="stable")
        rows = np.empty((len(keys), parts[0][1].shape[1]), np.float32)
        strings = np.empty(len(keys) if as_strings else 0, object)
        for own, own_rows, own_strings in parts:
            places = np.searchsorted(keys, own)
            rows[places] = own_rows
            if as_strings:
                strings[places] = own_strings
        return [strings if as_strings else keys, rows]

    def top_k(
        self, shard: Shard, handle: int, as_strings: bool, queries: np.ndarray, k: np.ndarray
    ) -> Work:
        """The best of each shard's best, in the engine's order."""
        parts = yield from self._ask_all("top_k", shard, handle, [np.array(queries), np.array(k)])
        scores, keys = (np.concatenate([part[i] for part in parts], -1) for i in (0, 1))
        worse = np.where(np.isnan(scores), np.inf, -scores)
        order = np.lexsort((keys, worse, keys == NO_KEY))[..., : int(k)]
        if as_strings:
            keys = np.concatenate([strings.reshape(own.shape) for _, own, strings in parts], -1)
        return [np.take_along_axis(column, order, -1) for column in (scores, keys)]

    def _ask_all(self, kind: str, shard: Shard, handle: int, arrays: Sequence[np.ndarray]) -> Work:
        payload = Payload((shard.address(handle), self._shards.progress()), arrays)
        payloads = dict.fromkeys(range(self._comm.size), payload)
        replies = yield self._rpc.call(kind, f"{kind} of table '{shard.table}'", payloads)
        return [(*reply.arrays, np.array(reply.body, object)) for reply in replies]

    def _serve_export(self, request: Message) -> Replying:
        handle = yield from self._shards.resolve(*request.body)
        *arrays, strings = engine.export_rows(handle)
        return Payload(strings, arrays)

    def _serve_top_k(self, request: Message) -> Replying:
        handle = yield from self._shards.resolve(*request.body)
        queries, k = request.arrays
        *arrays, strings = engine.search_rows(handle, queries, int(k))
        return Payload(strings, arrays)

    def change(
        self,
        key: CollectiveKey,
        arguments: Sequence[np.ndarray],
        check: Callable[[], Any],
        apply: Callable[[], int],
    ) -> Work:
        """Calls `apply` on every rank, if all have these `arguments` and pass `check`.

        The gradients so far are applied first. Gives each rank's result, once all have theirs.
        """
        digest = 0
        for array in arguments:
            digest = zlib.crc32(bytes_of(array).data, digest)
        yield from self._gradient_queue.flush()
        self._geo.close_windows()
        digests = yield from self._on_all(key, lambda: digest)
        if len(set(digests)) > 1:
            other = next(rank for rank, each in enumerate(digests) if each != digests[0])
            raise ValueError(
                f"Ranks 0 and {other} have different arguments for {key.what}, so nothing was "
                "changed. Give every rank all the keys and rows: each keeps those that it holds."
            )
        self._geo.apply_received()
        yield from self._on_all(key, check)
        self._shards.writes_by_peers += 1
        return (yield from self._on_all(key, apply))

    def _on_all(self, key: CollectiveKey, action: Callable[[], int]) -> Work:
        """Each rank's result. If the engine refuses on one, every rank gets its error."""
        result, failure = 0, ""
        try:
            result = action()
        except engine.EngineError as error:
            failure = f"On rank {self._comm.rank}: {error}\n"
        text = np.frombuffer(failure.encode(), np.uint8)
        columns = [Column(np.array([result], np.int64)), Column(text)]
        gathered = yield exchanges.start(self._comm, key, columns)
        results, failures = gathered.arrays
        if failures.size:
            raise PeerError(failures.tobytes().decode().partition("\n")[0])
        return results.tolist()

"""The ops of the operations on a table that several ranks train."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from mx_rec.backends.base import Backend, TableShard
from mx_rec.compat import tf
from mx_rec.distributed import job, turns, waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.shards import Shard
from mx_rec.distributed.waits import Work
from mx_rec.embedding.live import LiveTable
from mx_rec.native import engine


class SharedLiveTable(LiveTable):
    """A device's cache needs no flush here: the host keeps a copy, to answer the other ranks."""

    def __init__(
        self, backend: Backend, shard: TableShard, is_split: bool, published: Callable[[], Shard]
    ) -> None:
        super().__init__(backend, shard)
        self._is_split, self._published = is_split, published
        self._live = job.current().live
        self._key_dtype = tf.string if self.gives_strings else tf.int64

    def _assign(self, keys: tf.Tensor, rows: tf.Tensor, strings: tf.Tensor) -> tf.Tensor:
        on_host = self.backend.cache_on_host

        def assign(handle: int, arrays: Sequence[np.ndarray], only_checks: bool) -> int:
            return engine.assign_rows(handle, *arrays, on_host, only_checks)

        # Only a key's owner reads its row, so those of a split table need not agree.
        return self._change("assign", [keys, rows, strings], 1 if self._is_split else 2, assign)

    def _remove(self, keys: tf.Tensor) -> tf.Tensor:
        def remove(handle: int, arrays: Sequence[np.ndarray], only_checks: bool) -> int:
            return 0 if only_checks else engine.remove_keys(handle, *arrays)

        return self._change("remove", [keys], 1, remove)

    def _change(
        self,
        name: str,
        inputs: Sequence[tf.Tensor],
        compared: int,
        act: Callable[[int, Sequence[np.ndarray], bool], int],
    ) -> tf.Tensor:
        """The first `compared` inputs must be the same on every rank."""
        live, is_split = self._live, self._is_split

        def work(key: CollectiveKey, handle: np.ndarray, *arrays: np.ndarray) -> Work:
            counts = yield from live.change(
                key,
                arrays[:compared],
                lambda: act(int(handle), arrays, True),
                lambda: act(int(handle), arrays, False),
            )
            return [np.int64(sum(counts) if is_split else max(counts))]

        return self._collective(name, work, [self.shard.handle, *inputs])

    def _collective(
        self, name: str, work: Callable[..., Work], inputs: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        key = waiting.unique_key(name, f"{name} of table '{self.shard.config.name}'")
        listener = job.current().runs.withdrawing(key, False)
        return waiting.op(lambda _, *arrays: work(key, *arrays), inputs, [tf.int64], listener)[0]

    def _export(self) -> list[tf.Tensor]:
        if not self._is_split:
            return super()._export()
        return self._ask(self._live.export, [], [self._key_dtype, tf.float32])

    def _top_k(self, queries: tf.Tensor, k: tf.Tensor) -> list[tf.Tensor]:
        if not self._is_split:
            return super()._top_k(queries, k)
        return self._ask(self._live.top_k, [queries, k], [tf.float32, self._key_dtype])

    def _ask(
        self, ask: Callable[..., Work], inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
    ) -> list[tf.Tensor]:
        published, as_strings = self._published, self.gives_strings

        def work(handle: np.ndarray, *arrays: np.ndarray) -> Work:
            return ask(published(), int(handle), as_strings, *arrays)

        return waiting.op(work, [self.shard.handle, *inputs], dtypes)


class KeyedLiveTable(SharedLiveTable):
    """Its changes take their turn among the exchanges of eager code and of functions."""

    def _collective(
        self, name: str, work: Callable[..., Work], inputs: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        shard = self._published()
        what = f"{name} of table '{shard.table}'"
        key = turns.key(f"{name} of {shard.table} (table {shard.graph})", what)
        return turns.op(lambda _, *arrays: work(key, *arrays), inputs, [tf.int64])[0]

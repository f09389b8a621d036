"""A Saver's ops on several ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Mapping, Sequence

import numpy as np

from mx_rec.compat import graphs, savers, tf
from mx_rec.distributed import waiting
from mx_rec.distributed.job import Job
from mx_rec.distributed.shards import Shard
from mx_rec.distributed.waits import Work
from mx_rec.native import engine, rank_ops
from mx_rec.native.library import as_bytes, shaped
from mx_rec.v1.saving import saving

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


class _Turn:
    """One Saver's turn to save, which it holds from its first table until its run ends."""

    def __init__(self, job: Job) -> None:
        self.saves = job.saves
        self.is_held = False
        self.listener = job.runs.listen(self._on_run_end)
        with tf.control_dependencies(None):
            self.sentinel = rank_ops.sentinel(self.listener.id, until_run_ends=True)

    def _on_run_end(self, run: int, was_consumed: bool) -> None:
        if self.is_held:
            self.is_held = False
            self.saves.unlock()


class ShardWriter(saving.Writer):
    def __init__(
        self, job: Job, shards: Mapping[str, Shard], drain: Callable[[], Work] | None
    ) -> None:
        """`shards` gains each table as it is lowered, which may be after a Saver is built."""
        self._job, self._shards, self._drain = job, shards, drain
        self._turns: dict[tf.Operation, _Turn] = {}

    def shards(self, table: Table, prefix: tf.Tensor) -> tf.Tensor:
        if table.config.read_only and not any(group.is_train for group in table.state.groups):
            return super().shards(table, prefix)
        if prefix.op not in self._turns:
            self._turns[prefix.op] = _Turn(self._job)
        turn = self._turns[prefix.op]

        def work(run: int, handle: np.ndarray, path: np.ndarray) -> Work:
            if self._shards and not turn.is_held:
                if self._drain is not None:
                    yield from self._drain()
                yield from turn.saves.lock()
                turn.is_held = True
            if table.config.ranks == 1:
                written = engine.write_shard(int(handle), path.tobytes(), engine.saves_in_full())
            else:
                shard = self._shards[table.table_name]
                written = yield from turn.saves.write(shard, int(handle), path.tobytes())
            return [np.frombuffer(written, np.uint8).copy()]

        inputs = [table.handle, as_bytes(prefix)]
        return shaped(waiting.op(work, inputs, [tf.uint8], turn.listener, turn.sentinel)[0], [None])

    def finish(self, prefix: tf.Tensor, manifests: Sequence[tf.Tensor]) -> tf.Operation:
        """A sharded Saver writes each device's variables apart. They too must wait for the turn."""
        finished = super().finish(prefix, manifests)
        stack: list[tf.Operation] = (
            [savers.last_save_op(prefix)] if prefix.op in self._turns else []
        )
        seen = set()
        while stack:
            op = stack.pop()
            if op.type == "SaveV2":
                graphs.add_control_input(op, manifests[0].op)
            elif op not in seen:
                seen.add(op)
                stack += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
        return finished

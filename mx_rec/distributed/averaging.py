"""Averages dense variables every few steps."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from mx_rec.backends import npu, placement, undoing
from mx_rec.compat import tf
from mx_rec.distributed import job as jobs
from mx_rec.distributed import reductions, waiting
from mx_rec.distributed.waits import Work
from mx_rec.native import engine, rank_ops
from mx_rec.native.library import shaped


class _Schedule:
    """Counts runs. A rank whose run is cut short withdraws from its next averaging and starts again.

    The others do the same, or else fail in that averaging, so all come to count from the same place.
    """

    def __init__(self, every: int) -> None:
        self._every, self._job = every, jobs.current()
        self._key = waiting.unique_key("average", "the averaging '{name}'")
        self._count, self._barriers = 0, 0
        self._is_averaging = False
        self.listener = self._job.runs.listen(self._on_run_end)

    def work(self, run: int, *arrays: np.ndarray) -> Work:
        if self._barriers != engine.barriers():
            self._count, self._barriers = 0, engine.barriers()
        self._count += 1
        if (self._count - 1) % self._every != 0:
            return np.bool_(False), np.empty(0, arrays[0].dtype)
        self._is_averaging = True
        vector = np.concatenate([np.ravel(array) for array in arrays])
        total = yield from reductions.reduce(self._job, self._key, vector, "sum")
        self._is_averaging = False
        return np.bool_(True), total / total.dtype.type(self._job.size)

    def _on_run_end(self, run: int, was_consumed: bool) -> None:
        runs = self._job.runs
        if was_consumed and run != runs.last_cut_short:
            return
        if not self._is_averaging:
            has_ended = run == runs.last_out_of_input or run != runs.last_with_input
            engine.withdraw(self._key.name, has_ended)
        self._count, self._is_averaging = 0, False


def after(applied: Any, variables: Sequence[tf.Variable], every: int) -> tf.Operation:
    """Runs `applied`, and then averages in its first run and each `every`-th after that."""

    def assign(vector: tf.Tensor) -> tf.Tensor:
        parts = tf.split(vector, [variable.shape.num_elements() for variable in variables])
        assigned = [
            tf.assign(v, tf.reshape(tf.cast(part, v.dtype.base_dtype), v.shape))
            for v, part in zip(variables, parts)
        ]
        with tf.control_dependencies(assigned):
            return tf.constant(True)

    is_wide = any(variable.dtype.base_dtype == tf.float64 for variable in variables)
    dtype, schedule = tf.float64 if is_wide else tf.float32, _Schedule(every)
    sentinel = rank_ops.sentinel(schedule.listener.id, until_run_ends=True)
    has_card = npu.installed() is not None
    with tf.control_dependencies([applied]):
        values = [
            tf.cast(undoing.current_value(v.op) if has_card else v.read_value(), dtype)
            for v in variables
        ]
    is_due, means = waiting.op(schedule.work, values, [tf.bool, dtype], schedule.listener, sentinel)
    is_due = shaped(is_due, [])
    if not has_card:
        return tf.group(tf.cond(is_due, lambda: assign(means), lambda: tf.constant(False)))
    # No cond may span the host and the card, so between averagings each keeps its own value.
    own = tf.concat([tf.reshape(value, [-1]) for value in values], 0)
    with npu.off_card():
        means = placement.padded(shaped(means, [None]), own.shape.num_elements(), 0)
    return tf.group(assign(tf.where_v2(is_due, means, own)))

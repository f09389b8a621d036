"""Ends a dataset on every rank where it ends on the first."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from mx_rec.compat import tf, threads
from mx_rec.distributed import job as jobs
from mx_rec.distributed.dataset_passes import PassId
from mx_rec.native import rank_ops


def of(dataset: tf.data.Dataset, stream: str) -> tf.data.Dataset:
    """Every rank must make the datasets of one `stream` in the same order, and read each as often."""
    job = jobs.current()
    passes, numbers = job.dataset_passes, itertools.count()
    passes.datasets[stream] += 1
    which = passes.datasets[stream]
    pass_ids: dict[int, PassId] = {}  # By the run that made the pass's sentinel.

    def on_freed(run: int, was_consumed: bool) -> None:
        if run in pass_ids:
            passes.leave(pass_ids.pop(run))

    listener = job.runs.listen(on_freed)

    def begin(sentinel: np.ndarray) -> np.ndarray:
        pass_ids[listener.runs.consume(sentinel)] = (stream, which, next(numbers))
        return sentinel

    def new_sentinel(_: tf.Tensor) -> tf.Tensor:
        sentinel = rank_ops.sentinel(listener.id)
        # A copy, since Python could keep its input alive.
        begun = tf.numpy_function(begin, [tf.gather(sentinel, [0, 1])], tf.int64)
        with tf.control_dependencies([begun]):
            return tf.identity(sentinel)

    def ask(sentinel: tf.Tensor, element: Any) -> tuple[tf.Tensor, Any]:
        answer = tf.numpy_function(
            lambda run: np.bool_(passes.all_have_next(pass_ids[int(run)])),
            [tf.gather(sentinel, 1)],
            tf.bool,
        )
        return tf.reshape(answer, []), element

    as_written = tf.autograph.experimental.do_not_convert()
    # The iterator holds the sentinel, and frees it when the input ends or the iterator is dropped.
    sentinels = tf.data.Dataset.range(1).map(as_written(new_sentinel))
    sentinels = sentinels.flat_map(
        as_written(lambda sentinel: tf.data.Dataset.from_tensors(sentinel).repeat())
    )
    asked = threads.map_inline(tf.data.Dataset.zip((sentinels, dataset)), ask)
    agreed = asked.apply(tf.data.experimental.take_while(as_written(lambda is_had, _: is_had)))
    return dataset.apply(lambda _: agreed.map(as_written(lambda _, element: element)))

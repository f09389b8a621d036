"""Ends a dataset on every rank where it ends on the first."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from mx_rec.compat import tf, threads
from mx_rec.distributed import job as jobs
from mx_rec.distributed.dataset_passes import PassId
from mx_rec.native import rank_ops


def of(dataset: tf.data.Dataset, stream: str, is_initialized: bool = False) -> tf.data.Dataset:
    """Every rank must make the datasets of one `stream` in the same order, and read each as often.

    With `is_initialized`, each run of an iterator's initializer makes one pass, even if nothing is
    read: a pipeline that starts by itself may have begun on only some ranks when it is restarted.
    """
    job = jobs.current()
    passes, numbers = job.dataset_passes, itertools.count()
    passes.datasets[stream] += 1
    which = passes.datasets[stream]
    pass_ids: dict[int, PassId] = {}  # By the run that made a sentinel of the pass.
    unfinished: set[PassId] = set()

    def on_freed(run: int, was_consumed: bool) -> None:
        if run in pass_ids and pass_ids[run] in unfinished:
            unfinished.remove(pass_ids[run])
            passes.leave(pass_ids[run])
        pass_ids.pop(run, None)

    listener = job.runs.listen(on_freed)

    def begin(sentinel: np.ndarray, *of_initializer: np.ndarray) -> np.ndarray:
        run = listener.runs.consume(sentinel)
        if of_initializer:
            pass_ids[run] = pass_ids[int(of_initializer[0])]
        else:
            pass_ids[run] = (stream, which, next(numbers))
            unfinished.add(pass_ids[run])
        return sentinel

    def new_sentinel(*of_initializer: tf.Tensor) -> tf.Tensor:
        sentinel = rank_ops.sentinel(listener.id)
        # Copies, since Python could keep its inputs alive.
        inputs = [tf.gather(sentinel, [0, 1]), *(tf.gather(each, 1) for each in of_initializer)]
        with tf.control_dependencies([tf.numpy_function(begin, inputs, tf.int64)]):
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
    if is_initialized:
        sentinels = tf.data.Dataset.from_tensors(new_sentinel())
        sentinels = sentinels.map(as_written(lambda outer: new_sentinel(outer)))
    else:
        sentinels = tf.data.Dataset.range(1).map(as_written(lambda _: new_sentinel()))
    sentinels = sentinels.flat_map(
        as_written(lambda sentinel: tf.data.Dataset.from_tensors(sentinel).repeat())
    )
    asked = threads.map_inline(tf.data.Dataset.zip((sentinels, dataset)), ask)
    agreed = asked.apply(tf.data.experimental.take_while(as_written(lambda is_had, _: is_had)))
    return dataset.apply(lambda _: agreed.map(as_written(lambda _, element: element)))

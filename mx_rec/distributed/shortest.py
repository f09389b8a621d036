"""Ends a dataset on every rank where it ends on the first.

A rank passes an element on once all have said that they have it. Prefetching ranks leave a pass at
different places, so this is no exchange: each says how far it has got, and when it will get no further.
"""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any, Tuple

import numpy as np

from mx_rec.compat import tf, threads
from mx_rec.distributed import job as jobs
from mx_rec.distributed.job import Job
from mx_rec.distributed.runs import Watcher
from mx_rec.distributed.waits import Until
from mx_rec.distributed.wire import Message

_Key = Tuple[str, int, int]  # The stream, which of its datasets, and which pass over that.


@dataclass
class _Pass:
    reached: collections.Counter[int] = field(default_factory=collections.Counter)  # By rank.
    left: set[int] = field(default_factory=set)


class _Passes:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._passes: dict[_Key, _Pass] = collections.defaultdict(_Pass)
        self.datasets: collections.Counter[str] = collections.Counter()  # By stream.
        job.handle("reached", self._on_reached)
        job.handle("left", lambda message: self._note_left(tuple(message.body), message.sender))

    def all_have_next(self, key: _Key) -> bool:
        job = self._job
        with job.lock:
            state = self._passes[key]
            state.reached[job.rank] += 1
            count = state.reached[job.rank]
            job.tell_peers("reached", key)

        def behind() -> set[int]:
            return {peer for peer in job.peers if state.reached[peer] < count}

        def missing() -> set[int]:
            return set() if behind() & (state.left | job.finished) else behind()

        what = f"element {count} of {key[0]}"
        job.wait(Until(what, missing, False, lambda: "Every rank must read that dataset."))
        with job.lock:
            return not behind()

    def leave(self, key: _Key) -> None:
        self._job.tell_peers("left", key)
        self._note_left(key, self._job.rank)

    def _on_reached(self, message: Message) -> None:
        self._passes[tuple(message.body)].reached[message.sender] += 1  # type: ignore[index]

    def _note_left(self, key: Any, rank: int) -> None:
        self._passes[key].left.add(rank)
        if len(self._passes[key].left) == self._job.size:
            del self._passes[key]


def of(dataset: tf.data.Dataset, stream: str) -> tf.data.Dataset:
    """Every rank must make the datasets of one `stream` in the same order, and read each as often."""
    job = jobs.current()
    passes, numbers = job.part(_Passes), itertools.count()
    passes.datasets[stream] += 1
    which = passes.datasets[stream]
    keys: dict[int, _Key] = {}  # By the run that made the pass's token.

    def on_freed(run: int, was_claimed: bool) -> None:
        if run in keys:
            passes.leave(keys.pop(run))

    watcher = Watcher(job, on_freed)

    def begin(token: np.ndarray) -> np.ndarray:
        keys[watcher.claim(token)] = (stream, which, next(numbers))
        return token

    def new_token(_: tf.Tensor) -> tf.Tensor:
        token = watcher.token()
        # A copy, since Python could keep its input alive.
        with tf.control_dependencies(
            [tf.numpy_function(begin, [tf.gather(token, [0, 1])], tf.int64)]
        ):
            return tf.identity(token)

    def ask(token: tf.Tensor, element: Any) -> tuple[tf.Tensor, Any]:
        answer = tf.numpy_function(
            lambda run: np.bool_(passes.all_have_next(keys[int(run)])),
            [tf.gather(token, 1)],
            tf.bool,
        )
        return tf.reshape(answer, []), element

    as_written = tf.autograph.experimental.do_not_convert()
    # The iterator holds the token, and frees it when the input ends or the iterator is dropped.
    tokens = tf.data.Dataset.range(1).map(as_written(new_token))
    tokens = tokens.flat_map(as_written(lambda token: tf.data.Dataset.from_tensors(token).repeat()))
    asked = threads.map_inline(tf.data.Dataset.zip((tokens, dataset)), ask)
    agreed = asked.apply(tf.data.experimental.take_while(as_written(lambda is_had, _: is_had)))
    return dataset.apply(lambda _: agreed.map(as_written(lambda _, element: element)))

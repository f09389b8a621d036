"""The first exchange of a step: keys go to their owners, with their counts and the time."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import Column, Exchanges, Purpose
from mx_rec.distributed.job import Job
from mx_rec.distributed.runs import Runs, withdrawing
from mx_rec.distributed.waiting import Work
from mx_rec.native.library import shaped

NO_TIME = -(2**63)


@dataclass(frozen=True, eq=False)
class Keys:
    keys: tf.Tensor
    counts: tf.Tensor | None
    times: tf.Tensor
    sizes: tf.Tensor | None  # For each rank. None sends every key to every rank.


def latest(times: np.ndarray) -> int:
    return int(times.max()) if times.size else NO_TIME


def exchange(
    job: Job,
    purpose: Purpose,
    outgoing: Sequence[Keys],
    from_iterator: bool,
    wishes: Sequence[threading.Event],
) -> tuple[list[Keys], tf.Tensor]:
    """What arrives for each of `outgoing`, and which of `wishes` any rank has set. It clears them."""
    runs, exchanges = job.part(Runs), job.part(Exchanges)
    layouts = [(each.counts is not None, each.sizes is not None) for each in outgoing]

    def work(run: int, *arrays: np.ndarray) -> Work:
        with job.lock:
            runs.steps_running += 1
            runs.last_with_input = run
        given, columns, times = iter(arrays), [], []
        for has_counts, has_sizes in layouts:
            sizes = next(given).tolist() if has_sizes else None
            columns += [Column(next(given), sizes) for _ in range(1 + has_counts)]
            times.append(latest(next(given)))
        gathered = yield exchanges.start(purpose, columns, (times, [w.is_set() for w in wishes]))
        for wish in wishes:
            wish.clear()
        arrived, outputs = iter(zip(gathered.arrays, gathered.sizes)), []
        for i, (has_counts, _) in enumerate(layouts):
            keys, sizes = next(arrived)
            time = np.array([max(note[0][i] for note in gathered.notes)], np.int64)
            counts = next(arrived)[0] if has_counts else np.empty(0, np.int32)
            outputs += [keys, counts, time, np.array(sizes, np.int32)]
        return [*outputs, np.array([note[1] for note in gathered.notes], bool).any(0)]

    def count_step(was_claimed: bool) -> None:
        runs.steps_done += 1
        runs.steps_running -= was_claimed

    inputs = [t for k in outgoing for t in (k.sizes, k.keys, k.counts, k.times) if t is not None]
    dtypes = [tf.int64, tf.int32, tf.int64, tf.int32] * len(outgoing) + [tf.bool]
    watcher = withdrawing(job, purpose, from_iterator, count_step)
    *outputs, wished = waiting.op(work, inputs, dtypes, watcher, watcher.token(until_run_ends=True))
    incoming = [
        Keys(*(shaped(tensor, [None]) for tensor in tensors))
        for tensors in zip(*[iter(outputs)] * 4)
    ]
    return incoming, shaped(wished, [len(wishes)])

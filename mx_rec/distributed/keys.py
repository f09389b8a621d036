"""The first exchange of a step: keys go to their owners, with their counts and the time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.job import Job
from mx_rec.distributed.runs import Runs, withdrawing
from mx_rec.native import engine, ops
from mx_rec.native.library import as_bytes, library, shaped

NO_TIME = -(2**63)


@dataclass(frozen=True, eq=False)
class Keys:
    keys: tf.Tensor
    counts: tf.Tensor | None
    times: tf.Tensor
    sizes: tf.Tensor | None  # For each rank. None sends every key to every rank.


def latest(times: np.ndarray) -> int:
    """The largest that is plausible beside the others, or NO_TIME."""
    return engine.time_of(times)


def exchange(
    job: Job,
    purpose: CollectiveKey,
    outgoing: Sequence[Keys],
    from_iterator: bool,
    wishes: Sequence[tf.Tensor],
) -> tuple[list[Keys], tf.Tensor]:
    """What arrives for each of `outgoing`, and which of `wishes` any rank has set."""
    runs = job.part(Runs)

    def begin_step(run: int) -> None:
        runs.steps_running += 1
        runs.last_with_input = run

    def end_step(was_claimed: bool) -> None:
        runs.steps_done += 1
        runs.steps_running -= was_claimed

    watcher = withdrawing(job, purpose, from_iterator, end_step)
    watcher.on_claimed = begin_step
    token, none = watcher.token(until_run_ends=True), ops.empty(tf.int32)
    sent = library.mx_rec_send_keys(
        as_bytes(purpose.name),
        token,
        tf.stack(list(wishes)) if wishes else ops.empty(tf.bool),
        [each.keys for each in outgoing],
        [none if each.counts is None else each.counts for each in outgoing],
        [none if each.sizes is None else each.sizes for each in outgoing],
        [each.times for each in outgoing],
    )
    dtypes = [tf.int64, tf.int32, tf.int64, tf.int32] * len(outgoing) + [tf.bool]
    *outputs, wished = waiting.received(sent, purpose, watcher, dtypes)
    incoming = [
        Keys(*(shaped(tensor, [None]) for tensor in tensors))
        for tensors in zip(*[iter(outputs)] * 4)
    ]
    return incoming, shaped(wished, [len(wishes)])

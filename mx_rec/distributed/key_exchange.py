"""The first exchange of a step: keys go to their owners, with their counts and the time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.job import Job
from mx_rec.distributed.runs import RunListener
from mx_rec.native import rank_ops
from mx_rec.native.library import shaped


@dataclass(frozen=True, eq=False)
class Keys:
    keys: tf.Tensor
    counts: tf.Tensor | None
    times: tf.Tensor
    sizes: tf.Tensor | None  # For each rank. None sends every key to every rank.


def exchange(
    job: Job,
    key: CollectiveKey,
    outgoing: Sequence[Keys],
    from_iterator: bool,
    votes: Sequence[tf.Tensor],
) -> tuple[list[Keys], tf.Tensor]:
    """What arrives for each of `outgoing`, and for each of the bool `votes` whether any rank set it."""
    return send(key, *step_sentinel(job, key, from_iterator), outgoing, votes)


def step_sentinel(
    job: Job, key: CollectiveKey, from_iterator: bool
) -> tuple[RunListener, tf.Tensor]:
    """For the exchange with which a run begins a step. A run that does not get to it withdraws."""
    runs = job.runs

    def begin_step(run: int) -> None:
        runs.steps_running += 1
        runs.last_with_input = run

    def end_step(was_consumed: bool) -> None:
        runs.steps_done += 1
        runs.steps_running -= was_consumed

    listener = runs.withdrawing(key, from_iterator, end_step)
    listener.on_consumed = begin_step
    return listener, rank_ops.sentinel(listener.id, until_run_ends=True)


def send(
    key: CollectiveKey,
    listener: RunListener,
    sentinel: tf.Tensor,
    outgoing: Sequence[Keys],
    votes: Sequence[tf.Tensor],
) -> tuple[list[Keys], tf.Tensor]:
    """As `exchange`, and does not count the run as a step."""
    request = rank_ops.send_keys(
        key.name,
        sentinel,
        votes,
        keys=[each.keys for each in outgoing],
        counts=[each.counts for each in outgoing],
        sizes=[each.sizes for each in outgoing],
        times=[each.times for each in outgoing],
    )
    dtypes = [tf.int64, tf.int32, tf.int64, tf.int32] * len(outgoing) + [tf.bool]
    *outputs, any_voted = waiting.received(request, key, listener, dtypes)
    incoming = [
        Keys(*(shaped(tensor, [None]) for tensor in tensors))
        for tensors in zip(*[iter(outputs)] * 4)
    ]
    return incoming, shaped(any_voted, [len(votes)])

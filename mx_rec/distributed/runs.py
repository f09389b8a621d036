"""Learns how each `Session.run` ended, with no hook, from the tokens that TensorFlow frees."""

from __future__ import annotations

import itertools
import weakref
from typing import Callable

import numpy as np

from mx_rec.compat import tf
from mx_rec.distributed.exchanges import CollectiveKey, Exchanges
from mx_rec.distributed.job import Job
from mx_rec.native import engine, rank_ops


class Runs:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.watchers: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()
        self.last_with_input: int | None = None  # The last run that got as far as sending keys.
        self.last_out_of_input: int | None = None  # The last that any rank's input ended.
        self.last_cut_short: int | None = None  # The last in which an exchange did not happen.
        self.steps_done = 0  # Key exchanges in the runs that have ended since the last barrier.
        self.steps_running = 0
        job.poll_with(self.catch_up)

    def catch_up(self) -> None:
        """Acts on the runs that have ended. A run's tokens are freed before it returns."""
        with self.job.lock:
            for run, number, is_claimed, is_freed in engine.take_token_events():
                watcher = self.watchers.get(number)
                if watcher is not None and is_freed:
                    watcher.on_freed(run, is_claimed)
                elif watcher is not None and watcher.on_claimed is not None:
                    watcher.on_claimed(run)
            engine.settle_token_events()


class Watcher:
    """Calls `on_freed(run, was_claimed)` for each run of its token, and before it `on_claimed(run)`.

    Both run with the job's lock.
    """

    def __init__(self, job: Job, on_freed: Callable[[int, bool], None]) -> None:
        self.on_freed = on_freed
        self.on_claimed: Callable[[int], None] | None = None
        self._runs = job.part(Runs)
        self._number = next(self._runs.numbers)
        self._runs.watchers[self._number] = self

    def token(self, until_run_ends: bool = False) -> tf.Tensor:
        """It has no input, so it is issued even in a run whose iterator has ended."""
        token = rank_ops.token(self._number)
        if not until_run_ends:
            return token
        # A TensorArray lives as long as the run.
        handle, flow = tf.raw_ops.TensorArrayV3(size=1, dtype=tf.int64)
        kept = tf.raw_ops.TensorArrayWriteV3(handle=handle, index=0, value=token, flow_in=flow)
        with tf.control_dependencies([kept]):
            # A copy, since Python shares an input's memory, and a traceback could keep it alive.
            return tf.gather(token, [0, 1])

    def claim(self, token: np.ndarray) -> int:
        """Notes that the token reached its op, and gives the number of the run."""
        engine.claim_token(int(token[0]))
        self.catch_up()
        return int(token[1])

    def catch_up(self) -> None:
        self._runs.catch_up()


def withdrawing(
    job: Job,
    purpose: CollectiveKey,
    is_input_end: bool | None = None,
    then: Callable[[bool], None] | None = None,
) -> Watcher:
    """Withdraws from an exchange in each run that has it and does not get to it.

    `is_input_end` is what the other ranks are told. By default it is so if the run sent no keys.
    `then` is told of each token whether it was claimed.
    """
    runs, exchanges = job.part(Runs), job.part(Exchanges)

    def on_freed(run: int, was_claimed: bool) -> None:
        if not was_claimed:
            has_ended = run != runs.last_with_input if is_input_end is None else is_input_end
            exchanges.withdraw(purpose, has_ended or run == runs.last_out_of_input)
            runs.last_cut_short = run
        if then is not None:
            then(was_claimed)

    return Watcher(job, on_freed)


def unique_purpose(
    name: str, what: str, comes_before: CollectiveKey | None = None
) -> CollectiveKey:
    """Named after its place in the default graph, which is the same on every rank."""
    unique = tf.get_default_graph().unique_name(name)
    return CollectiveKey(
        unique, what.format(name=unique), None if comes_before is None else comes_before.name
    )

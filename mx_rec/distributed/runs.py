"""Learns how each `Session.run` ended, with no hook.

A *sentinel* is a tensor that tells the engine when TensorFlow frees it. One that is freed before
its op has consumed it shows that the run ended early, while other ranks may be waiting for that op.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Callable

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.native import engine


@dataclass(eq=False)
class RunListener:
    """Hears of the sentinels from `rank_ops.sentinel(id)`, for as long as something holds it."""

    id: int
    runs: RunTracker
    on_freed: Callable[[int, bool], None]  # With the run, and whether the sentinel was consumed.
    on_consumed: Callable[[int], None] = lambda run: None


class RunTracker:
    def __init__(self, comm: Communicator) -> None:
        self._lock = comm.lock
        self._listeners: weakref.WeakValueDictionary[int, RunListener]
        self._listeners, self._ids = weakref.WeakValueDictionary(), itertools.count()
        self.last_with_input: int | None = None  # The last run that got as far as sending keys.
        self.last_out_of_input: int | None = None  # The last that any rank's input ended.
        self.last_cut_short: int | None = None  # The last in which an exchange did not happen.
        self.steps_done = 0  # Key exchanges in the runs that have ended since the last barrier.
        self.steps_running = 0
        comm.poll_with(self.catch_up)

    def listen(self, on_freed: Callable[[int, bool], None]) -> RunListener:
        """Its callbacks run with the communicator's lock."""
        listener = RunListener(next(self._ids), self, on_freed)
        self._listeners[listener.id] = listener
        return listener

    def withdrawing(
        self,
        key: CollectiveKey,
        is_input_end: bool | None = None,
        then: Callable[[bool], None] | None = None,
    ) -> RunListener:
        """Withdraws from an exchange in each run that has it and does not get to it.

        `is_input_end` is what the other ranks are told. By default it is so if the run sent no keys.
        `then` is told of each sentinel whether it was consumed.
        """

        def on_freed(run: int, was_consumed: bool) -> None:
            if not was_consumed:
                has_ended = run != self.last_with_input if is_input_end is None else is_input_end
                engine.withdraw(key.name, has_ended or run == self.last_out_of_input)
                self.last_cut_short = run
            if then is not None:
                then(was_consumed)

        return self.listen(on_freed)

    def consume(self, sentinel: np.ndarray) -> int:
        """Records that the sentinel reached its op, and gives the number of the run."""
        engine.consume_sentinel(int(sentinel[0]))
        self.catch_up()
        return int(sentinel[1])

    def catch_up(self) -> None:
        """Acts on the runs that have ended. A run's sentinels are freed before it returns."""
        with self._lock:
            for run, listener_id, is_consumed, is_freed in engine.take_sentinel_events():
                listener = self._listeners.get(listener_id)
                if listener is not None and is_freed:
                    listener.on_freed(run, is_consumed)
                elif listener is not None:
                    listener.on_consumed(run)
            engine.settle_sentinel_events()

"""Steps in the relaxed sync modes, where ranks run at their own speed.

An *epoch* is one pass over the input. The first rank to run out says at which step, and the others
end the epoch there, or at once if they are past it.
"""

from __future__ import annotations

from typing import Callable, Collection, NamedTuple

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.exchanges import InputEnded
from mx_rec.distributed.runs import RunListener, RunTracker
from mx_rec.distributed.waits import PeerError, Until, Work
from mx_rec.distributed.wire import Message
from mx_rec.native import engine


class Progress(NamedTuple):
    barriers: int
    epoch: int
    steps: int  # That have ended.


class StepClock:
    def __init__(self, comm: Communicator, runs: RunTracker) -> None:
        self._comm, self._runs = comm, runs
        self._progress = Progress(0, 0, 0)
        self._run: int | None = None
        self._ends: dict[tuple[int, int], tuple[int, int]] = {}  # By epoch: the step, and the rank.
        self._reached = [Progress(0, 0, -1)] * comm.size
        comm.on("ran out", self._on_ran_out)
        comm.on("step reached", self._on_reached)

    @property
    def progress(self) -> Progress:
        if self._progress.barriers != engine.barriers():
            return Progress(engine.barriers(), 0, 0)
        return self._progress

    def step_listener(self) -> RunListener:
        """For the op that calls `begin_step`. Its sentinel must last until the run ends."""
        return self._runs.listen(self._on_step_end)

    def input_listener(self, on_input_end: bool) -> RunListener:
        """For an op that needs the step's batch, and so does not run once the input has ended."""

        def on_freed(run: int, was_consumed: bool) -> None:
            if on_input_end and not was_consumed:
                self._runs.last_out_of_input = run

        return self._runs.listen(on_freed)

    def begin_step(self, run: int, every: int | None, flush: Callable[[], Work]) -> Work:
        """Before every `every`-th step all ranks flush, and wait for each other. Says if they did."""
        with self._comm.lock:
            if self._run is not None:
                raise PeerError("Two training steps ran at once. Run one at a time.")
            self._run, here = run, self.progress
            self.check_input()
        if every is None or here.steps % every != 0:
            return False
        yield from flush()
        self._comm.send_to_peers("step reached", here)

        def behind() -> Collection[int]:
            self.check_input()
            return [peer for peer in self._comm.peers if self._reached[peer] < here]

        yield Until(f"the barrier before training step {here.steps}", behind)
        return True

    def check_input(self) -> None:
        here = self.progress
        end = self._ends.get(here[:2])
        if end is not None and end[0] <= here.steps:
            raise InputEnded(f"rank {end[1]} ran out of input at step {end[0]}")

    def end_epoch(self) -> None:
        with self._comm.lock:
            here = self.progress
            if self._ends.get(here[:2], (here.steps + 1,))[0] > here.steps:
                self._comm.send_to_peers("ran out", here)
            self._ends = {epoch: end for epoch, end in self._ends.items() if epoch > here[:2]}
            self._progress = Progress(here.barriers, here.epoch + 1, 0)

    def _on_step_end(self, run: int, _: bool) -> None:
        if run != self._run:
            return
        self._run = None
        if run == self._runs.last_out_of_input:
            self.end_epoch()
        else:
            self._progress = self.progress._replace(steps=self.progress.steps + 1)

    def _on_ran_out(self, message: Message) -> None:
        there: Progress = message.body
        end = (there.steps, message.sender)
        self._ends[there[:2]] = min(self._ends.get(there[:2], end), end)

    def _on_reached(self, message: Message) -> None:
        self._reached[message.sender] = message.body

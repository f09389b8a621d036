"""Steps in the relaxed sync modes, where ranks keep their own pace.

A *round* is one pass over the input. The first rank to run out says at which step, and the others
end the round there, or at once if they are past it.
"""

from __future__ import annotations

from typing import Callable, Collection, NamedTuple

from mx_rec.distributed.exchanges import Exchanges, InputEnded
from mx_rec.distributed.job import Job
from mx_rec.distributed.runs import Runs, Watcher
from mx_rec.distributed.waiting import Work
from mx_rec.distributed.waits import PeerError, Until
from mx_rec.distributed.wire import Message


class Position(NamedTuple):
    barriers: int
    round: int
    steps: int  # That have ended.


class StepClock:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._runs, self._exchanges = job.part(Runs), job.part(Exchanges)
        self._position = Position(0, 0, 0)
        self._run: int | None = None
        self._ends: dict[tuple[int, int], tuple[int, int]] = {}  # By round: the step, and the rank.
        self._reached = [Position(0, 0, -1)] * job.size
        job.handle("ran out", self._on_ran_out)
        job.handle("reached", self._on_reached)

    @property
    def position(self) -> Position:
        if self._position.barriers != self._exchanges.barriers:
            return Position(self._exchanges.barriers, 0, 0)
        return self._position

    def step_watcher(self) -> Watcher:
        """For the op that calls `begin_step`. Its token must last until the run ends."""
        return Watcher(self._job, self._on_step_end)

    def input_watcher(self, on_input_end: bool) -> Watcher:
        """For an op that needs the step's batch, and so does not run once the input has ended."""

        def on_freed(run: int, was_claimed: bool) -> None:
            if on_input_end and not was_claimed:
                self._runs.last_out_of_input = run

        return Watcher(self._job, on_freed)

    def begin_step(self, run: int, every: int | None, flush: Callable[[], Work]) -> Work:
        """Before every `every`-th step all ranks flush, and wait for each other. Says if they did."""
        with self._job.lock:
            if self._run is not None:
                raise PeerError("Two training steps ran at once. Run one at a time.")
            self._run, here = run, self.position
            self.check_input()
        if every is None or here.steps % every != 0:
            return False
        yield from flush()
        self._job.tell_peers("reached", here)

        def behind() -> Collection[int]:
            self.check_input()
            return [peer for peer in self._job.peers if self._reached[peer] < here]

        yield Until(f"the barrier before training step {here.steps}", behind)
        return True

    def check_input(self) -> None:
        here = self.position
        end = self._ends.get(here[:2])
        if end is not None and end[0] <= here.steps:
            raise InputEnded(f"rank {end[1]} ran out of input at step {end[0]}")

    def end_round(self) -> None:
        with self._job.lock:
            here = self.position
            if self._ends.get(here[:2], (here.steps + 1,))[0] > here.steps:
                self._job.tell_peers("ran out", here)
            self._ends = {round_: end for round_, end in self._ends.items() if round_ > here[:2]}
            self._position = Position(here.barriers, here.round + 1, 0)

    def _on_step_end(self, run: int, _: bool) -> None:
        if run != self._run:
            return
        self._run = None
        if run == self._runs.last_out_of_input:
            self.end_round()
        else:
            self._position = self.position._replace(steps=self.position.steps + 1)

    def _on_ran_out(self, message: Message) -> None:
        there: Position = message.body
        end = (there.steps, message.sender)
        self._ends[there[:2]] = min(self._ends.get(there[:2], end), end)

    def _on_reached(self, message: Message) -> None:
        self._reached[message.sender] = message.body

"""Brings every gradient home: before a save, and at a barrier."""

from __future__ import annotations

from mx_rec.distributed import job as jobs
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import BARRIER, CollectiveKey, Exchanges
from mx_rec.distributed.geo import Differences
from mx_rec.distributed.gradient_queue import GradientQueue
from mx_rec.distributed.job import Job
from mx_rec.distributed.pace import StepClock
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.distributed.requests import Answering, Content, Requests
from mx_rec.distributed.runs import Runs
from mx_rec.distributed.waiting import Work
from mx_rec.distributed.wire import Message


class Drains:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._requests, self._pace = job.part(Requests), job.part(StepClock)
        self._requests.offer("flush", self._answer_flush)

    def drain(self) -> Work:
        """Waits until every rank has made as many steps as this one, and their gradients count."""
        what = "collecting the gradients for a save"
        yield self._requests.ask_all("flush", what, self._pace.position)
        self._take_in()

    def barrier(self) -> Work:
        job = self._job
        runs, exchanges = job.part(Runs), job.part(Exchanges)
        runs.catch_up()
        self._pace.end_round()
        queue, differences = job.part_if_made(GradientQueue), job.part_if_made(Differences)
        if queue is not None:
            yield from queue.flush()
        if differences is not None:
            differences.close_windows()
        yield exchanges.start(CollectiveKey(BARRIER, "a barrier"), [])
        with job.lock:
            exchanges.restart()
            runs.steps_done = 0
        self._take_in()

    def _take_in(self) -> None:
        differences = self._job.part_if_made(Differences)
        if differences is not None:
            differences.take_in()

    def _answer_flush(self, request: Message) -> Answering:
        job = self._job
        while self._pace.position < request.body and job.rank not in job.finished:
            yield "has made fewer steps"
        queue, differences = job.part_if_made(GradientQueue), job.part_if_made(Differences)
        added = 0 if queue is None else queue.added
        while queue is not None and queue.applied < added:
            yield "has gradients that are not applied yet"
        if differences is not None:
            differences.send()
        return Content()


def barrier() -> None:
    """Waits for every rank to call it, and for every gradient so far to be applied.

    A rank that is still training gets an `OutOfRangeError`, as if the input had ended.
    """
    if get_rank_size() > 1:
        waiting.complete(jobs.current().part(Drains).barrier())

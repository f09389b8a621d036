"""The "async" and "half_async" modes: owners serve rows, and apply gradients, as they are asked."""

from __future__ import annotations

import collections
import threading
from dataclasses import dataclass
from typing import Callable, Collection, Generator, NamedTuple, Sequence

import numpy as np

from mx_rec.distributed.job import Job
from mx_rec.distributed.pace import StepClock
from mx_rec.distributed.requests import Answering, Answers, Content, Requests
from mx_rec.distributed.shards import Address, Replaced, Shards
from mx_rec.distributed.waiting import Work
from mx_rec.distributed.waits import PeerError, Until
from mx_rec.distributed.wire import Message
from mx_rec.native import engine

# Other ranks wait for this one's answers in every step.
_LONGEST_PAUSE = 0.0005


class Wanted(NamedTuple):
    address: Address
    keys: np.ndarray  # Grouped by owner.
    counts: np.ndarray  # Empty if the table keeps no history.
    sizes: np.ndarray
    time: int


class Rule(NamedTuple):
    algorithm: int
    skip_non_finite: bool
    places: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Gradient:
    address: Address
    rule: Rule
    parameters: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    merges_by_mean: bool


class GradientQueue:
    """A thread takes all that is queued, merges it by key, sends it, and waits until it is applied."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._requests, self._shards = job.part(Requests), job.part(Shards)
        self._pace = job.part(StepClock)
        self._queued: list[Gradient] = []
        self._unapplied: collections.Counter[Address] = collections.Counter()
        self._in_flight: Answers | None = None
        self._has_work = threading.Event()
        self.added = self.applied = 0
        self._requests.offer("pull", self._answer_pull)
        self._requests.offer("push", self._answer_push)
        job.longest_pause = _LONGEST_PAUSE
        threading.Thread(target=self._send_forever, name="mx_rec-gradients", daemon=True).start()

    def pull(self, wanted: Sequence[Wanted]) -> Work:
        """Counts and admits the keys. Gives the rows of each, and then whether each was found."""
        bounds = [np.cumsum(each.sizes)[:-1] for each in wanted]
        columns = [np.split(a, at) for w, at in zip(wanted, bounds) for a in (w.keys, w.counts)]
        body = [(each.address, each.time) for each in wanted]
        contents = {rank: Content(body, own) for rank, own in enumerate(zip(*columns))}
        answers = self._requests.ask("pull", "a training lookup", contents)

        def missing() -> Collection[int]:
            if self._pace.position.steps == 0:
                self._pace.check_input()  # A rank that never trains never answers.
            return answers.missing()

        yield Until(answers.what, missing, needs_trainers=False, hint=answers.hint)
        return [np.concatenate(column) for column in zip(*(a.arrays for a in answers.result()))]

    def put(self, gradient: Gradient, queue_size: int) -> Work:
        yield self._until(
            "a full gradient queue", lambda: self._unapplied[gradient.address] < queue_size
        )
        with self._job.lock:
            self._queued.append(gradient)
            self._unapplied[gradient.address] += 1
            self.added += 1
        self._has_work.set()

    def flush(self) -> Work:
        """Ends once the owners have applied all that is queued now."""
        added = self.added
        yield self._until("emptying the gradient queue", lambda: self.applied >= added)

    def _until(self, what: str, is_over: Callable[[], bool]) -> Until:
        def missing() -> Collection[int]:
            absent = self._in_flight.absent if self._in_flight is not None else ()
            return () if is_over() else absent or [self._job.rank]

        return Until(what, missing, needs_trainers=False)

    def _send_forever(self) -> None:
        while True:
            self._has_work.wait()
            self._has_work.clear()
            try:
                self._send_queued()
            except Exception as error:
                self._job.fail(f"Rank {self._job.rank}'s gradients could not be applied. {error}")
                return

    def _send_queued(self) -> None:
        job = self._job
        with job.lock:
            taken, self._queued = self._queued, []
        if not taken:
            return
        alike: dict[object, list[Gradient]] = {}
        for gradient in taken:
            # One that will be skipped must not take the others with it.
            is_bad = gradient.rule.skip_non_finite and not np.isfinite(gradient.values).all()
            kind = gradient if is_bad else (gradient.address, gradient.rule)
            alike.setdefault(kind, []).append(gradient)
        body = [(each[-1].address, each[-1].rule, each[-1].parameters) for each in alike.values()]
        columns = [column for each in alike.values() for column in _merged(each, job.size)]
        contents = {rank: Content(body, own) for rank, own in enumerate(zip(*columns))}
        self._in_flight = self._requests.ask("push", "applying gradients", contents)
        job.wait(self._in_flight, eager=False)
        with job.lock:
            self._unapplied -= collections.Counter(gradient.address for gradient in taken)
            self.applied += len(taken)
            self._in_flight = None
            job.lock.notify_all()

    def _bound(self, address: Address) -> Generator[str, None, int]:
        handle = yield from self._shards.resolve(address)
        while not engine.is_bound(handle):
            if self._job.rank in self._job.finished:
                raise PeerError("it has finished the program, and never ran a training step.")
            yield f"has not run a training step of table '{address.table}'"
            yield from self._shards.resolve(address)
        self._shards.served_writes += 1
        return handle

    def _answer_pull(self, request: Message) -> Answering:
        values, found = [], []
        for (address, time), keys, counts in zip(request.body, *_pairs(request.arrays)):
            handle = yield from self._bound(address)
            rows, flags = engine.pull_rows(handle, keys, counts, time)
            values.append(rows)
            found.append(flags)
        return Content(None, values + found)

    def _answer_push(self, request: Message) -> Answering:
        for (address, rule, parameters), keys, sums in zip(request.body, *_pairs(request.arrays)):
            try:
                handle = yield from self._bound(address)
            except Replaced:
                continue  # The rows that it was computed for are gone too.
            algorithm, skips, places = rule
            engine.push_gradients(handle, algorithm, parameters, skips, places, keys, sums)
        return Content()


def _pairs(arrays: Sequence[np.ndarray]) -> tuple[Sequence[np.ndarray], Sequence[np.ndarray]]:
    return arrays[0::2], arrays[1::2]


def _merged(gradients: Sequence[Gradient], ranks: int) -> list[list[np.ndarray]]:
    """The distinct keys of each owner, and their gradients."""
    keys, positions = engine.distinct(np.concatenate([gradient.keys for gradient in gradients]))
    places, sizes = engine.order_by_owner(keys, ranks)
    grouped, positions = np.empty_like(keys), places[positions]
    grouped[places] = keys
    parts = [gradient.values for gradient in gradients]
    sums = engine.sum_at(positions, keys.size, parts, parts[0].shape[1])
    if gradients[0].merges_by_mean and len(gradients) > 1:
        sums /= np.bincount(positions, minlength=keys.size).astype(np.float32)[:, None]
    bounds = np.cumsum(sizes)[:-1]
    return [np.split(grouped, bounds), np.split(sums, bounds)]

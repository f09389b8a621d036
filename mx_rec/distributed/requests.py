"""Requests that a rank's service thread answers, whatever its trainer is doing."""

from __future__ import annotations

import collections
import itertools
import threading
import time
from typing import Any, Callable, Collection, Generator, Mapping, NamedTuple, Sequence

import numpy as np

from mx_rec.distributed.job import Job
from mx_rec.distributed.waits import PeerError, Wait
from mx_rec.distributed.wire import Message
from mx_rec.log import logger

_RETRY_SECONDS = 0.001


class Content(NamedTuple):
    body: Any = None
    arrays: Sequence[np.ndarray] = ()


# A service yields, with the reason, for as long as it cannot answer yet.
Answering = Generator[str, None, Content]
Service = Callable[[Message], Answering]


class Answers(Wait):
    needs_trainers = False

    def __init__(self, what: str, ranks: Collection[int]) -> None:
        self.what = what
        self.absent = set(ranks)
        self.contents: dict[int, Content] = {}
        self.delays: dict[int, str] = {}
        self.error: str | None = None

    def missing(self) -> Collection[int]:
        if self.error is not None and not self.absent:
            raise PeerError(self.error)
        return self.absent

    def hint(self) -> str:
        reasons = (f"Rank {r} {why}." for r, why in self.delays.items() if r in self.absent)
        return next(reasons, "It is dead, stopped or cut off.")

    def result(self) -> list[Content]:
        """In the order of the ranks."""
        return [self.contents[rank] for rank in sorted(self.contents)]


class Requests:
    """The service thread takes requests in order, except that it passes over those that must wait."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._numbers = itertools.count()
        self._asked: dict[int, Answers] = {}
        self._work: collections.deque[Generator[object, None, None]] = collections.deque()
        self._woken = threading.Event()
        job.handle("answer", self._on_answer)
        job.handle("delay", self._on_delay)
        threading.Thread(target=self._serve, name="mx_rec-service", daemon=True).start()

    def offer(self, kind: str, service: Service) -> None:
        def accept(message: Message) -> None:
            self._job.last_request[message.sender] = time.monotonic()
            self._add(self._answer(service, message))

        self._job.handle(kind, accept)

    def ask(self, kind: str, what: str, contents: Mapping[int, Content]) -> Answers:
        with self._job.lock:
            number, answers = next(self._numbers), Answers(what, contents)
            if contents:
                self._asked[number] = answers
            # This rank's own comes last, so the others need not wait for its turn at the core.
            for rank in sorted(contents, key=lambda rank: rank == self._job.rank):
                self._job.send(rank, kind, (number, contents[rank].body), contents[rank].arrays)
        return answers

    def ask_all(self, kind: str, what: str, body: Any = None) -> Answers:
        return self.ask(kind, what, dict.fromkeys(range(self._job.size), Content(body)))

    def later(self, task: Callable[[], None]) -> None:
        """Runs `task` on the service thread."""

        def work() -> Generator[object, None, None]:
            task()
            yield from ()

        self._add(work())

    def _add(self, work: Generator[object, None, None]) -> None:
        self._work.append(work)
        self._woken.set()

    def _answer(self, service: Service, message: Message) -> Generator[object, None, None]:
        job, (number, message.body) = self._job, message.body
        answering, told, since = service(message), None, time.monotonic()
        try:
            while job.failure is None:
                reason = next(answering)
                if reason != told and time.monotonic() - since > job.timeout_seconds / 4:
                    job.send(message.sender, "delay", (number, reason))
                    told = reason
                yield None
        except StopIteration as done:
            job.send(message.sender, "answer", (number, None, done.value.body), done.value.arrays)
        except Exception as error:
            job.send(message.sender, "answer", (number, f"On rank {job.rank}: {error}", None))

    def _serve(self) -> None:
        while True:
            self._woken.clear()
            for _ in range(len(self._work)):
                work = self._work.popleft()
                try:
                    next(work)
                    self._work.append(work)
                except StopIteration:
                    pass
                except Exception:
                    logger.exception("A task of rank %d's service thread failed.", self._job.rank)
                del work
            self._woken.wait(_RETRY_SECONDS if self._work else None)

    def _on_answer(self, message: Message) -> None:
        number, error, body = message.body
        answers = self._asked[number]
        answers.contents[message.sender] = Content(body, message.arrays)
        answers.error = answers.error or error
        answers.absent.remove(message.sender)
        if not answers.absent:
            del self._asked[number]

    def _on_delay(self, message: Message) -> None:
        number, reason = message.body
        self._asked[number].delays[message.sender] = reason

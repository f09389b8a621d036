"""Remote calls, which a rank's service thread answers, whatever its trainer is doing."""

from __future__ import annotations

import collections
import itertools
import threading
import time
from typing import Any, Callable, Collection, Generator, Mapping, NamedTuple, Sequence

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.waits import PeerError, Wait
from mx_rec.distributed.wire import Message
from mx_rec.log import logger
from mx_rec.native import engine

_RETRY_SECONDS = 0.001


class Payload(NamedTuple):
    body: Any = None
    arrays: Sequence[np.ndarray] = ()


# A service yields, with the reason, for as long as it cannot answer yet. Between two yields, no
# table is initialized or restored.
Replying = Generator[str, None, Payload]
Service = Callable[[Message], Replying]
Subscriber = Callable[[int, bytes], None]


class Replies(Wait):
    needs_trainers = False

    def __init__(self, what: str, ranks: Collection[int]) -> None:
        self.what = what
        self.absent = set(ranks)
        self.payloads: dict[int, Payload] = {}
        self.delays: dict[int, str] = {}
        self.error: str | None = None

    def missing(self) -> Collection[int]:
        if self.error is not None and not self.absent:
            raise PeerError(self.error)
        return self.absent

    def hint(self) -> str:
        reasons = (f"Rank {r} {why}." for r, why in self.delays.items() if r in self.absent)
        return next(reasons, "It is dead, stopped or cut off.")

    def result(self) -> list[Payload]:
        """In the order of the ranks."""
        return [self.payloads[rank] for rank in sorted(self.payloads)]


class Rpc:
    """The service thread takes requests in order, except that it passes over those that must wait."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._numbers = itertools.count()
        self._pending: dict[int, Replies] = {}
        self._work: collections.deque[Generator[object, None, None]] = collections.deque()
        self._woken = threading.Event()
        self.subscribers: list[tuple[str, Subscriber]] = []  # With their topics.
        comm.on("published", self._on_published)
        comm.on("reply", self._on_reply)
        comm.on("delay", self._on_delay)
        threading.Thread(target=self._serve, name="mx_rec-service", daemon=True).start()

    def register(self, kind: str, service: Service) -> None:
        def accept(message: Message) -> None:
            self._comm.last_request[message.sender] = time.monotonic()
            self._add(self._reply(service, message))

        self._comm.on(kind, accept)

    def call(self, kind: str, what: str, payloads: Mapping[int, Payload]) -> Replies:
        with self._comm.lock:
            number, replies = next(self._numbers), Replies(what, payloads)
            if payloads:
                self._pending[number] = replies
            # This rank's own comes last, so the others need not wait until it gets the core.
            for rank in sorted(payloads, key=lambda rank: rank == self._comm.rank):
                self._comm.send(rank, kind, (number, payloads[rank].body), payloads[rank].arrays)
        return replies

    def call_all(self, kind: str, what: str, body: Any = None) -> Replies:
        return self.call(kind, what, dict.fromkeys(range(self._comm.size), Payload(body)))

    def _on_published(self, message: Message) -> None:
        def notify(subscriber: Subscriber) -> Generator[object, None, None]:
            subscriber(message.sender, content)
            yield from ()

        topic, content = message.body
        for wanted, subscriber in list(self.subscribers):
            if wanted == topic:
                self._add(notify(subscriber))

    def _add(self, work: Generator[object, None, None]) -> None:
        self._work.append(work)
        self._woken.set()

    def _reply(self, service: Service, message: Message) -> Generator[object, None, None]:
        comm, (number, message.body) = self._comm, message.body
        replying, told, since = service(message), None, time.monotonic()
        try:
            while comm.failure is None:
                with engine.NoReplacements():
                    reason = next(replying)
                if reason != told and time.monotonic() - since > comm.timeout_seconds / 4:
                    comm.send(message.sender, "delay", (number, reason))
                    told = reason
                yield None
        except StopIteration as done:
            comm.send(message.sender, "reply", (number, None, done.value.body), done.value.arrays)
        except Exception as error:
            comm.send(message.sender, "reply", (number, f"On rank {comm.rank}: {error}", None))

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
                    logger.exception("A task of rank %d's service thread failed.", self._comm.rank)
                del work
            self._woken.wait(_RETRY_SECONDS if self._work else None)

    def _on_reply(self, message: Message) -> None:
        number, error, body = message.body
        replies = self._pending[number]
        replies.payloads[message.sender] = Payload(body, message.arrays)
        replies.error = replies.error or error
        replies.absent.remove(message.sender)
        if not replies.absent:
            del self._pending[number]

    def _on_delay(self, message: Message) -> None:
        number, reason = message.body
        self._pending[number].delays[message.sender] = reason

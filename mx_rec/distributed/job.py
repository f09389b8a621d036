"""This rank's communication thread, its view of the other ranks, and how the job ends."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
import time
from typing import Any, Callable, Sequence, TypeVar

import numpy as np

from mx_rec.distributed.waits import PeerError, Wait, named
from mx_rec.distributed.wire import Message, Wire
from mx_rec.log import logger
from mx_rec.native import engine

T = TypeVar("T")

# MPI has no wait that sleeps, so the thread polls: without a pause just after something happened
# that the trainer waits for, and otherwise with pauses of up to this long.
_EAGER_SECONDS = 0.002
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.002
# Each poll takes the core from the step. So when no letters come, as in plain training, the pause
# grows, to the quiet time over this.
_QUIET_FOR_PAUSE = 50
_CHORE_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # For the other ranks to report a failure, before the launcher kills them.


class Job:
    """Any thread may call any method. `lock` guards the state of the job and of its parts."""

    def __init__(self) -> None:
        self.wire = Wire(_timeout_seconds)
        self.rank, self.size = self.wire.rank, self.wire.size
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.lock = threading.Condition()
        self.failure: str | None = None
        self.finished: set[int] = set()  # Ranks whose programs have ended. They still answer.
        self.last_request = [0.0] * self.size  # When each rank last asked this one for something.
        self.letters_delivered = 0
        self.longest_pause = _LONGEST_PAUSE
        self._pid = os.getpid()
        self._silenced: set[int] = set()
        self._last_heard = [time.monotonic()] * self.size
        self._parts: dict[object, Any] = {}
        self._handlers: dict[str, Callable[[Message], None]] = {
            "alive": lambda message: None,
            "failed": lambda message: self._note_failure(message.body),
            "finished": lambda message: self.finished.add(message.sender),
            "silent": lambda message: self._silenced.add(message.sender),
        }
        self._unhandled: list[Message] = []
        self._pollers: list[Callable[[], None]] = []
        self._tasks: collections.deque[Callable[[], None]] = collections.deque()
        self._woken = threading.Event()
        self._waiters = 0
        self._is_stopping = False
        self._thread = threading.Thread(target=self._communicate, name="mx_rec-mpi", daemon=True)
        self._thread.start()

    @property
    def timeout_seconds(self) -> float:
        return _timeout_seconds

    @property
    def is_inherited(self) -> bool:
        """In a forked child, which is no rank and must keep off the parent's connections."""
        return os.getpid() != self._pid

    def part(self, make: Callable[[Job], T]) -> T:
        """State that another module keeps with the job, one for each class."""
        with self.lock:
            if make not in self._parts:
                self._parts[make] = make(self)
            return self._parts[make]

    def part_if_made(self, make: Callable[[Job], T]) -> T | None:
        return self._parts.get(make)

    def handle(self, kind: str, handler: Callable[[Message], None]) -> None:
        """`handler` is brief, and runs on the communication thread with the lock."""
        with self.lock:
            self._handlers[kind] = handler
            early = [message for message in self._unhandled if message.kind == kind]
            self._unhandled = [message for message in self._unhandled if message.kind != kind]
            self.soon(lambda: self._deliver(early))

    def poll_with(self, poller: Callable[[], None]) -> None:
        """`poller` runs like a handler, every few milliseconds."""
        self._pollers.append(poller)

    def soon(self, task: Callable[[], None]) -> None:
        """Runs `task` like a handler."""
        self._tasks.append(task)
        self._woken.set()

    def send(
        self,
        peer: int,
        kind: str,
        body: Any = None,
        arrays: Sequence[np.ndarray] = (),
    ) -> None:
        if peer == self.rank:
            self.soon(lambda: self._deliver([Message(peer, kind, body, list(arrays))]))
        elif self.rank not in self._silenced and not self.is_inherited:
            self.wire.send(peer, kind, body, arrays)
            self._woken.set()

    def tell_peers(self, kind: str, body: Any = None, arrays: Sequence[np.ndarray] = ()) -> None:
        for peer in self.peers:
            self.send(peer, kind, body, arrays)

    def fail(self, cause: str) -> PeerError:
        """Makes every wait on every rank raise, now and from now on."""
        with self.lock:
            if self.failure is None:
                self._note_failure(cause)
                self.tell_peers("failed", cause)
            return PeerError(self.failure)

    def wait(
        self, wait: Wait, since: float | None = None, until: float | None = None, eager: bool = True
    ) -> bool:
        """True once `wait` is over, and False at `until`. The timeout counts from `since`."""
        since = time.monotonic() if since is None else since
        with self.lock:
            self._waiters += eager
            self._woken.set()
            try:
                while not self._is_over(wait, since):
                    left = _CHORE_SECONDS if until is None else until - time.monotonic()
                    if left <= 0:
                        return False
                    self.lock.wait(left)
                return True
            finally:
                self._waiters -= eager

    def _is_over(self, wait: Wait, since: float) -> bool:
        if self.failure is not None:
            raise PeerError(self.failure)
        missing = wait.missing()
        if not missing:
            return True
        gone = self.finished.intersection(missing) if wait.needs_trainers else ()
        if gone:
            raise self.fail(
                f"Rank {self.rank} runs {wait.what} alone: {named(gone)} finished the program. Run "
                "training lookups and collectives on every rank; to only read a table, pass "
                "is_train=False."
            )
        # A rank that evaluates, saves or trains at its own pace is not stuck.
        active = min(self.last_request[rank] for rank in missing)
        if time.monotonic() - max(since, active) > _timeout_seconds:
            raise self.fail(
                f"Rank {self.rank} waited {_timeout_seconds:g} s for {named(missing)} in "
                f"{wait.what}. {wait.hint() or 'It is stuck, or does not run the same steps.'} If "
                "it is only slow, raise init's peer_timeout_seconds."
            )
        return False

    def _note_failure(self, cause: str) -> None:
        if self.failure is None:
            self.failure = cause
            engine.abandon_wire()
            logger.error("The job has failed, as rank %d sees it: %s", self.rank, cause)
            self.lock.notify_all()

    def _deliver(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._last_heard[message.sender] = time.monotonic()
            self._handlers.get(message.kind, self._unhandled.append)(message)

    def _communicate(self) -> None:
        last_event = last_beat = time.monotonic()
        while not self._is_stopping:
            self._woken.clear()
            try:
                happened = self._turn()
            except Exception as error:
                logger.exception("The communication thread of rank %d failed.", self.rank)
                self.fail(f"Rank {self.rank} could not communicate: {error!r}.")
                happened = False
            now = time.monotonic()
            if now - last_beat > _timeout_seconds / 4:
                last_beat = now
                self.tell_peers("alive")
            if happened:
                last_event = now
            elif self._waiters and now - last_event < _EAGER_SECONDS:
                os.sched_yield()
            elif self._waiters or engine.wire_is_busy():
                pause = max(_SHORTEST_PAUSE, (now - last_event) / 16)
                self._woken.wait(min(pause, self.longest_pause))
            else:
                pause = max(self.longest_pause, (now - last_event) / _QUIET_FOR_PAUSE)
                self._woken.wait(min(pause, _CHORE_SECONDS))

    def _turn(self) -> bool:
        with self.lock:
            happened = bool(self._tasks)
            while self._tasks:
                self._tasks.popleft()()
        # Without the lock, so that a rank that stops in mid-message cannot stop the timeouts.
        messages, exchanges_changed = self.wire.poll()
        with self.lock:
            self.letters_delivered += len(messages)
            self._deliver(messages)
            for poller in self._pollers:
                poller()
            if happened or messages or exchanges_changed:
                self.lock.notify_all()
        return happened or bool(messages) or (exchanges_changed and self._waiters > 0)

    def leave(self) -> None:
        """At exit. Answers the other ranks until all are done, or ends the job if it has failed."""
        with self.lock:
            for poller in self._pollers:
                poller()
            self.tell_peers("finished")
            self.finished.add(self.rank)
            self._await_all(self.finished)
            if self.failure is None:
                self.tell_peers("silent")
                self._silenced.add(self.rank)
                self._await_all(self._silenced)
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline and (
                self._tasks or engine.wire_is_busy() or len(self.finished) < self.size
            ):
                self.lock.wait(_LONGEST_PAUSE)
            self._is_stopping = True
        if self.failure is not None:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            # A rank that exits before MPI_Finalize makes the launcher end the others.
            os._exit(1)
        self._thread.join()
        engine.close_wire()

    def _await_all(self, done: set[int]) -> None:
        while self.failure is None and not done.issuperset(self.peers):
            oldest = time.monotonic() - _timeout_seconds
            dead = [peer for peer in self.peers if self._last_heard[peer] < oldest]
            if dead:
                self.fail(
                    f"Rank {self.rank} has heard nothing from {named(dead)} for "
                    f"{_timeout_seconds:g} s. It is dead, stopped or cut off."
                )
            self.lock.wait(_CHORE_SECONDS)


_timeout_seconds = 300.0
_job: Job | None = None
_starting = threading.Lock()


def set_timeout(seconds: float) -> None:
    global _timeout_seconds
    _timeout_seconds = float(seconds)


def started() -> Job | None:
    return _job


def current() -> Job:
    """The job. The first call starts MPI, and so waits for the other ranks."""
    global _job
    with _starting:
        if _job is None:
            _job = Job()
            sys.excepthook = functools.partial(_report_crash, _job, sys.excepthook)
            atexit.register(_leave, _job)
        return _job


def _report_crash(job: Job, hook: Any, kind: Any, error: BaseException, trace: Any) -> None:
    hook(kind, error, trace)
    if job.is_inherited:
        return
    text = " ".join(str(getattr(error, "message", error)).split())[:500]
    job.fail(f"Rank {job.rank} died of {kind.__name__}: {text}")


def _leave(job: Job) -> None:
    if not job.is_inherited:
        job.leave()

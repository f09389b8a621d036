"""This rank's communication thread, its view of the other ranks, and how the job ends."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import time
from typing import Any, Callable, Collection, Sequence

import numpy as np

from mx_rec.distributed.waits import PeerError, Wait, named
from mx_rec.distributed.wire import Message, Wire
from mx_rec.log import logger
from mx_rec.native import engine

# MPI has no wait that sleeps, so the thread polls: without a pause just after something happened
# that the trainer waits for, and otherwise with pauses of up to this long.
_EAGER_SECONDS = 0.002
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.002
# Each poll takes the core from the step. So when no messages come, as in plain training, the pause
# grows, to the quiet time over this.
_QUIET_FOR_PAUSE = 50
_CHECK_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # For the other ranks to report a failure, before the launcher kills them.
_LEAST_FINALIZE_SECONDS = 10.0  # The ranks' interpreters do not all shut down at one speed.


class Communicator:
    """Any thread may call any method. `lock` guards its state, and that of the services on it."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._wire = Wire(timeout_seconds)
        self.rank, self.size = self._wire.rank, self._wire.size
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.lock = threading.Condition()
        self.failure: str | None = None
        self.finished: set[int] = set()  # Ranks whose programs have ended. They still answer.
        self.last_request = [0.0] * self.size  # When each rank last asked this one for something.
        self.messages_delivered = 0
        self.longest_pause = _LONGEST_PAUSE
        self._pid = os.getpid()
        self._closing: set[int] = set()  # Ranks that will send nothing more.
        self._last_heard = [time.monotonic()] * self.size
        self._handlers: dict[str, Callable[[Message], None]] = {
            "heartbeat": lambda message: None,
            "failed": lambda message: self._set_failure(message.body),
            "finished": lambda message: self.finished.add(message.sender),
            "closing": lambda message: self._closing.add(message.sender),
        }
        self._pollers: list[Callable[[], None]] = []
        self._to_self: collections.deque[Message] = collections.deque()
        self._woken = threading.Event()
        self._waiters = 0
        self._is_stopping = False
        self._thread = threading.Thread(target=self._communicate, name="mx_rec-mpi", daemon=True)

    def start(self) -> None:
        """Messages are delivered from here on."""
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """In a forked child, which is no rank and must keep off the parent's connections."""
        return os.getpid() != self._pid

    def on(self, kind: str, handler: Callable[[Message], None]) -> None:
        """Before `start`. `handler` is brief, and runs on the communication thread with the lock."""
        assert kind not in self._handlers, kind
        self._handlers[kind] = handler

    def poll_with(self, poller: Callable[[], None]) -> None:
        """`poller` runs like a handler, every few milliseconds."""
        self._pollers.append(poller)

    def send(
        self, peer: int, kind: str, body: Any = None, arrays: Sequence[np.ndarray] = ()
    ) -> None:
        if peer == self.rank:
            self._to_self.append(Message(peer, kind, body, list(arrays)))
            self._woken.set()
        elif self.rank not in self._closing and not self.is_inherited:
            self._wire.send(peer, kind, body, arrays)
            self._woken.set()

    def send_to_peers(self, kind: str, body: Any = None, arrays: Sequence[np.ndarray] = ()) -> None:
        for peer in self.peers:
            self.send(peer, kind, body, arrays)

    def named(self, ranks: Collection[int]) -> str:
        return named(ranks, self._wire.hosts)

    def fail(self, cause: str) -> PeerError:
        """Makes every wait on every rank raise, now and from now on."""
        with self.lock:
            if self.failure is None:
                self._set_failure(cause)
                self.send_to_peers("failed", cause)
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
                while not self.is_over(wait, since):
                    left = _CHECK_SECONDS if until is None else until - time.monotonic()
                    if left <= 0:
                        return False
                    self.lock.wait(left)
                return True
            finally:
                self._waiters -= eager

    def is_over(self, wait: Wait, since: float) -> bool:
        """One look, with the lock held. It raises as `wait` does."""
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
        # A rank that evaluates, saves or trains at its own speed is not stuck.
        active = min(self.last_request[rank] for rank in missing)
        if time.monotonic() - max(since, active) > self.timeout_seconds:
            # A rank that is missing may itself wait for one that is cut off. Each that lives and
            # is reachable has sent two heartbeats in this time.
            cause = self._silence(self.timeout_seconds / 2) or wait.hint()
            raise self.fail(
                f"Rank {self.rank} waited {self.timeout_seconds:g} s for {self.named(missing)} in "
                f"{wait.what}. {cause or 'It is stuck, or does not run the same steps.'} If it is "
                "only slow, raise init's peer_timeout_seconds."
            )
        return False

    def _silence(self, seconds: float) -> str:
        """Names the ranks that have sent no message for so long, if there are any."""
        oldest = time.monotonic() - seconds
        silent = [peer for peer in self.peers if self._last_heard[peer] < oldest]
        if not silent:
            return ""
        return (
            f"Rank {self.rank} has heard nothing from {self.named(silent)} for {seconds:g} s. It "
            "is dead, stopped or cut off."
        )

    def _set_failure(self, cause: str) -> None:
        if self.failure is None:
            self.failure = cause
            engine.abandon_wire()
            logger.error("The job has failed, as rank %d sees it: %s", self.rank, cause)
            self.lock.notify_all()

    def _deliver(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._last_heard[message.sender] = time.monotonic()
            self._handlers[message.kind](message)

    def _communicate(self) -> None:
        last_event = last_beat = time.monotonic()
        while not self._is_stopping:
            self._woken.clear()
            try:
                happened = self._progress()
            except Exception as error:
                logger.exception("The communication thread of rank %d failed.", self.rank)
                self.fail(f"Rank {self.rank} could not communicate: {error!r}.")
                happened = False
            now = time.monotonic()
            if now - last_beat > self.timeout_seconds / 4:
                last_beat = now
                self.send_to_peers("heartbeat")
            if happened:
                last_event = now
            elif self._waiters and now - last_event < _EAGER_SECONDS:
                os.sched_yield()
            elif self._waiters or engine.wire_is_busy():
                pause = max(_SHORTEST_PAUSE, (now - last_event) / 16)
                self._woken.wait(min(pause, self.longest_pause))
            else:
                pause = max(self.longest_pause, (now - last_event) / _QUIET_FOR_PAUSE)
                self._woken.wait(min(pause, _CHECK_SECONDS))

    def _progress(self) -> bool:
        with self.lock:
            happened = bool(self._to_self)
            while self._to_self:
                self._deliver([self._to_self.popleft()])
        # Without the lock, so that a rank that stops in mid-message cannot stop the timeouts.
        messages, exchanges_changed = self._wire.poll()
        with self.lock:
            self.messages_delivered += len(messages)
            self._deliver(messages)
            for poller in self._pollers:
                poller()
            if happened or messages or exchanges_changed:
                self.lock.notify_all()
        return happened or bool(messages) or (exchanges_changed and self._waiters > 0)

    def finalize(self) -> None:
        """At exit. Answers the other ranks until all are done, or ends the job if it has failed."""
        if self.is_inherited:
            return
        with self.lock:
            for poller in self._pollers:
                poller()
            self.send_to_peers("finished")
            self.finished.add(self.rank)
            self._await_all(self.finished)
            if self.failure is None:
                self.send_to_peers("closing")
                self._closing.add(self.rank)
                self._await_all(self._closing)
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline and (
                self._to_self or engine.wire_is_busy() or len(self.finished) < self.size
            ):
                self.lock.wait(_LONGEST_PAUSE)
            self._is_stopping = True
        if self.failure is not None:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            if len(self.finished) < self.size:
                # MPICH's launcher would wait for ever to hear how a host that is cut off has ended.
                self._wire.abort(_GRACE_SECONDS)
            # A rank that exits before MPI_Finalize makes the launcher end the others.
            os._exit(1)
        self._thread.join()
        engine.close_wire()
        seconds = max(self.timeout_seconds, _LEAST_FINALIZE_SECONDS)
        engine.limit_finalize(
            seconds,
            f"mx_rec: rank {self.rank} has finished, and waited {seconds:g} s in MPI_Finalize for "
            f"{self.named(self.peers)}. One is dead, stopped or cut off; if it is only slow to exit, "
            "raise init's peer_timeout_seconds.",
        )

    def _await_all(self, done: set[int]) -> None:
        while self.failure is None and not done.issuperset(self.peers):
            silence = self._silence(self.timeout_seconds)
            if silence:
                self.fail(silence)
            self.lock.wait(_CHECK_SECONDS)

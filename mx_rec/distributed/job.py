"""This process as one rank of a job: its communicator, and the services that run on it."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from typing import Any, Sequence

from mx_rec.distributed import exchanges
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.dataset_passes import DatasetPasses
from mx_rec.distributed.exchanges import BARRIER, CollectiveKey, Column, Exchange
from mx_rec.distributed.geo import GeoDeltas
from mx_rec.distributed.gradient_queue import GradientQueue
from mx_rec.distributed.live import LiveOperations
from mx_rec.distributed.planners import PlannerWaits
from mx_rec.distributed.rpc import Payload, Replying, Rpc
from mx_rec.distributed.runs import RunTracker
from mx_rec.distributed.saves import SaveCoordinator
from mx_rec.distributed.shards import ShardDirectory
from mx_rec.distributed.step_clock import StepClock
from mx_rec.distributed.waits import Work
from mx_rec.distributed.wire import Message
from mx_rec.native import engine


class Job:
    """Every rank has every service, whatever its mode, so no message comes before its handler."""

    def __init__(self, timeout_seconds: float) -> None:
        self.comm = comm = Communicator(timeout_seconds)
        self.rank, self.size = comm.rank, comm.size
        self.runs = RunTracker(comm)
        self.rpc = Rpc(comm)
        self.shards = ShardDirectory(comm, self.runs, self.rpc)
        self.saves = SaveCoordinator(comm, self.rpc, self.shards)
        self.clock = StepClock(comm, self.runs)
        self.gradient_queue = GradientQueue(comm, self.rpc, self.shards, self.clock)
        self.geo = GeoDeltas(comm, self.shards)
        self.live = LiveOperations(comm, self.rpc, self.shards, self.gradient_queue, self.geo)
        self.dataset_passes = DatasetPasses(comm)
        self.planner_waits = PlannerWaits(comm, self.runs)
        self.rpc.register("flush", self._serve_flush)
        comm.start()

    def exchange(
        self, key: CollectiveKey, columns: Sequence[Column], signature: Any = None
    ) -> Exchange:
        """Starts an exchange. `signature` must be the same on all ranks."""
        return exchanges.start(self.comm, key, columns, signature)

    def drain(self) -> Work:
        """Waits until every rank has made as many steps as this one, and their gradients count."""
        yield self.rpc.call_all("flush", "collecting the gradients for a save", self.clock.progress)
        self.geo.apply_received()

    def barrier(self) -> Work:
        """Afterwards, exchanges that some ranks started and others did not are forgotten."""
        self.runs.catch_up()
        self.clock.end_epoch()
        yield from self.gradient_queue.flush()
        self.geo.close_windows()
        yield self.exchange(CollectiveKey(BARRIER, "a barrier"), [])
        with self.comm.lock:
            engine.restart_exchanges()
            self.runs.steps_done = 0
        self.geo.apply_received()

    def _serve_flush(self, request: Message) -> Replying:
        while self.clock.progress < request.body and self.rank not in self.comm.finished:
            yield "has made fewer steps"
        added = self.gradient_queue.added
        while self.gradient_queue.applied < added:
            yield "has gradients that are not applied yet"
        self.geo.send()
        return Payload()


_timeout_seconds = 300.0
_job: Job | None = None
_starting = threading.Lock()


def set_timeout(seconds: float) -> None:
    global _timeout_seconds
    _timeout_seconds = float(seconds)
    if _job is not None:
        _job.comm.timeout_seconds = _timeout_seconds


def current() -> Job:
    """The job. The first call starts MPI, and so waits for the other ranks."""
    global _job
    with _starting:
        if _job is None:
            _job = Job(_timeout_seconds)
            sys.excepthook = functools.partial(_report_crash, _job.comm, sys.excepthook)
            atexit.register(_job.comm.finalize)
        return _job


def traffic() -> dict[str, float]:
    """What this rank has exchanged since the process started.

    Returns:
        `bytes_sent` and `bytes_received` through MPI, `exchanges`, and `seconds_waited` in them.

    Example:
        >>> traffic()["bytes_sent"]
        0
    """
    exchanged, sent, received = (0, 0, 0) if _job is None else engine.wire_totals()
    return {
        "bytes_sent": sent,
        "bytes_received": received,
        "exchanges": exchanged,
        "seconds_waited": engine.stage_nanoseconds()["exchange"] / 1e9,
    }


def _report_crash(
    comm: Communicator, hook: Any, kind: Any, error: BaseException, trace: Any
) -> None:
    hook(kind, error, trace)
    if not comm.is_inherited:
        text = " ".join(str(getattr(error, "message", error)).split())[:500]
        comm.fail(f"Rank {comm.rank} died of {kind.__name__}: {text}")

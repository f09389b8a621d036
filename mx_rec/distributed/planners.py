"""Decides for the planners of staged swaps when a wait for other ranks cannot succeed.

Their threads run no Python. See ops/engine/staged/{router,peers}.h.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.exchanges import CollectiveKey, Exchange, InputEnded
from mx_rec.distributed.runs import RunListener, RunTracker
from mx_rec.distributed.waits import PeerError, named
from mx_rec.log import logger
from mx_rec.native import engine


@dataclass(frozen=True, eq=False)
class PlannerExchanges:
    """Those of one graph's planner. They are watched for as long as something holds this."""

    key: CollectiveKey
    # Of the runs that have its step. None if that has no host op, and so no sentinel.
    listener: RunListener | None


class PlannerWaits:
    def __init__(self, comm: Communicator, runs: RunTracker) -> None:
        self._comm, self._runs = comm, runs
        self._watched: weakref.WeakKeyDictionary[PlannerExchanges, None]
        self._watched = weakref.WeakKeyDictionary()
        comm.poll_with(self._judge_all)

    def watch(self, exchanges: PlannerExchanges) -> None:
        with self._comm.lock:
            self._watched[exchanges] = None

    def _judge_all(self) -> None:
        for wait in engine.planner_waits() if self._watched else ():
            # Graphs that are built alike name their exchanges alike.
            known = [each for each in self._watched if each.key.name == wait.name]
            if known:
                self._judge(wait, known[-1])

    def _judge(self, wait: Any, exchanges: PlannerExchanges) -> None:
        comm, runs = self._comm, self._runs
        try:
            gone = comm.finished.intersection(wait.state().absent)
            if gone and exchanges.listener is None and comm.failure is None:
                raise InputEnded(f"{named(gone)} has finished")
            comm.is_over(Exchange(comm, exchanges.key, wait), since=wait.began / 1e9)
        except (InputEnded, PeerError) as cause:
            has_ended = isinstance(cause, InputEnded)
            if has_ended:
                logger.info("Rank %d ends its training here, because %s.", comm.rank, cause)
            if exchanges.listener is not None:
                runs.catch_up()
                runs.last_cut_short = runs.last_with_input
                if has_ended:
                    runs.last_out_of_input = runs.last_with_input
            wait.end(None if has_ended else str(cause))

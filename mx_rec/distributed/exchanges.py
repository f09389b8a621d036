"""Exchanges, in which every rank sends arrays to every other, and what it means if one stalls.

The engine matches them by name and sequence number: see ops/engine/ranks/exchanges.h.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Collection, NamedTuple, Sequence

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.waits import PeerError, Wait, named
from mx_rec.distributed.wire import bytes_of
from mx_rec.native import engine

BARRIER = "barrier"
IN_TURN = "in turn: "  # Begins the names of exchanges that a rank makes strictly one after another.


class InputEnded(Exception):
    """Another rank has no more batches."""


class Column(NamedTuple):
    array: np.ndarray
    sizes: Sequence[int] | None = None  # How many rows go to each rank. None: all go to all.


@dataclass(frozen=True, eq=False)
class Gathered:
    arrays: list[np.ndarray]  # For each column, what the ranks sent, joined in their order.
    sizes: list[list[int]]  # For each column, the rows from each rank.


@dataclass(frozen=True)
class CollectiveKey:
    """What an exchange is known by on every rank."""

    name: str
    what: str  # For error messages.
    # A rank that starts this other exchange first has left this one out.
    comes_before: str | None = None


class Exchange(Wait):
    """One that this rank has started. Without `columns`, an op takes the result."""

    def __init__(
        self,
        comm: Communicator,
        key: CollectiveKey,
        started: Any,
        columns: Sequence[Column] | None = None,
    ) -> None:
        self._comm, self._key, self._started, self._columns = comm, key, started, columns
        self.what = key.what

    def missing(self) -> Collection[int]:
        state = self._started.state()
        # Messages that were sent before it count first: they may say why it failed.
        if state.messages_before > self._comm.messages_delivered:
            self.needs_trainers = False
            return self._comm.peers
        self._raise_failure(state)
        if state.is_done:
            return ()
        self.needs_trainers = bool(state.absent)
        for name, ranks in _elsewhere(state.absent).items():
            # The rank may have started this one since, and another after it.
            if not set(ranks).issubset(self._started.state().absent):
                return self.missing()
            if name == BARRIER != self._key.name:
                raise InputEnded(f"{named(ranks)} has stopped training")
            if name == self._key.comes_before:
                raise self._comm.fail(
                    f"Rank {self._comm.rank} waits in {self.what}, and {named(ranks)} has gone on to "
                    "another step: it ran a training lookup alone, without the update. Run the same "
                    "training ops on every rank; to only read a table, pass is_train=False."
                )
            if name.startswith(IN_TURN) and self._key.name.startswith(IN_TURN):
                raise self._comm.fail(
                    f"Rank {self._comm.rank} waits in {self.what}, and {named(ranks)} in "
                    f"'{name[len(IN_TURN) :]}'. A step has failed on one of them, or they differ. "
                    "Build the same layers and make the same training calls on every rank; to only "
                    "read a table, pass training=False."
                )
        return state.absent or self._comm.peers

    def _raise_failure(self, state: Any) -> None:
        if state.input_ended:
            raise InputEnded(f"rank {state.withdrawn_by} has no more input")
        if state.withdrawn_by >= 0:
            raise PeerError(
                f"The step failed on rank {state.withdrawn_by}. Its own error gives the cause."
            )
        if state.differing_rank >= 0:
            raise PeerError(
                f"The ranks disagree in {self.what}: rank 0 has {state.first_signature}, and rank "
                f"{state.differing_rank} has {state.differing_signature}. Give every rank the same "
                "model."
            )

    def hint(self) -> str:
        return " ".join(
            f"Instead, {named(ranks)} started '{name}': the ranks do not run the same ops."
            for name, ranks in list(_elsewhere(self._started.state().absent).items())[:3]
        )

    def result(self) -> Gathered | None:
        if self._columns is None:
            return None
        gathered = Gathered([], [])
        for (own, _), (joined, sizes) in zip(self._columns, self._started.result()):
            gathered.arrays.append(joined.view(own.dtype).reshape(sum(sizes), *own.shape[1:]))
            gathered.sizes.append(sizes)
        return gathered


def _elsewhere(ranks: Collection[int]) -> dict[str, list[int]]:
    """The exchanges that these ranks have started, and this one has not."""
    started = engine.started_elsewhere() if ranks else {}
    found = {name: sorted(set(there).intersection(ranks)) for name, there in started.items()}
    return {name: there for name, there in found.items() if there}


def start(
    comm: Communicator, key: CollectiveKey, columns: Sequence[Column], signature: Any = None
) -> Exchange:
    """`signature` must be the same on all ranks, as must the columns' types and row shapes."""
    parts = [signature, *(f"{array.dtype} rows of {array.shape[1:]}" for array, _ in columns)]
    given = [
        (bytes_of(array), array.itemsize * int(np.prod(array.shape[1:])), len(array), sizes)
        for array, sizes in columns
    ]
    return Exchange(comm, key, engine.start_exchange(key.name, str(parts), given), columns)

"""Exchanges, in which every rank sends arrays to every other.

One is known by its name and by how many of that name came before it, so the order in which a rank
starts different exchanges does not matter. A run that fails before it gets to one *withdraws* from
it. That takes the same turn, so the ranks stay in step and can carry on.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any, Collection, NamedTuple, Sequence, Tuple

import numpy as np

from mx_rec.distributed.job import Job, PeerError, Wait, named
from mx_rec.distributed.wire import Message, Parcel, aligned_empty

BARRIER = "barrier"

_Turn = Tuple[int, str, int]  # How many barriers came before, the name, and how many of that name.


class InputEnded(Exception):
    """Another rank has no more batches."""


class Column(NamedTuple):
    array: np.ndarray
    sizes: Sequence[int] | None = None  # How many rows go to each rank in turn. None: all to all.


@dataclass(frozen=True, eq=False)
class Gathered:
    arrays: list[np.ndarray]  # For each column, what the ranks sent, joined in their order.
    sizes: list[list[int]]  # For each column, the rows from each rank.
    notes: list[Any]  # Each rank's.


@dataclass(frozen=True)
class Purpose:
    name: str
    what: str
    # A rank that starts this other exchange first has left this one out.
    comes_before: str | None = None


class Exchange(Wait):
    def __init__(self, board: Exchanges, turn: _Turn) -> None:
        self._board, self._job, self.turn = board, board.job, turn
        self.purpose = Purpose(turn[1], turn[1])
        self.parts: dict[int, Message] = {}
        self.is_started = False
        self._error: Exception | None = None
        self._gathered: Gathered | None = None
        self._is_landing = False

    @property
    def what(self) -> str:  # type: ignore[override]
        return self.purpose.what

    def missing(self) -> Collection[int]:
        if self._error is not None:
            raise self._error
        if self._gathered is not None:
            return ()
        if self._is_landing:
            return self._job.peers
        absent = [peer for peer in self._job.peers if peer not in self.parts]
        for name, ranks in self._board.elsewhere(absent).items():
            if name == BARRIER != self.turn[1]:
                raise InputEnded(f"{named(ranks)} has stopped training")
            if name == self.purpose.comes_before:
                raise self._job.fail(
                    f"Rank {self._job.rank} waits in {self.what}, and {named(ranks)} has gone on to "
                    "another step: it ran a training lookup alone, without the update. Run the same "
                    "training ops on every rank; to only read a table, pass is_train=False."
                )
        return absent or self._job.peers

    @property
    def needs_trainers(self) -> bool:  # type: ignore[override]
        return len(self.parts) < self._job.size

    def hint(self) -> str:
        absent = [peer for peer in self._job.peers if peer not in self.parts]
        return " ".join(
            f"Instead, {named(ranks)} started '{name}': the ranks do not run the same ops."
            for name, ranks in list(self._board.elsewhere(absent).items())[:3]
        )

    def result(self) -> Gathered:
        assert self._gathered is not None
        return self._gathered

    def add(self, message: Message) -> None:
        """On the communication thread."""
        self.parts[message.sender] = message
        withdrawal = message.body[1]
        if withdrawal is not None and self._error is None:
            self._error = self._error_for(message.sender, withdrawal)
        if len(self.parts) < self._job.size:
            return
        del self._board.open[self.turn]
        forms = {rank: part.body[2] for rank, part in self.parts.items()}
        other = next((rank for rank in sorted(forms) if forms[rank] != forms[0]), None)
        if self._error is None and other is not None:
            self._error = PeerError(
                f"The ranks disagree in {self.what}: rank 0 has {forms[0]}, and rank {other} has "
                f"{forms[other]}. Give every rank the same model."
            )
        if self._error is None:
            self._land()
        else:
            self.discard()

    def _error_for(self, rank: int, has_ended: bool) -> Exception:
        if has_ended:
            return InputEnded(f"rank {rank} has no more input")
        return PeerError(f"The step failed on rank {rank}. Its own error gives the cause.")

    def _land(self) -> None:
        self._is_landing = True
        parts = [self.parts[rank] for rank in range(self._job.size)]
        gathered = Gathered([], [], [part.body[3] for part in parts])
        parcels: list[tuple[Any, np.ndarray]] = []
        copies: list[tuple[Any, np.ndarray]] = []
        for pieces in zip(*(part.arrays for part in parts)):
            sizes = [piece.shape[0] for piece in pieces]
            joined = aligned_empty((sum(sizes), *pieces[0].shape[1:]), pieces[0].dtype)
            start = 0
            for piece, size in zip(pieces, sizes):
                into = joined[start : start + size]
                (parcels if isinstance(piece, Parcel) else copies).append((piece, into))
                start += size
            gathered.arrays.append(joined)
            gathered.sizes.append(sizes)

        def landed() -> None:
            with self._job.lock:
                self._gathered = gathered
                self._job.lock.notify_all()

        self._job.wire.receive(parcels, landed)
        for piece, into in copies:
            into[...] = piece

    def discard(self) -> None:
        """Takes the parcels, so that their senders are rid of them."""
        pieces = [piece for part in self.parts.values() for piece in part.arrays]
        parcels = [piece for piece in pieces if isinstance(piece, Parcel)]
        self._job.wire.receive([(p, np.empty(p.shape, p.dtype)) for p in parcels], None)
        for part in self.parts.values():
            part.arrays = []


class Exchanges:
    """The exchanges that some rank has started, and not yet all."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.open: dict[_Turn, Exchange] = {}
        self.barriers = 0
        self.started = 0
        self._turns: dict[str, int] = collections.defaultdict(int)
        job.handle("exchange", self._on_part)

    def start(
        self, purpose: Purpose, columns: Sequence[Column], note: Any = None, form: Any = None
    ) -> Exchange:
        """`form` must be the same on all ranks, as must the columns' types and row shapes."""
        job = self.job
        form = [form, *(f"{c.array.dtype} rows of {c.array.shape[1:]}" for c in columns)]
        pieces = [_pieces(column, job.size) for column in columns]
        with job.lock:
            exchange = self._take_turn(purpose)
            self.started += 1
            body = (exchange.turn, None, form, note)
            for rank in (*job.peers, job.rank):
                job.send(rank, "exchange", body, [each[rank] for each in pieces], on_demand=True)
        return exchange

    def withdraw(self, purpose: Purpose, has_ended: bool) -> None:
        with self.job.lock:
            body = (self._take_turn(purpose).turn, has_ended, None, None)
            for rank in range(self.job.size):
                self.job.send(rank, "exchange", body)

    def restart(self) -> None:
        """After a barrier. Whatever some ranks started and others did not is forgotten."""
        with self.job.lock:
            self.barriers += 1
            self._turns.clear()
            for turn in [turn for turn in self.open if turn[0] < self.barriers]:
                self.job.soon(self.open.pop(turn).discard)

    def elsewhere(self, ranks: Collection[int]) -> dict[str, list[int]]:
        """The exchanges that these ranks have started, and this one has not."""
        found = {}
        for (barriers, name, _), exchange in self.open.items():
            there = [rank for rank in ranks if rank in exchange.parts]
            if there and not exchange.is_started and barriers == self.barriers:
                found[name] = there
        return found

    def _take_turn(self, purpose: Purpose) -> Exchange:
        exchange = self._exchange((self.barriers, purpose.name, self._turns[purpose.name]))
        self._turns[purpose.name] += 1
        exchange.purpose, exchange.is_started = purpose, True
        return exchange

    def _exchange(self, turn: _Turn) -> Exchange:
        if turn not in self.open:
            self.open[turn] = Exchange(self, turn)
        return self.open[turn]

    def _on_part(self, message: Message) -> None:
        self._exchange(message.body[0]).add(message)


def _pieces(column: Column, ranks: int) -> list[np.ndarray]:
    if column.sizes is None:
        return [column.array] * ranks
    pieces, start = [], 0
    for size in column.sizes:
        pieces.append(column.array[start : start + size])
        start += size
    return pieces

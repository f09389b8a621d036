"""The "async" and "half_async" modes: owners serve rows, and apply gradients, as they are asked."""

from __future__ import annotations

import collections
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable, Collection, Generator, NamedTuple, Sequence

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.rpc import Payload, Replies, Replying, Rpc
from mx_rec.distributed.shards import Address, Replaced, ShardDirectory, split_by_owner
from mx_rec.distributed.step_clock import StepClock
from mx_rec.distributed.waits import PeerError, Until, Work
from mx_rec.distributed.wire import Message, RowFormat
from mx_rec.native import engine

if TYPE_CHECKING:
    from mx_rec.backends.base import OptimizerSpec

# Other ranks wait for this one's replies in every step.
_LONGEST_PAUSE = 0.0005


class PullRequest(NamedTuple):
    address: Address
    keys: np.ndarray  # Grouped by owner.
    counts: np.ndarray  # Empty if the table keeps no history.
    sizes: np.ndarray
    time: int
    row_format: RowFormat
    strings: np.ndarray | None = None  # Packed. Each request of a pull has them, or none has.
    string_sizes: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Gradient:
    address: Address
    optimizer: OptimizerSpec  # With the values of its parameters.
    fields: tuple[int, ...]  # Where the weights and the optimizer's slots are in a record.
    keys: np.ndarray
    values: np.ndarray
    merges_by_mean: bool
    row_format: RowFormat


class GradientQueue:
    """A thread takes all that is queued, merges it by key, sends it, and waits until it is applied."""

    def __init__(
        self, comm: Communicator, rpc: Rpc, shards: ShardDirectory, clock: StepClock
    ) -> None:
        self._comm, self._rpc, self._shards, self._clock = comm, rpc, shards, clock
        self._queued: list[Gradient] = []
        self._unapplied: collections.Counter[Address] = collections.Counter()
        self._in_flight: Replies | None = None
        self._has_work = threading.Event()
        self.added = self.applied = 0
        self._rpc.register("pull", self._serve_pull)
        self._rpc.register("push", self._serve_push)
        self._sender = threading.Thread(
            target=self._send_forever, name="mx_rec-gradients", daemon=True
        )

    def start(self) -> None:
        """Before the first step of a mode that uses the queue."""
        with self._comm.lock:
            self._comm.longest_pause = _LONGEST_PAUSE
            if self._sender.ident is None:
                self._sender.start()

    def pull(self, requests: Sequence[PullRequest]) -> Work:
        """Counts and admits the keys. Gives the rows of each, and then whether each was found."""
        bounds = [np.cumsum(each.sizes)[:-1] for each in requests]
        columns = [np.split(a, at) for w, at in zip(requests, bounds) for a in (w.keys, w.counts)]
        for each in requests:
            if each.strings is not None and each.string_sizes is not None:
                columns.append(np.split(each.strings, np.cumsum(each.string_sizes)[:-1]))
        body = [(each.address, each.time, each.row_format) for each in requests]
        payloads = {rank: Payload(body, own) for rank, own in enumerate(zip(*columns))}
        replies = self._rpc.call("pull", "a training lookup", payloads)

        def missing() -> Collection[int]:
            if self._clock.progress.steps == 0:
                self._clock.check_input()  # A rank that never trains never answers.
            return replies.missing()

        yield Until(replies.what, missing, needs_trainers=False, hint=replies.hint)
        joined = [np.concatenate(column) for column in zip(*(a.arrays for a in replies.result()))]
        rows = [each.row_format.unpack(packed) for each, packed in zip(requests, joined)]
        return rows + joined[len(rows) :]

    def put(self, gradient: Gradient, queue_size: int) -> Work:
        yield self._until(
            "a full gradient queue", lambda: self._unapplied[gradient.address] < queue_size
        )
        with self._comm.lock:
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
            return () if is_over() else absent or [self._comm.rank]

        return Until(what, missing, needs_trainers=False)

    def _send_forever(self) -> None:
        while True:
            self._has_work.wait()
            self._has_work.clear()
            try:
                self._send_queued()
            except Exception as error:
                self._comm.fail(f"Rank {self._comm.rank}'s gradients could not be applied. {error}")
                return

    def _send_queued(self) -> None:
        comm = self._comm
        with comm.lock:
            taken, self._queued = self._queued, []
        if not taken:
            return
        alike: dict[object, list[Gradient]] = {}
        for gradient in taken:
            # One that will be skipped must not take the others with it.
            optimizer = gradient.optimizer
            is_bad = optimizer.skip_non_finite and not np.isfinite(gradient.values).all()
            kind = gradient.address, gradient.fields, optimizer.algorithm, optimizer.skip_non_finite
            alike.setdefault(gradient if is_bad else kind, []).append(gradient)
        newest = (each[-1] for each in alike.values())
        body = [(each.address, each.optimizer, each.fields, each.row_format) for each in newest]
        columns = [column for each in alike.values() for column in _merged(each, comm.size)]
        payloads = {rank: Payload(body, own) for rank, own in enumerate(zip(*columns))}
        self._in_flight = self._rpc.call("push", "applying gradients", payloads)
        comm.wait(self._in_flight, eager=False)
        with comm.lock:
            self._unapplied -= collections.Counter(gradient.address for gradient in taken)
            self.applied += len(taken)
            self._in_flight = None
            comm.lock.notify_all()

    def _bound(self, address: Address) -> Generator[str, None, int]:
        handle = yield from self._shards.resolve(address)
        while not engine.is_bound(handle):
            if self._comm.rank in self._comm.finished:
                raise PeerError("it has finished the program, and never ran a training step.")
            yield f"has not run a training step of table '{address.table}'"
            yield from self._shards.resolve(address)
        self._shards.writes_by_peers += 1
        return handle

    def _serve_pull(self, request: Message) -> Replying:
        values, found, arrays = [], [], request.arrays
        strings = arrays[2 * len(request.body) :]
        for i, (address, time, row_format) in enumerate(request.body):
            handle = yield from self._bound(address)
            rows, flags = engine.pull_rows(handle, arrays[2 * i], arrays[2 * i + 1], time)
            if strings:  # This thread also serves saves, so none comes in between.
                engine.keep_strings(handle, strings[i])
            values.append(row_format.pack(rows))
            found.append(flags)
        return Payload(None, values + found)

    def _serve_push(self, request: Message) -> Replying:
        pushed = zip(request.body, request.arrays[0::2], request.arrays[1::2])
        for (address, optimizer, fields, row_format), keys, sums in pushed:
            try:
                handle = yield from self._bound(address)
            except Replaced:
                continue  # The rows that it was computed for are gone too.
            spec = optimizer.algorithm, optimizer.parameters, optimizer.skip_non_finite
            engine.push_gradients(handle, *spec, fields, keys, row_format.unpack(sums))
        return Payload()


def _merged(gradients: Sequence[Gradient], ranks: int) -> list[list[np.ndarray]]:
    """The distinct keys of each owner, and their gradients."""
    keys, inverse = engine.distinct(np.concatenate([gradient.keys for gradient in gradients]))
    indices, by_owner = split_by_owner(keys, ranks)
    inverse = indices[inverse]
    parts = [gradient.values for gradient in gradients]
    sums = engine.sum_at(inverse, keys.size, parts, parts[0].shape[1])
    if gradients[0].merges_by_mean and len(gradients) > 1:
        sums /= np.bincount(inverse, minlength=keys.size).astype(np.float32)[:, None]
    sums = gradients[-1].row_format.pack(sums)
    return [by_owner, np.split(sums, np.cumsum([own.size for own in by_owner[:-1]], dtype=int))]

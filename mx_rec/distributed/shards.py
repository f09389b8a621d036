"""The tables that ranks share: how one rank names another's shard, and reads from it."""

from __future__ import annotations

import collections
import time
import weakref
from dataclasses import dataclass, field
from typing import Any, Generator, Mapping, NamedTuple

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.rpc import Payload, Replying, Rpc
from mx_rec.distributed.runs import RunTracker
from mx_rec.distributed.waits import PeerError, Work
from mx_rec.distributed.wire import Message
from mx_rec.native import engine

_RELEASE_SECONDS = 0.05


class Address(NamedTuple):
    """The contents of one table, in terms that are the same on every rank."""

    table: str
    graph: int  # Among the training graphs of the process.
    session: int  # Among those of the graph.
    replacements: int  # How often the session has initialized or restored the table.


class Progress(NamedTuple):
    """How far a rank has trained."""

    steps: tuple[int, int] = (0, 0)  # The barriers, and the runs with a step that have ended since.
    on_card: tuple[int, int, int] = (0, 0, 0)  # Of steps with no host op: see `CardProgress`.


class Replaced(PeerError):
    """The contents that a request is for are gone."""


@dataclass(eq=False)
class Shard:
    table: str
    graph: int
    resource: Any  # The engine's. It keeps each session's table until `drop_kept`.
    owner: weakref.ref[Any]  # Once it is gone, no session can open the table again.
    closed: dict[int, set[int]] = field(default_factory=dict)  # The ranks done with each session.

    def address(self, handle: int) -> Address:
        handles = [kept for kept, _ in self.resource.kept_tables()]
        replacements = engine.replacements(int(handle))
        if replacements == 0:
            engine.read_rows(int(handle), np.empty(0, np.int64))  # Raises: it is not initialized.
        return Address(self.table, self.graph, handles.index(handle), replacements)


def split_by_owner(keys: np.ndarray, ranks: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each key's index once they are grouped by owner, and the keys of each rank."""
    indices, sizes = engine.order_by_owner(keys, ranks)
    grouped = np.empty_like(keys)
    grouped[indices] = keys
    return indices, np.split(grouped, np.cumsum(sizes)[:-1])


class ShardDirectory:
    """A shard outlives its session until every rank has closed that session."""

    def __init__(self, comm: Communicator, runs: RunTracker, rpc: Rpc) -> None:
        self._comm, self._runs, self._rpc = comm, runs, rpc
        self._shards: dict[tuple[str, int], Shard] = {}
        self._graphs = 0
        self._descriptions: dict[int, dict[int, Mapping[str, Any]]] = collections.defaultdict(dict)
        self._closed_early: list[Message] = []
        self._last_release = 0.0
        self.writes_by_peers = 0  # Changes outside any step in which another rank had a part.
        comm.on("graph", self._on_graph)
        comm.on("closed", self._on_closed)
        comm.poll_with(self._release_closed)
        self._rpc.register("read", self._read)

    def publish(
        self, ids: Mapping[str, int], owner: object, description: Mapping[str, Any]
    ) -> dict[str, Shard]:
        """Shares a graph's tables. The job fails if another rank's `description` differs."""
        with self._comm.lock:
            graph = self._graphs
            self._graphs += 1
            for name, table_id in ids.items():
                resource = engine.TableResource.find(table_id)
                resource.keep_tables()
                self._shards[name, graph] = Shard(name, graph, resource, weakref.ref(owner))
            early, self._closed_early = self._closed_early, []
            for message in early:
                self._on_closed(message)
            self._comm.send_to_peers("graph", (graph, description))
            self._on_graph(Message(self._comm.rank, "graph", (graph, description), []))
            return {name: self._shards[name, graph] for name in ids}

    def progress(self) -> Progress:
        """How far this rank has trained, for `resolve`."""
        self._runs.catch_up()
        return Progress((engine.barriers(), self._runs.steps_done), engine.card_progress()[0])

    def _is_behind(self, other: Progress) -> bool:
        """Whether a step is running here that the other rank has finished."""
        on_card, is_in_step = engine.card_progress()
        if is_in_step and on_card < other.on_card:
            return True
        return self.progress().steps < other.steps and self._runs.steps_running > 0

    def resolve(
        self, address: Address, progress: Progress | None = None
    ) -> Generator[str, None, int]:
        """For a service: this rank's handle, once it has caught up with the rank that asks.

        It stands for the address only until the service next yields.
        """
        while True:
            handle = yield from self._find(address)
            if progress is None or not self._is_behind(progress):
                return handle
            yield "has not finished its step"

    def _find(self, address: Address) -> Generator[str, None, int]:
        name = f"table '{address.table}'"
        while address.graph >= self._graphs:
            yield f"has not built the graph that trains {name}"
        shard = self._shards.get((address.table, address.graph))
        while shard is not None and len(shard.resource.kept_tables()) <= address.session:
            if shard.owner() is None:
                raise Replaced(f"it has dropped the graph of {name}, and never ran that session.")
            yield f"has not started that session of {name}"
        handle = 0 if shard is None else shard.resource.kept_tables()[address.session][0]
        while handle and engine.replacements(handle) < address.replacements:
            yield f"has not initialized or restored {name} as often"
        if not handle or engine.replacements(handle) > address.replacements:
            raise Replaced(
                f"it has initialized or restored {name} again while another rank still used it. "
                "Call mx_rec.distributed.barrier() on every rank first."
            )
        return handle

    def handle_of(self, address: Address) -> int | None:
        """As `resolve`, but it gives None in place of waiting."""
        try:
            next(self._find(address))
        except StopIteration as resolved:
            return resolved.value
        return None

    def read(self, shard: Shard, handle: int, keys: np.ndarray) -> Work:
        """The rows of `keys` from their owners, and whether each has one."""
        body = (shard.address(handle), self.progress())
        indices, by_owner = split_by_owner(keys, self._comm.size)
        payloads = {
            rank: Payload(body, [own])
            for rank, own in enumerate(by_owner)
            if own.size or rank == self._comm.rank
        }
        replies = yield self._rpc.call("read", f"a read of table '{shard.table}'", payloads)
        columns = zip(*(reply.arrays for reply in replies))
        return [np.concatenate(column).take(indices, 0) for column in columns]

    def _read(self, request: Message) -> Replying:
        handle = yield from self.resolve(*request.body)
        return Payload(None, engine.read_rows(handle, request.arrays[0]))

    def _on_graph(self, message: Message) -> None:
        graph, description = message.body
        known = self._descriptions[graph]
        for rank, other in list(known.items())[:1]:
            for name in sorted({*description, *other}):
                if description.get(name) != other.get(name):
                    self._comm.fail(
                        f"The ranks are configured differently: {name} is {other.get(name)!r} on "
                        f"rank {rank}, and {description.get(name)!r} on rank {message.sender}. Give "
                        "every rank the same settings, tables and optimizers."
                    )
        known[message.sender] = description
        if len(known) == self._comm.size:
            del self._descriptions[graph]

    def _on_closed(self, message: Message) -> None:
        table, graph, session = message.body
        if graph >= self._graphs:
            self._closed_early.append(message)
        elif (table, graph) in self._shards:
            self._shards[table, graph].closed.setdefault(session, set()).add(message.sender)

    def _release_closed(self) -> None:
        comm = self._comm
        if time.monotonic() - self._last_release < _RELEASE_SECONDS:
            return
        self._last_release = time.monotonic()
        for key, shard in list(self._shards.items()):
            kept = shard.resource.kept_tables()
            if shard.owner() is None and not any(handle for handle, _ in kept):
                del self._shards[key]
            for session, (handle, is_open) in enumerate(kept):
                if is_open or not handle:
                    continue
                closed = shard.closed.setdefault(session, set())
                if comm.rank not in closed:
                    closed.add(comm.rank)
                    comm.send_to_peers("closed", (*key, session))
                if len(closed) == comm.size:
                    del shard.closed[session]
                    shard.resource.drop_kept(session)

"""One rank saves at a time, and the others supply their shards without their trainers' help.

So it makes no difference whether one rank calls `save` or all do. A shard that is asked for again,
for the same checkpoint and with no change in between, is not written again.
"""

from __future__ import annotations

from dataclasses import dataclass

from mx_rec.distributed.job import Job
from mx_rec.distributed.requests import Answering, Content, Requests
from mx_rec.distributed.shards import Shard, Shards
from mx_rec.distributed.waiting import Work
from mx_rec.distributed.wire import Message
from mx_rec.native import engine

_KEEPER = 0  # Of the turn.


@dataclass(frozen=True)
class _Written:
    state: object
    description: bytes
    given_to: set[int]


class Saves:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._requests, self._shards = job.part(Requests), job.part(Shards)
        self._saver: int | None = None
        self._last_written: dict[str, _Written] = {}
        self._requests.offer("turn to save", self._give_turn)
        self._requests.offer("write", self._write)
        job.handle("saved", self._on_saved)

    def take_turn(self) -> Work:
        yield self._requests.ask("turn to save", "a save", {_KEEPER: Content()})

    def end_turn(self) -> None:
        self._job.send(_KEEPER, "saved")

    def write(self, shard: Shard, handle: int, prefix: bytes) -> Work:
        """The descriptions of all the shards, once each is written."""
        body = (shard.address(handle), self._shards.progress(), prefix, engine.saves_in_full())
        answers = yield self._requests.ask_all("write", f"a save of table '{shard.table}'", body)
        return b"".join(answer.body for answer in answers)

    def _give_turn(self, request: Message) -> Answering:
        while self._saver is not None:
            yield f"waits for the save of rank {self._saver}"
        self._saver = request.sender
        return Content()

    def _on_saved(self, message: Message) -> None:
        if self._saver == message.sender:
            self._saver = None

    def _write(self, request: Message) -> Answering:
        address, progress, prefix, in_full = request.body
        handle = yield from self._shards.resolve(address, progress)
        engine.check_may_save(handle)  # A silent-fault guard here may know what the saver does not.
        stats = dict(engine.stats_at(handle))
        state = (address, prefix, stats["steps"], stats["keys"], self._shards.served_writes)
        written = self._last_written.get(address.table)
        if written is None or written.state != state or request.sender in written.given_to:
            self._last_written.pop(address.table, None)
            written = _Written(state, engine.write_shard(handle, prefix, in_full), set())
            self._last_written[address.table] = written
        written.given_to.add(request.sender)
        return Content(written.description)

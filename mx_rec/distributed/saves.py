"""One rank saves at a time, and the others supply their shards without their trainers' help.

So one rank may call `save`, or all. If all make the same one save between two steps, it has each
shard as it was at its own rank's call, whichever rank is late. Only a table's last write is reused,
since a later save may have deleted the files of an earlier one.
"""

from __future__ import annotations

from dataclasses import dataclass

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.rpc import Payload, Replying, Rpc
from mx_rec.distributed.shards import Shard, ShardDirectory
from mx_rec.distributed.waits import Work
from mx_rec.distributed.wire import Message
from mx_rec.native import engine

_LOCK_SERVER = 0  # The rank that keeps the lock on saving.


@dataclass(frozen=True)
class _Written:
    save: object  # The same for the ranks' calls at one point of the program.
    state: object  # What a rank can change alone between steps, beside its rows.
    description: bytes
    given_to: set[int]


class SaveCoordinator:
    def __init__(self, comm: Communicator, rpc: Rpc, shards: ShardDirectory) -> None:
        self._comm, self._rpc, self._shards = comm, rpc, shards
        self._saver: int | None = None
        self._last_written: dict[str, _Written] = {}
        self._rpc.register("lock", self._grant_lock)
        self._rpc.register("write", self._write)
        comm.on("unlock", self._on_unlock)

    def lock(self) -> Work:
        yield self._rpc.call("lock", "a save", {_LOCK_SERVER: Payload()})

    def unlock(self) -> None:
        self._comm.send(_LOCK_SERVER, "unlock")

    def write(self, shard: Shard, handle: int, prefix: bytes) -> Work:
        """The descriptions of all the shards, once each is written."""
        body = (shard.address(handle), self._shards.progress(), prefix, engine.saves_in_full())
        replies = yield self._rpc.call_all("write", f"a save of table '{shard.table}'", body)
        return b"".join(reply.body for reply in replies)

    def _grant_lock(self, request: Message) -> Replying:
        while self._saver is not None:
            yield f"waits for the save of rank {self._saver}"
        self._saver = request.sender
        return Payload()

    def _on_unlock(self, message: Message) -> None:
        if self._saver == message.sender:
            self._saver = None

    def _write(self, request: Message) -> Replying:
        address, progress, prefix, in_full = request.body
        handle = yield from self._shards.resolve(address, progress)
        engine.check_may_save(handle)  # A silent-fault guard here may know what the saver does not.
        stats = dict(engine.stats_at(handle))
        save = (address, prefix, progress.steps[0], stats["steps"], self._shards.writes_by_peers)
        is_touched, kept = engine.unsaved_state(handle)
        state = (kept, stats["counted_keys"])
        written = self._last_written.pop(address.table, None)
        if (
            written is None
            or written.save != save
            or request.sender in written.given_to
            # A change counts only until this rank has made the call itself.
            or (self._comm.rank not in written.given_to and (is_touched or written.state != state))
        ):
            written = _Written(save, state, engine.write_shard(handle, prefix, in_full), set())
        self._last_written[address.table] = written
        written.given_to.add(request.sender)
        return Payload(written.description)

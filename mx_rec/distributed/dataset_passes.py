"""How far each rank has got in a pass over a dataset that must end on all ranks at once.

A rank passes an element on once all have said that they have it. Prefetching ranks leave a pass at
different places, so this is no exchange: each says how far it has got, and when it will get no further.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Tuple

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.waits import Until
from mx_rec.distributed.wire import Message

PassId = Tuple[str, int, int]  # The stream, which of its datasets, and which pass over that.


@dataclass
class _Pass:
    reached: collections.Counter[int] = field(default_factory=collections.Counter)  # By rank.
    left: set[int] = field(default_factory=set)


class DatasetPasses:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._passes: dict[PassId, _Pass] = collections.defaultdict(_Pass)
        self.datasets: collections.Counter[str] = collections.Counter()  # By stream.
        comm.on("element reached", self._on_reached)
        comm.on("pass left", lambda message: self._on_left(message.body, message.sender))

    def all_have_next(self, pass_id: PassId) -> bool:
        comm = self._comm
        with comm.lock:
            state = self._passes[pass_id]
            state.reached[comm.rank] += 1
            count = state.reached[comm.rank]
            comm.send_to_peers("element reached", pass_id)

        def behind() -> set[int]:
            return {peer for peer in comm.peers if state.reached[peer] < count}

        def missing() -> set[int]:
            return set() if behind() & (state.left | comm.finished) else behind()

        what = f"element {count} of {pass_id[0]}"
        comm.wait(Until(what, missing, False, lambda: "Every rank must read that dataset."))
        with comm.lock:
            return not behind()

    def leave(self, pass_id: PassId) -> None:
        self._comm.send_to_peers("pass left", pass_id)
        self._on_left(pass_id, self._comm.rank)

    def _on_reached(self, message: Message) -> None:
        self._passes[message.body].reached[message.sender] += 1

    def _on_left(self, pass_id: PassId, rank: int) -> None:
        self._passes[pass_id].left.add(rank)
        if len(self._passes[pass_id].left) == self._comm.size:
            del self._passes[pass_id]

"""The guard's events, and how they reach the other ranks."""

from __future__ import annotations

import collections
import dataclasses
import json
import weakref
from dataclasses import dataclass
from typing import Any, Sequence

from mx_rec.distributed import pubsub

_TOPIC = "silent_fault"


@dataclass(frozen=True)
class FaultEvent:
    """A suspected silent fault.

    Attributes:
        step, rank, tensor: Where it was seen. `tensor` names a table, a variable or a matrix product.
        kind, value: "gradient" and its largest magnitude squared, or "checksum" and its error in
            units of what rounding explains.
    """

    step: int
    rank: int
    tensor: str
    value: float
    kind: str

    def __str__(self) -> str:
        found = (
            f"the gradient of '{self.tensor}' has a squared magnitude of {self.value:.3g}"
            if self.kind == "gradient"
            else f"the product '{self.tensor}' is off by {self.value:.3g} times its rounding error"
        )
        return f"{found} in step {self.step} on rank {self.rank}"


class Peers:
    """The events of other ranks. One makes `guard`'s state suspect as soon as it arrives."""

    def __init__(self, guard: Any) -> None:
        arrived: collections.deque[FaultEvent] = collections.deque(maxlen=2**16)

        def receive(rank: int, content: bytes) -> None:
            events = [FaultEvent(**fields) for fields in json.loads(content)]
            guard.suspect(f"a fault in '{events[0].tensor}' on rank {rank}")
            arrived.extend(events)

        self._arrived = arrived
        weakref.finalize(self, pubsub.subscribe(_TOPIC, receive))

    @staticmethod
    def tell(events: Sequence[FaultEvent]) -> None:
        pubsub.publish(_TOPIC, json.dumps([dataclasses.asdict(event) for event in events]).encode())

    def take(self) -> list[FaultEvent]:
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

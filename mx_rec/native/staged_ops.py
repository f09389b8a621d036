"""The planner of staged swaps, and a step's messages to it. See ops/engine/staged/planner.h.

Only `planner` builds an op of ours. The others build stock ops, on the caller's device.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.native.library import as_bytes, library, shaped

VICTIMS, MIRROR = "victims", "mirror"
TO_ALL = -1  # In `Peers.pad_to`: a replica, whose keys all go to every rank.
REPLY_SPECS = [tf.TensorSpec([1], tf.int64)]  # On `go` and `ack`: the step's sequence number.

_BEGIN, _SWAPPED, _UPDATED, _NOISE = 1, 2, 3, 4
_MOST_MILLISECONDS = 2**31 - 1


@dataclass(frozen=True)
class Peers:
    """What a planner on several ranks needs besides. See ops/engine/staged/router.h."""

    name: str  # Of its exchanges: the same on every rank.
    ranks: int
    own_sizes: Sequence[int]  # What each member's own keys are padded to, as in `device_ops`.
    pad_to: Sequence[int]  # The length of its keys for each owner, 0 if that varies, or TO_ALL.


@dataclass(frozen=True)
class PlannerSpec:
    prefix: str  # Of its channels' names.
    mode: str  # VICTIMS or MIRROR.
    sizes: Sequence[int]  # What each member's keys are padded to, as in `device_ops`.
    transport: str = "process"  # Or "acltdt".
    shared_memory: bool = False
    device: int = 0
    timeout: float = 600.0  # Seconds, for a channel that stays full or empty.
    writes_through: bool = False  # With VICTIMS: the host keeps a copy of the cache.
    peers: Peers | None = None  # Then `sizes` are for the keys that this rank owns.

    def text(self) -> str:
        fields = {
            "version": 1,
            "prefix": self.prefix,
            "mode": self.mode,
            "sizes": " ".join(map(str, self.sizes)),
            "transport": self.transport,
            "shared_memory": int(self.shared_memory),
            "device": self.device,
            "timeout_ms": math.ceil(min(1000 * self.timeout, _MOST_MILLISECONDS)),
            "writes_through": int(self.writes_through),
        }
        if self.peers is not None:
            fields["exchanges"] = self.peers.name
            fields["own_sizes"] = " ".join(map(str, self.peers.own_sizes))
            fields["pad_to"] = " ".join(map(str, self.peers.pad_to))
        return "".join(f"{name}={value}\n" for name, value in fields.items())


class Lookup(NamedTuple):
    """One member's part of the message on `lookup`. All are int32."""

    rows: tf.Tensor  # Each key's cache row, or 0 if it has none.
    update_rows: tf.Tensor  # Where its gradient goes, or -1.
    found: tf.Tensor  # 1 if it has a row.
    in_rows: tf.Tensor  # For the records on `h2d`.
    out_rows: tf.Tensor  # Whose records go to `d2h`. Empty with MIRROR.


class Route(NamedTuple):
    """On several ranks, one member's part of the end of that message. All are int32."""

    sent: tf.Tensor  # [ranks]: how many of this rank's keys went to each.
    received: tf.Tensor  # [ranks]: how many came from each.
    inverse: tf.Tensor  # Each received key's index in the member's `Lookup`.
    places: tf.Tensor  # Each of this rank's keys' index among those that it sent, or -1.


def planner(handles: Sequence[tf.Tensor], spec: PlannerSpec) -> tf.Tensor:
    """The number of the session's planner for these tables. The op's first run starts it."""
    return shaped(library.mx_rec_planner(list(handles), as_bytes(spec.text())), [])


def begin(
    groups: Sequence[tuple[tf.Tensor | None, tf.Tensor, tf.Tensor, tf.Tensor]],
    sentinel: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """From each member's batch id, keys, counts and times. With no id the planner makes one.

    `sentinel` is from `rank_ops.sentinel`. The planner consumes it as it starts its exchange.
    """
    request = [_header(_BEGIN, 0 if sentinel is None else sentinel[0], 0, 0)]
    for batch, *columns in groups:
        request += [_one(0 if batch is None else batch), *columns]
    return request


def swapped(go: tf.Tensor, lookup_sequence: tf.Tensor) -> list[tf.Tensor]:
    return [_header(_SWAPPED, 0, go, lookup_sequence)]


def noise(member: int, go: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    return [_header(_NOISE, member, go, 0), rows]


def updated(
    member: int, go: tf.Tensor, skipped: tf.Tensor | bool, rows: tf.Tensor
) -> list[tf.Tensor]:
    return [_header(_UPDATED, member, go, tf.cast(skipped, tf.int64)), rows]


def lookup_specs(spec: PlannerSpec, cache_rows: Sequence[int]) -> list[tf.TensorSpec]:
    """Of the message on `lookup`, for members whose caches have this many rows."""
    lengths: list[int | None] = []
    for size, rows in zip(spec.sizes, cache_rows):
        keys, moves = (size, min(size, rows)) if size >= 0 else (None, None)
        if spec.mode == MIRROR:
            lengths += [keys, keys, keys, None if moves is None else max(moves, 1), 0]
        else:
            lengths += [keys, keys, keys, moves, moves]
    if spec.peers is not None:
        ranks = spec.peers.ranks
        for size, pad_to in zip(spec.peers.own_sizes, spec.peers.pad_to):
            lengths += [ranks, ranks, pad_to * ranks if pad_to > 0 else None, _known(size)]
    return [*REPLY_SPECS, *(tf.TensorSpec([length], tf.int32) for length in lengths)]


def split_lookup(tensors: Sequence[tf.Tensor], spec: PlannerSpec) -> tuple[tf.Tensor, list[Lookup]]:
    """The message's sequence number, and each member's part."""
    width = len(Lookup._fields)
    starts = range(1, 1 + width * len(spec.sizes), width)
    return tensors[0], [Lookup(*tensors[start : start + width]) for start in starts]


def split_routes(tensors: Sequence[tf.Tensor], spec: PlannerSpec) -> list[Route]:
    width = len(Route._fields)
    starts = range(1 + len(Lookup._fields) * len(spec.sizes), len(tensors), width)
    return [Route(*tensors[start : start + width]) for start in starts]


def _known(size: int) -> int | None:
    return size if size >= 0 else None


def _one(number: tf.Tensor | int) -> tf.Tensor:
    return tf.constant([number], tf.int64) if isinstance(number, int) else tf.reshape(number, [1])


def _header(*numbers: tf.Tensor | int) -> tf.Tensor:
    if all(isinstance(number, int) for number in numbers):
        return tf.constant(numbers, tf.int64)
    return tf.concat([_one(number) for number in numbers], 0)

"""The cache in host memory that the engine owns. No row stays pinned, and updates go by key."""

from __future__ import annotations

from typing import Sequence

from mx_rec.backends.base import FetchRequest
from mx_rec.backends.cpu import CpuBackend, HostSwapper
from mx_rec.native import keyed_ops
from mx_rec.native.ops import Fetched


class KeyedBackend(CpuBackend):
    """Its shards have no `fields`. It needs no graph, so it also serves eager mode."""

    def __init__(self, preallocate: bool) -> None:
        super().__init__(preallocate)
        self.swapper = _KeyedSwapper(self, preallocate)


class _KeyedSwapper(HostSwapper):
    def fetch(self, requests: Sequence[FetchRequest]) -> list[Fetched]:
        """Each request is a batch of its own, and its `rows` are places in its keys."""
        with self._on.host_scope():
            return keyed_ops.look_up(
                [(each.batch, each.keys, each.counts, each.times) for each in requests],
                [each.shard.config.dim for each in requests],
                self._preallocate,
            )

"""Typed functions for the ops of a step on several ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from mx_rec.compat import tf
from mx_rec.native.library import library, shaped
from mx_rec.native.ops import Deduplicated


@dataclass(frozen=True, eq=False)
class ByOwner(Deduplicated):
    """Prepared keys, with each rank's together."""

    sizes: tf.Tensor  # [ranks]

    @property
    def tensors(self) -> list[tf.Tensor]:
        return [*super().tensors, self.sizes]


def group_by_owner(prepared: Deduplicated, ranks: int, pad_to: int = 0) -> ByOwner:
    """With `pad_to`, each rank's keys are padded with -1 to that many."""
    unique, counts, sizes, positions = library.mx_rec_group_by_owner(
        [ranks, pad_to], prepared.unique, prepared.counts, list(prepared.positions)
    )
    return ByOwner(
        shaped(unique, [None]),
        shaped(counts, [None]),
        [shaped(new, old.shape) for new, old in zip(positions, prepared.positions)],
        shaped(sizes, [ranks]),
    )


def token(watcher: int) -> tf.Tensor:
    """A serial number and the run's. `engine.take_token_events` tells when the tensor is freed."""
    return shaped(library.mx_rec_token(tf.constant(watcher, tf.int64)), [2])


def bind(handle: tf.Tensor, planes: Sequence[tf.Tensor]) -> tf.Tensor:
    """`handle`, once the engine knows where the cache is."""
    return shaped(library.mx_rec_bind(handle, list(planes)), [])

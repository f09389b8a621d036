"""Rows and gradients from card to card, through npu_bridge's `all_to_all_v`.

Both sides must know every length beforehand. So each key that was sent gets a row or a gradient,
with one more column that says whether it is real.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from mx_rec.backends.base import Backend
from mx_rec.compat import tf
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.transport import AllToAllSplits, Transport
from mx_rec.native.ops import Fetched, LookupGradient, RowGradient


class HcclTransport(Transport):
    def __init__(self, hccl_ops: Any, ranks: int, backend: Backend) -> None:
        self._hccl_ops, self._ranks, self._backend = hccl_ops, ranks, backend

    def rows(
        self, key: CollectiveKey, splits: Sequence[AllToAllSplits], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        with self._backend.device_scope():
            blocks = [
                tf.gather(_flagged(fetched.values, fetched.found), self._inverse_indices(split))
                for split, fetched in zip(splits, owned)
            ]
            arrived = self._all_to_all(splits, blocks, to_owners=False)
            return [Fetched(block[:, :-1], block[:, -1] > 0) for block in arrived]

    def gradients(
        self, key: CollectiveKey, splits: Sequence[AllToAllSplits], own: Sequence[RowGradient]
    ) -> list[RowGradient]:
        with self._backend.device_scope():
            blocks = [
                tf.unsorted_segment_sum(
                    _flagged(sums.values, sums.rows >= 0),
                    sums.rows,
                    split.padded_to * self._ranks or tf.reduce_sum(split.sent),
                )
                for split, sums in zip(splits, own)
            ]
            totals = []
            for split, block in zip(splits, self._all_to_all(splits, blocks, to_owners=True)):
                inverse_indices = self._inverse_indices(split)
                flags = tf.unsorted_segment_sum(block[:, -1], inverse_indices, tf.size(split.rows))
                rows = tf.where_v2(flags > 0, split.rows, -1)
                gradient = LookupGradient(inverse_indices, block[:, :-1])
                totals.append(self._backend.kernels.sum_gradients(rows, [gradient], split.dim))
            return totals

    def _inverse_indices(self, split: AllToAllSplits) -> tf.Tensor:
        return tf.reshape(split.inverse_indices, [split.padded_to * self._ranks or -1])

    def _all_to_all(
        self, splits: Sequence[AllToAllSplits], blocks: Sequence[tf.Tensor], to_owners: bool
    ) -> list[tf.Tensor]:
        """One call for all the tables: each rank's parts of them travel together."""
        ranks = self._ranks
        sent = [self._floats(split, split.sent) for split in splits]
        received = [self._floats(split, split.received) for split in splits]
        outgoing, incoming = (sent, received) if to_owners else (received, sent)
        pieces = [
            tf.split(tf.reshape(block, [-1]), sizes, num=ranks)
            for block, sizes in zip(blocks, outgoing)
        ]
        data = tf.concat([piece for of_rank in zip(*pieces) for piece in of_rank], 0)
        arrived = self._hccl_ops.all_to_all_v(data, *_layout(outgoing), *_layout(incoming))
        if all(split.padded_to for split in splits):
            sizes = [split.padded_to * (split.dim + 1) for split in splits] * ranks
        else:
            sizes = tf.reshape(tf.stack(incoming, 1), [-1])
        parts = tf.split(tf.reshape(arrived, [-1]), sizes, num=ranks * len(splits))
        joined = [tf.concat(parts[i :: len(splits)], 0) for i in range(len(splits))]
        return [
            tf.reshape(block, [split.padded_to * ranks or -1, split.dim + 1])
            for block, split in zip(joined, splits)
        ]

    def _floats(self, split: AllToAllSplits, keys: tf.Tensor) -> tf.Tensor:
        if split.padded_to:
            return tf.constant(split.padded_to * (split.dim + 1), tf.int64, [self._ranks])
        return tf.cast(keys, tf.int64) * (split.dim + 1)


def _flagged(rows: tf.Tensor, flags: tf.Tensor) -> tf.Tensor:
    return tf.concat([rows, tf.cast(flags, tf.float32)[:, None]], 1)


def _layout(sizes: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The count for each rank, and its displacement. With static shapes they are constants."""
    known = [tf.get_static_value(each) for each in sizes]
    if any(each is None for each in known):
        counts = tf.add_n(list(sizes))
        return [counts, tf.cumsum(counts, exclusive=True)]
    counts = np.sum(known, 0)
    return [tf.constant(counts), tf.constant(np.cumsum(counts) - counts)]

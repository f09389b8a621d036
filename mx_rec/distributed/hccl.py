"""Rows and gradients from card to card, through npu_bridge's `all_to_all_v`.

Both sides must know every length beforehand. So each key that was sent gets a row or a gradient,
with one more column that says whether it is real.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from mx_rec.backends.base import Backend, Fetched
from mx_rec.compat import tf
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.transport import AllToAllSplits, Sums, Transport
from mx_rec.native.ops import LookupGradient


class HcclTransport(Transport):
    def __init__(self, hccl_ops: Any, ranks: int, backend: Backend) -> None:
        self._hccl_ops, self._ranks, self._backend = hccl_ops, ranks, backend

    def rows(
        self, purpose: CollectiveKey, links: Sequence[AllToAllSplits], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        with self._backend.device_scope():
            blocks = [
                tf.gather(_flagged(fetched.values, fetched.found), self._positions(link))
                for link, fetched in zip(links, owned)
            ]
            arrived = self._all_to_all(links, blocks, to_owners=False)
            return [Fetched(block[:, :-1], block[:, -1] > 0) for block in arrived]

    def gradients(
        self, purpose: CollectiveKey, links: Sequence[AllToAllSplits], own: Sequence[Sums]
    ) -> list[Sums]:
        with self._backend.device_scope():
            blocks = [
                tf.unsorted_segment_sum(
                    _flagged(sums.values, sums.rows >= 0),
                    sums.rows,
                    link.padded_to * self._ranks or tf.reduce_sum(link.sent),
                )
                for link, sums in zip(links, own)
            ]
            totals = []
            for link, block in zip(links, self._all_to_all(links, blocks, to_owners=True)):
                inverse_indices = self._positions(link)
                reached = (
                    tf.unsorted_segment_sum(block[:, -1], inverse_indices, tf.size(link.rows)) > 0
                )
                rows = tf.where_v2(reached, link.rows, -1)
                term = LookupGradient(inverse_indices, block[:, :-1])
                totals.append(Sums(*self._backend.sum_gradients(rows, [term], link.dim)))
            return totals

    def _positions(self, link: AllToAllSplits) -> tf.Tensor:
        return tf.reshape(link.inverse_indices, [link.padded_to * self._ranks or -1])

    def _all_to_all(
        self, links: Sequence[AllToAllSplits], blocks: Sequence[tf.Tensor], to_owners: bool
    ) -> list[tf.Tensor]:
        """One call for all the tables: each rank's parts of them travel together."""
        ranks = self._ranks
        outgoing = [self._floats(link, link.sent if to_owners else link.received) for link in links]
        incoming = [self._floats(link, link.received if to_owners else link.sent) for link in links]
        pieces = [
            tf.split(tf.reshape(block, [-1]), sizes, num=ranks)
            for block, sizes in zip(blocks, outgoing)
        ]
        data = tf.concat([piece for of_rank in zip(*pieces) for piece in of_rank], 0)
        arrived = self._hccl_ops.all_to_all_v(data, *_layout(outgoing), *_layout(incoming))
        if all(link.padded_to for link in links):
            sizes = [link.padded_to * (link.dim + 1) for link in links] * ranks
        else:
            sizes = tf.reshape(tf.stack(incoming, 1), [-1])
        parts = tf.split(tf.reshape(arrived, [-1]), sizes, num=ranks * len(links))
        return [
            tf.reshape(
                tf.concat(parts[i :: len(links)], 0), [link.padded_to * ranks or -1, link.dim + 1]
            )
            for i, link in enumerate(links)
        ]

    def _floats(self, link: AllToAllSplits, keys: tf.Tensor) -> tf.Tensor:
        if link.padded_to:
            return tf.constant(link.padded_to * (link.dim + 1), tf.int64, [self._ranks])
        return tf.cast(keys, tf.int64) * (link.dim + 1)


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

"""How a step's rows go from their owners to the ranks that asked, and its gradients back."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Sequence

from mx_rec.backends.base import Backend
from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.job import Job
from mx_rec.native import rank_ops
from mx_rec.native.library import shaped
from mx_rec.native.ops import Fetched, RowGradient


@dataclass(frozen=True, eq=False)
class AllToAllSplits:
    """What the key exchange has settled for one group of lookups."""

    sent: tf.Tensor  # [ranks]: how many of this rank's keys went to each, in order.
    received: tf.Tensor  # [ranks]: how many came from each.
    inverse_indices: tf.Tensor  # Of each received key, among the distinct ones fetched here.
    rows: tf.Tensor  # The cache rows of those.
    dim: int
    row_dtype: str  # What they travel as through MPI.
    gradient_dtype: str
    is_replicated: bool  # Every rank got all of this rank's keys.
    most_asked: int | None  # What static shapes pad this rank's keys to,
    most_owned: int | None  # and the keys that it fetches.
    padded_to: int  # The length of every part of `sent` and `received`, or 0 if they vary.


class Transport(abc.ABC):
    """Each call builds one exchange."""

    @abc.abstractmethod
    def rows(
        self, key: CollectiveKey, splits: Sequence[AllToAllSplits], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        """From what this rank fetched, to the rows of the keys that it sent."""

    @abc.abstractmethod
    def gradients(
        self, key: CollectiveKey, splits: Sequence[AllToAllSplits], own: Sequence[RowGradient]
    ) -> list[RowGradient]:
        """From sums by index among the sent keys, to sums over all ranks by cache row."""


class MpiTransport(Transport):
    """Through the host's memory."""

    def __init__(self, job: Job, backend: Backend) -> None:
        self._job, self._backend = job, backend

    def rows(
        self, key: CollectiveKey, splits: Sequence[AllToAllSplits], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        listener = self._job.runs.withdrawing(key, False)
        dtypes = [tf.float32, tf.bool] * len(splits)
        with self._backend.host_scope():
            sent = rank_ops.send_rows(
                key.name,
                rank_ops.sentinel(listener.id),
                [split.row_dtype for split in splits],
                [fetched.values for fetched in owned],
                [fetched.found for fetched in owned],
                [split.inverse_indices for split in splits],
                [split.received for split in splits],
            )
            outputs = waiting.received(sent, key, listener, dtypes)
        return [
            self._backend.rows_to_device(
                shaped(values, [None, split.dim]), shaped(found, [None]), split.most_asked
            )
            for split, values, found in zip(splits, outputs[0::2], outputs[1::2])
        ]

    def gradients(
        self, key: CollectiveKey, splits: Sequence[AllToAllSplits], own: Sequence[RowGradient]
    ) -> list[RowGradient]:
        listener = self._job.runs.withdrawing(key, False)
        dtypes = [tf.int32, tf.float32] * len(splits)
        with self._backend.host_scope():
            sent = rank_ops.send_gradients(
                key.name,
                rank_ops.sentinel(listener.id),
                [split.gradient_dtype for split in splits],
                [sums.rows for sums in own],
                [sums.values for sums in own],
                [None if split.is_replicated else split.sent for split in splits],
                [split.inverse_indices for split in splits],
                [split.received for split in splits],
                [split.rows for split in splits],
                lazy=self._backend.cache_on_host,
            )
            outputs = waiting.received(sent, key, listener, dtypes)
        totals, to_device = [], self._backend.to_device
        for split, rows, values in zip(splits, outputs[0::2], outputs[1::2]):
            sums = self._backend.kernels.written_out(shaped(values, [None, split.dim]))
            rows = to_device(shaped(rows, [None]), split.most_owned, -1)
            totals.append(RowGradient(rows, to_device(sums, split.most_owned, 0.0)))
        return totals

"""How a step's rows go from their owners to the ranks that asked, and its gradients back."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Sequence

from mx_rec.backends.base import Backend, Fetched
from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.job import Job
from mx_rec.native import rank_ops
from mx_rec.native.library import shaped


@dataclass(frozen=True, eq=False)
class AllToAllSplits:
    """What the key exchange has settled for one group of lookups."""

    sent: tf.Tensor  # [ranks]: how many of this rank's keys went to each, in order.
    received: tf.Tensor  # [ranks]: how many came from each.
    inverse_indices: (
        tf.Tensor
    )  # Of each received key, among the distinct ones that this rank fetched.
    rows: tf.Tensor  # The cache rows of those.
    dim: int
    is_replicated: bool  # Every rank got all of this rank's keys.
    most_asked: int | None  # What static shapes pad this rank's keys to,
    most_owned: int | None  # and the keys that it fetches.
    padded_to: int  # The length of every part of `sent` and `received`, or 0 if they vary.


@dataclass(frozen=True, eq=False)
class Sums:
    rows: tf.Tensor  # Negative ones are padding.
    values: tf.Tensor


class Transport(abc.ABC):
    """Each call builds one exchange."""

    @abc.abstractmethod
    def rows(
        self, purpose: CollectiveKey, links: Sequence[AllToAllSplits], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        """From what this rank fetched, to the rows of the keys that it sent."""

    @abc.abstractmethod
    def gradients(
        self, purpose: CollectiveKey, links: Sequence[AllToAllSplits], own: Sequence[Sums]
    ) -> list[Sums]:
        """From sums by place among the sent keys, to sums over all ranks by cache row."""


class MpiTransport(Transport):
    """Through the host's memory."""

    def __init__(self, job: Job, backend: Backend) -> None:
        self._job, self._backend = job, backend

    def rows(
        self, purpose: CollectiveKey, links: Sequence[AllToAllSplits], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        listener, dtypes = (
            self._job.runs.withdrawing(purpose, False),
            [tf.float32, tf.bool] * len(links),
        )
        with self._backend.host_scope():
            sent = rank_ops.send_rows(
                purpose.name,
                rank_ops.sentinel(listener.id),
                [fetched.values for fetched in owned],
                [fetched.found for fetched in owned],
                [link.inverse_indices for link in links],
                [link.received for link in links],
            )
            outputs = waiting.received(sent, purpose, listener, dtypes)
        return [
            Fetched(
                self._backend.to_device(shaped(values, [None, link.dim]), link.most_asked, 0.0),
                self._backend.to_device(shaped(found, [None]), link.most_asked, False),
            )
            for link, values, found in zip(links, outputs[0::2], outputs[1::2])
        ]

    def gradients(
        self, purpose: CollectiveKey, links: Sequence[AllToAllSplits], own: Sequence[Sums]
    ) -> list[Sums]:
        listener, dtypes = (
            self._job.runs.withdrawing(purpose, False),
            [tf.int32, tf.float32] * len(links),
        )
        with self._backend.host_scope():
            sent = rank_ops.send_gradients(
                purpose.name,
                rank_ops.sentinel(listener.id),
                [sums.rows for sums in own],
                [sums.values for sums in own],
                [None if link.is_replicated else link.sent for link in links],
                [link.inverse_indices for link in links],
                [link.received for link in links],
                [link.rows for link in links],
            )
            outputs = waiting.received(sent, purpose, listener, dtypes)
        return [
            Sums(
                self._backend.to_device(shaped(rows, [None]), link.most_owned, -1),
                self._backend.to_device(shaped(values, [None, link.dim]), link.most_owned, 0.0),
            )
            for link, rows, values in zip(links, outputs[0::2], outputs[1::2])
        ]

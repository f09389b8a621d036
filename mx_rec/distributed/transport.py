"""How a step's rows go from their owners to the ranks that asked, and its gradients back."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from mx_rec.backends.base import Backend, Fetched
from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import Column, Exchanges, Purpose
from mx_rec.distributed.job import Job
from mx_rec.distributed.runs import withdrawing
from mx_rec.distributed.waiting import Work
from mx_rec.native import ops
from mx_rec.native.library import shaped


@dataclass(frozen=True, eq=False)
class Link:
    """What the key exchange has settled for one group of lookups."""

    sent: tf.Tensor  # [ranks]: how many of this rank's keys went to each, in order.
    received: tf.Tensor  # [ranks]: how many came from each.
    positions: tf.Tensor  # Of each received key, among the distinct ones that this rank fetched.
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
        self, purpose: Purpose, links: Sequence[Link], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        """From what this rank fetched, to the rows of the keys that it sent."""

    @abc.abstractmethod
    def gradients(self, purpose: Purpose, links: Sequence[Link], own: Sequence[Sums]) -> list[Sums]:
        """From sums by place among the sent keys, to sums over all ranks by cache row."""


class MpiTransport(Transport):
    """Through the host's memory."""

    def __init__(self, job: Job, backend: Backend) -> None:
        self._job, self._backend = job, backend

    def rows(
        self, purpose: Purpose, links: Sequence[Link], owned: Sequence[Fetched]
    ) -> list[Fetched]:
        exchanges = self._job.part(Exchanges)

        def work(run: int, *arrays: np.ndarray) -> Work:
            columns = []
            for values, found, positions, received in zip(*[iter(arrays)] * 4):
                sizes = received.tolist()
                columns += [Column(values, sizes), Column(found.take(positions), sizes)]
            return (yield exchanges.start(purpose, columns)).arrays

        with self._backend.host_scope():
            inputs, dtypes = [], [tf.float32, tf.bool] * len(links)
            for link, fetched in zip(links, owned):
                values = ops.expand(fetched.values, link.positions)
                inputs += [values, fetched.found, link.positions, link.received]
            outputs = waiting.op(work, inputs, dtypes, withdrawing(self._job, purpose, False))
        return [
            Fetched(
                self._backend.to_device(shaped(values, [None, link.dim]), link.most_asked, 0.0),
                self._backend.to_device(shaped(found, [None]), link.most_asked, False),
            )
            for link, values, found in zip(links, outputs[0::2], outputs[1::2])
        ]

    def gradients(self, purpose: Purpose, links: Sequence[Link], own: Sequence[Sums]) -> list[Sums]:
        exchanges, is_replicated = self._job.part(Exchanges), [link.is_replicated for link in links]

        def work(run: int, *arrays: np.ndarray) -> Work:
            parts = list(zip(*[iter(arrays)] * 5))
            columns = []
            for (places, sums, sent, _, _), to_all in zip(parts, is_replicated):
                columns += _by_owner(places, sums, None if to_all else sent)
            gathered, outputs = (yield exchanges.start(purpose, columns)), []
            for i, (_, _, _, received, positions) in enumerate(parts):
                places = gathered.arrays[2 * i] + _starts(received).repeat(gathered.sizes[2 * i])
                outputs += [positions.take(places), gathered.arrays[2 * i + 1]]
            return outputs

        inputs, dtypes = [], [tf.int32, tf.float32] * len(links)
        for link, sums in zip(links, own):
            inputs += [sums.rows, sums.values, link.sent, link.received, link.positions]
        with self._backend.host_scope():
            outputs = waiting.op(work, inputs, dtypes, withdrawing(self._job, purpose, False))
            totals = [
                ops.sum_gradients(link.rows, [ops.Term(positions, values)], link.dim)
                for link, positions, values in zip(links, outputs[0::2], outputs[1::2])
            ]
        return [
            Sums(
                self._backend.to_device(rows, link.most_owned, -1),
                self._backend.to_device(values, link.most_owned, 0.0),
            )
            for link, (rows, values) in zip(links, totals)
        ]


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes, dtype=np.int32) - sizes


def _by_owner(places: np.ndarray, sums: np.ndarray, sent: Any) -> list[Column]:
    """Each gradient with its key's place in what the owner got from this rank."""
    if places.size and (places[0] < 0 or (places[1:] < places[:-1]).any()):
        order = np.argsort(places)[np.count_nonzero(places < 0) :]
        places, sums = places[order], sums[order]
    if sent is None:
        return [Column(places), Column(sums)]
    starts = _starts(sent)
    sizes = np.diff(np.append(np.searchsorted(places, starts), places.size))
    return [Column(places - starts.repeat(sizes), sizes.tolist()), Column(sums, sizes.tolist())]

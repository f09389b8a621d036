"""The contract between tables and the device that holds their caches."""

from __future__ import annotations

import abc
import enum
from dataclasses import dataclass
from typing import Callable, ContextManager, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.native import ops
from mx_rec.native.ops import LookupGradient


@dataclass(frozen=True, eq=False)
class TableShard:
    """One table on this rank, as a backend sees it."""

    name: str
    rows: int
    dim: int
    handle: tf.Tensor
    planes: Sequence[tf.Variable]  # The variable, then slots: all for a swap, a rule's own for it.
    places: Sequence[int] = ()  # Of `planes` in a record.


@dataclass(frozen=True, eq=False)
class FetchRequest:
    cache: TableShard
    keys: tf.Tensor  # [unique]
    counts: tf.Tensor  # [unique], or empty if the table keeps no history.
    times: tf.Tensor  # int64. The largest counts. May be empty.
    most_keys: int | None = None  # What static shapes pad `keys` to, if that is known.


@dataclass(frozen=True, eq=False)
class Fetched:
    """With static shapes each is longer than the keys, by entries that are not found."""

    values: tf.Tensor  # [unique, dim]; zeros for a key with no row.
    found: tf.Tensor  # [unique]
    rows: tf.Tensor = None  # [unique]: where each gradient goes, or -1. None unless training.


class Algorithm(enum.IntEnum):
    """Each takes the learning rate, and then the parameters listed. Graphs store the numbers."""

    SGD = 0  # weight_decay
    ADAGRAD = 1
    ADAM = 2  # beta1, beta2, epsilon. The learning rate has the bias correction in it.
    FTRL = 3  # learning_rate_power, l1, l2, l2_shrinkage


@dataclass(frozen=True, eq=False)
class OptimizerSpec:
    algorithm: Algorithm
    parameters: Sequence[tf.Tensor]  # float32 scalars.
    skip_non_finite: bool = False


@dataclass(frozen=True, eq=False)
class UpdateRequest:
    cache: TableShard
    rows: tf.Tensor  # Distinct.
    gradients: tf.Tensor


class Backend(abc.ABC):
    """Builds the ops of a step in the default graph. Each graph has its own."""

    name: str

    @abc.abstractmethod
    def host_scope(self) -> ContextManager[object]:
        """For the engine's ops, and whatever else must stay on the host."""

    @abc.abstractmethod
    def device_scope(self) -> ContextManager[object]:
        """For the cache and the rows taken from it."""

    @abc.abstractmethod
    def blank_plane(self, rows: int, dim: int) -> tf.Tensor:
        """The starting value of a cache or a slot."""

    @abc.abstractmethod
    def fetch(self, requests: Sequence[FetchRequest]) -> list[Fetched]:
        """Counts, admits and swaps in the keys. `rows` exist only once every swap is done."""

    @abc.abstractmethod
    def read(self, cache: TableShard, keys: tf.Tensor, most_keys: int | None = None) -> Fetched:
        """Changes nothing. The cache may yet gain slots."""

    @abc.abstractmethod
    def expand(self, values: tf.Tensor, inverse_indices: tf.Tensor) -> tf.Tensor:
        """`values[positions]`. It needs no gradient."""

    @abc.abstractmethod
    def pool(
        self,
        values: tf.Tensor,
        inverse_indices: tf.Tensor,
        bags: tf.Tensor,
        weights: tf.Tensor | None,
        bag_count: tf.Tensor,
    ) -> tf.Tensor:
        """See `native.ops.pool`. It needs a gradient for `weights` alone."""

    @abc.abstractmethod
    def sum_gradients(
        self, rows: tf.Tensor, terms: Sequence[LookupGradient], dim: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """See `native.ops.sum_gradients`. With static shapes, what it leaves out is -1 and zeros."""

    @abc.abstractmethod
    def merge_rows(
        self, rows: tf.Tensor, gradients: tf.Tensor, dim: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Sums the gradients of repeated rows. Negative rows go as in `sum_gradients`."""

    @abc.abstractmethod
    def update(self, rule: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        """Fails, and changes nothing, if another step has begun since these rows were fetched."""

    @abc.abstractmethod
    def show_to_host(self, cache: TableShard) -> tf.Operation:
        """After this op the engine can read every cached record, as a save must."""

    def evict(self, cache: TableShard) -> tf.Tensor:
        """Drops the keys that are too old, and gives their number."""
        with self.host_scope():
            return ops.evict(cache.handle)

    def accumulate(
        self,
        cache: TableShard,
        rows: tf.Tensor,
        gradients: tf.Tensor,
        place: tf.Tensor,
        micro_batches: int,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """See `native.ops.accumulate`."""
        with self.host_scope():
            return ops.accumulate(cache.handle, rows, gradients, place, micro_batches)

    def lease(self, cache: TableShard, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """See `native.ops.lease`."""
        with self.host_scope():
            return ops.lease(cache.handle, rows)

    def release(self, cache: TableShard, lease: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        """Ends a lease, under which `rows` of any plane may have changed."""
        with self.host_scope():
            return ops.release(lease)

    def serve_gather(  # noqa: B027
        self, cache: TableShard, plane: tf.Variable, gather: tf.Operation
    ) -> None:
        """Makes a stock gather of `plane`, at this step's rows, find them up to date."""

    def to_device(self, tensor: tf.Tensor, most_keys: int | None, fill: object = 0) -> tf.Tensor:
        """A host tensor with an entry for each key, padded as `fetch` and `read` pad theirs."""
        return tensor

    def with_shape(self, tensor: tf.Tensor) -> tf.Tensor:
        """A host op's result. Python knows its shape, and a compiler of the graph now does too."""
        return tensor

    def as_indices(self, cache: TableShard, rows: tf.Tensor) -> tf.Tensor:
        """The rows of a gradient, as stock ops can index the cache with them."""
        return rows

    def only_if(self, condition: tf.Tensor, term: LookupGradient) -> LookupGradient:
        """`term`, or one that reaches no row."""
        count = tf.size(term.inverse_indices) * tf.cast(condition, tf.int32)
        if term.bags is None:
            return LookupGradient(term.inverse_indices[:count], term.gradient[:count])
        weights = None if term.weights is None else term.weights[:count]
        return LookupGradient(
            term.inverse_indices[:count], term.gradient, term.bags[:count], weights
        )

    def conditionally(
        self, condition: tf.Tensor, build: Callable[[], tf.Operation]
    ) -> tf.Operation:
        """What `build` makes holds only if `condition` does. Else it must give tables no rows."""
        return graphs.only_if(condition, build)

    def on_session(self, session: tf.Session) -> None:  # noqa: B027
        """Refuses a session whose settings this backend cannot serve."""

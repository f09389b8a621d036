"""The contract between tables and the device that holds their caches."""

from __future__ import annotations

import abc
import enum
from dataclasses import dataclass, field
from typing import Callable, Sequence, Tuple

import numpy as np

from mx_rec.backends.placement import Placement
from mx_rec.compat import graphs, tf
from mx_rec.config.table import TableConfig
from mx_rec.native import ops, staged_ops
from mx_rec.native.ops import Fetched, LookupGradient


@dataclass(frozen=True, eq=False)
class TableShard:
    """One rank's part of a table. The engine has its keys, and the records that are not cached."""

    config: TableConfig
    handle: tf.Tensor
    fields: Sequence[tf.Variable]  # The cache: [cache rows, width] for each field of a record.


@dataclass(frozen=True, eq=False)
class FetchRequest:
    shard: TableShard
    batch: tf.Tensor  # From `ops.batch`. It pins the rows until the table's next batch begins.
    keys: tf.Tensor  # [unique]
    counts: tf.Tensor  # [unique], or empty if the table keeps no history.
    times: tf.Tensor  # int64. The largest counts. May be empty.
    most_keys: int | None = None  # What static shapes pad `keys` to, if that is known.
    in_place: bool = False  # Only `Kernels` will take the values, so they may be lazy.


@dataclass(frozen=True, eq=False)
class UpdateRequest:
    shard: TableShard
    batch: tf.Tensor  # The one that fetched the rows.
    rows: tf.Tensor  # Distinct.
    gradients: tf.Tensor
    field_indices: Sequence[int]  # What it may write: the weights, then the optimizer's slots.

    @property
    def fields(self) -> list[tf.Variable]:
        return [self.shard.fields[index] for index in self.field_indices]


# Limits of the formulas' parameters, which are float32.
BELOW_ONE = 1 - 2**-24
# A row-wise formula divides the learning rate by it, which must not overflow.
LEAST_DIVISOR = 1e-30


class Algorithm(enum.IntEnum):
    """Each takes the learning rate, and then the parameters listed. Graphs store the numbers.

    All but SGD may take one more, `decay`: the part of itself that a row loses before the formula.
    """

    SGD = 0  # weight_decay
    ADAGRAD = 1
    ADAM = 2  # beta1, beta2, epsilon. The learning rate has the bias correction in it.
    FTRL = 3  # learning_rate_power, l1, l2, l2_shrinkage
    ROWWISE_ADAGRAD = 4  # epsilon
    ROWWISE_ADAM = 5  # As ADAM.


@dataclass(frozen=True, eq=False)
class OptimizerSpec:
    algorithm: Algorithm
    parameters: Sequence[tf.Tensor]  # float32 scalars.
    skip_non_finite: bool = False


class Kernels(abc.ABC):
    """The arithmetic of a step, on tensors. It knows no key and no tier."""

    def __init__(self, placement: Placement) -> None:
        self._on = placement

    @abc.abstractmethod
    def expand(self, values: tf.Tensor, inverse_indices: tf.Tensor) -> tf.Tensor:
        """`values[inverse_indices]`. It needs no gradient."""

    @abc.abstractmethod
    def pool(self, values: tf.Tensor, inverse_indices: tf.Tensor, bags: ops.Bags) -> tf.Tensor:
        """See `native.ops.pool`. It needs a gradient for the bags' weights alone."""

    @abc.abstractmethod
    def sum_gradients(
        self, rows: tf.Tensor, gradients: Sequence[LookupGradient], dim: int
    ) -> ops.RowGradient:
        """See `native.ops.sum_gradients`. With static shapes, what it leaves out is -1 and zeros."""

    def written_out(self, values: tf.Tensor) -> tf.Tensor:
        """Rows that any op can take, from those that may be lazy."""
        return values

    def keep_in_place(self, values: tf.Tensor) -> None:
        """Call it on an Identity of rows that may be lazy, which no other device may copy."""
        return None

    def unsummed(self, gradient: ops.RowGradient) -> ops.RowGradient:
        """For an update alone: perhaps a twin of a `sum_gradients` result, with lazy sums."""
        return gradient

    @abc.abstractmethod
    def merge_rows(self, rows: tf.Tensor, gradients: tf.Tensor, dim: int) -> ops.RowGradient:
        """Sums the gradients of repeated rows. Negative rows go as in `sum_gradients`."""

    @abc.abstractmethod
    def only_if(self, condition: tf.Tensor, gradient: LookupGradient) -> LookupGradient:
        """`gradient`, or one that reaches no row."""


class Swapper(abc.ABC):
    """Brings a batch's records into the cache, and keeps them there until they are updated."""

    def __init__(self, placement: Placement) -> None:
        self._on = placement

    @abc.abstractmethod
    def allocate(self, config: TableConfig, width: int) -> tf.Tensor:
        """The starting value of one field of a cache."""

    @abc.abstractmethod
    def fetch(self, requests: Sequence[FetchRequest]) -> list[Fetched]:
        """Counts, admits and swaps in the keys. `rows` exist only once every swap is done."""

    @abc.abstractmethod
    def read(self, shard: TableShard, keys: tf.Tensor, most_keys: int | None) -> Fetched:
        """Changes nothing. The table may yet gain slots."""

    @abc.abstractmethod
    def update(self, spec: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        """Fails, and changes nothing, if another batch has begun since these rows were fetched."""

    @abc.abstractmethod
    def lease(self, request: UpdateRequest) -> tuple[tf.Tensor, tf.Tensor]:
        """For an update made of stock ops: a lease, and the rows, which keep their keys under it.

        An `update` of just those rows may come before the release, to round 16-bit weights.
        """

    @abc.abstractmethod
    def release(self, request: UpdateRequest, lease: tf.Tensor) -> tf.Operation:
        """Ends a lease. `request` has the leased rows."""

    def accumulate(self, request: UpdateRequest, index: tf.Tensor, count: int) -> ops.RowGradient:
        """See `native.ops.accumulate`."""
        with self._on.host_scope():
            return ops.accumulate(request.batch, request.rows, request.gradients, index, count)

    def flush(self, shard: TableShard) -> tf.Operation:
        """After this op the engine can read every cached record, as a save must."""
        with self._on.host_scope():
            return tf.no_op()

    def evict(self, shard: TableShard) -> tf.Tensor:
        """Drops the keys that are too old, and gives their number."""
        with self._on.host_scope():
            return ops.evict(shard.handle)

    def between_steps(
        self,
        shard: TableShard,
        inputs: Sequence[tf.Tensor],
        build: Callable[[], list[tf.Tensor]],
        reads_rows: bool,
    ) -> list[tf.Tensor]:
        """The results of the host ops of `build`, which may free cache rows, or else read them."""
        with self._on.host_scope():
            with tf.control_dependencies([tf.identity(x) for x in (shard.handle, *inputs)]):
                flushed = self.flush(shard)
            with tf.control_dependencies([flushed]):
                return build()

    def serve_gather(  # noqa: B027
        self, name: str, batch: tf.Tensor, field: int, gather: tf.Operation
    ) -> None:
        """Makes a stock gather of a table's field, at the batch's rows, find them up to date."""

    def as_indices(self, shard: TableShard, rows: tf.Tensor) -> tf.Tensor:
        """The rows of a gradient, as stock ops can index the cache with them."""
        return rows


@dataclass(frozen=True)
class StagingOptions:
    swap: str  # As for `init`.
    shared_memory: bool
    timeout_seconds: float
    device_id: int = 0


@dataclass(frozen=True, eq=False)
class Routing:
    """Has a staged fetch send its requests' keys to their owners, and fetch those that come here."""

    name: str  # This and the next three are as in `staged_ops.Peers`.
    ranks: int
    most_own_keys: Sequence[int | None]  # The requests' `most_keys` are for the keys that come.
    pad_to: Sequence[int]
    sentinel: tf.Tensor | None
    routes: list[staged_ops.Route] = field(default_factory=list)  # The fetch adds them.


# From a table's handle number and unique keys, to their rows and whether each was found.
ReadRows = Callable[[int, np.ndarray], Tuple[np.ndarray, np.ndarray]]


class Stager(abc.ABC):
    """Swaps that a planner prepares ahead of the step. See docs/staged-swaps.md."""

    def __init__(self, options: StagingOptions) -> None:
        self.options = options
        self.staged: set[str] = set()
        self.in_step: dict[str, str] = {}  # The other trained tables, each with why it is.
        self.host_reads: dict[
            str, str
        ] = {}  # Reads of a dataset's keys by a host op: their tables.

    def keep_in_step(self, name: str, reason: str) -> None:
        """`reason` follows "it". Lookups that are staged already stay so."""
        self.in_step.setdefault(name, reason)

    def request_keys(self, keys: ops.Deduplicated, most_keys: int | None) -> ops.Deduplicated:
        """In the form that the step sends them to the host. Its ops are pure."""
        return keys

    @abc.abstractmethod
    def fetch(
        self, requests: Sequence[FetchRequest], routing: Routing | None = None
    ) -> list[Fetched]:
        """As `Swapper.fetch`, for one request of each table. It changes no op that exists."""

    def adopt(self, name: str) -> Sequence[tf.Tensor]:
        """Switches a fetched table to its planner. Gives what its initializer and restores must run."""
        self.staged.add(name)
        return ()

    def read(
        self, shard: TableShard, keys: tf.Tensor, most_keys: int | None, read: ReadRows
    ) -> Fetched:
        """As `Swapper.read`, with no host op. Only a backend that `is_clustered` needs that."""
        raise NotImplementedError

    def offload(self, ends: Sequence[tf.Operation]) -> None:  # noqa: B027
        """Once the graph is rewritten: gives the device all that it can run before these ops."""


class Backend(Placement):
    """Where one graph's ops run, and with which kernels and swaps. Callers ask what it can do."""

    name: str
    kernels: Kernels
    swapper: Swapper
    stager: Stager | None = None
    # The engine can reach the cache by itself, and so outside a step.
    cache_on_host = False
    # A compiler joins the device's ops into clusters, and sees no mutex or branch between them.
    is_clustered = False

    def collectives(self) -> object | None:
        """`hccl_ops`, or the like, if the devices of several ranks reach each other directly."""
        return None

    def conditionally(
        self, condition: tf.Tensor, build: Callable[[], tf.Operation]
    ) -> tf.Operation:
        """What `build` makes holds only if `condition` does. Else it must give tables no rows."""
        return graphs.only_if(condition, build)

    def on_session(self, session: tf.Session) -> None:
        """Refuses a session whose settings this backend cannot serve."""

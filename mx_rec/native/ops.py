"""Typed functions for the ops of a table's life and of a step. See docs/architecture.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.native.library import as_bytes, library, shaped

NO_KEY = -1
# For narrower rows, sorting the gradients costs more than writing out their sums.
_LEAST_SORTED_DIM = 32

for _op_type in ("Refuse", "Fetch", "FetchInPlace", "Read", "Expand", "WriteOut"):
    tf.no_gradient(f"MxRec{_op_type}")


@dataclass(frozen=True, eq=False)
class Deduplicated:
    """One group's keys, deduplicated."""

    unique: tf.Tensor
    counts: tf.Tensor  # Of each unique key; empty unless they were asked for.
    inverse_indices: Sequence[tf.Tensor]  # For each lookup, in its keys' shape: places in `unique`.
    sizes: tf.Tensor | None = None  # If each rank's keys stand together: how many it has.

    @property
    def tensors(self) -> list[tf.Tensor]:
        sizes = [] if self.sizes is None else [self.sizes]
        return [self.unique, self.counts, *self.inverse_indices, *sizes]


@dataclass(frozen=True, eq=False)
class KeysToDeduplicate:
    lookups: Sequence[tf.Tensor]  # int64, any shapes.
    with_counts: bool = False
    read_ahead_table_id: int = 0


class Fetched(NamedTuple):
    """With static shapes each is longer than the keys, by entries that are not found."""

    values: tf.Tensor  # [unique, dim]; zeros for a key with no row.
    found: tf.Tensor  # [unique]
    rows: tf.Tensor = None  # [unique]: where each gradient goes, or -1. None unless training.

    def after(self, events: Sequence[object]) -> Fetched:
        with tf.control_dependencies(events):
            return Fetched(*(None if part is None else tf.identity(part) for part in self))


class Bags(NamedTuple):
    """How a pooled lookup's keys fall into the rows of its result."""

    of_keys: tf.Tensor
    weights: tf.Tensor | None
    number: tf.Tensor


class LookupGradient(NamedTuple):
    """What one lookup adds to its group's gradient."""

    inverse_indices: tf.Tensor  # [n]
    values: tf.Tensor  # [n, dim], or [bags, dim] if the lookup is pooled.
    bags: tf.Tensor | None = None
    weights: tf.Tensor | None = None


class RowGradient(NamedTuple):
    rows: tf.Tensor  # Distinct. Negative ones are padding.
    values: tf.Tensor

    @staticmethod
    def shaped(rows: tf.Tensor, values: tf.Tensor, dim: int) -> RowGradient:
        return RowGradient(shaped(rows, [None]), shaped(values, [None, dim]))


def empty(dtype: tf.DType) -> tf.Tensor:
    return tf.constant(np.empty(0, dtype.as_numpy_dtype))


def _or_empty(tensor: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    return empty(dtype) if tensor is None else tensor


def _is_absent(tensor: tf.Tensor) -> bool:
    """Whether `_or_empty` stood in for it."""
    return bool(tensor.shape.is_fully_defined() and tensor.shape.num_elements() == 0)


def table(config: tf.Tensor) -> tf.Tensor:
    """The handle of a table that the session opens on first use, and owns."""
    return shaped(library.mx_rec_table(as_bytes(config), name="handle"), [])


def batch(handle: tf.Tensor) -> tf.Tensor:
    """The handle of a new batch. It begins at its first fetch, and ends when another begins."""
    return shaped(library.mx_rec_batch(handle, name="batch"), [2])


def reset(handle: tf.Tensor) -> tf.Operation:
    return library.mx_rec_reset(handle)


def allocate(rows: int, dim: int, at_once: bool, first_rows: int = 0) -> tf.Tensor:
    """Zeros, which take RAM as they are used unless it is taken `at_once`: for `first_rows`, if any."""
    how = [] if not at_once else [1, first_rows] if first_rows else [1]
    request = tf.constant([rows, dim, *how], tf.int64)
    return shaped(library.mx_rec_allocate(request), [rows, dim])


def evict(handle: tf.Tensor) -> tf.Tensor:
    return shaped(library.mx_rec_evict(handle), [])


def set_threshold(handle: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    return shaped(library.mx_rec_set_threshold(handle, threshold), threshold.shape)


def count_with(handle: tf.Tensor, leader: tf.Tensor) -> tf.Tensor:
    """`handle`, once its table shares its counts with all that have this leader."""
    return shaped(library.mx_rec_count_with(handle, leader), [])


def refuse(message: str) -> Fetched:
    """A float, a bool and an int32 tensor of any shape, each of which fails with `message`."""
    values, rows, found = library.mx_rec_refuse(as_bytes(message))
    return Fetched(values, found, rows)


def fail(message: str | tf.Tensor, is_bad_argument: bool = False) -> tf.Operation:
    """Fails with `message`, as a FailedPreconditionError or else an InvalidArgumentError."""
    return library.mx_rec_fail(as_bytes(message), is_bad_argument)


def deduplicate(groups: Sequence[KeysToDeduplicate]) -> list[Deduplicated]:
    settings = [[len(g.lookups), int(g.with_counts), g.read_ahead_table_id] for g in groups]
    keys = [lookup for group in groups for lookup in group.lookups]
    unique, counts, inverse_indices = library.mx_rec_prepare(
        tf.constant(settings, tf.int64), keys, G=len(groups)
    )
    remaining = (shaped(tensor, lookup.shape) for tensor, lookup in zip(inverse_indices, keys))
    return [
        Deduplicated(
            shaped(unique[i], [None]),
            shaped(counts[i], [None]),
            [next(remaining) for _ in group.lookups],
        )
        for i, group in enumerate(groups)
    ]


def unique(keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    (result,) = deduplicate([KeysToDeduplicate([keys])])
    return result.unique, result.inverse_indices[0]


def fetch(
    groups: Sequence[Sequence[tf.Tensor]],
    fields: Sequence[tf.Tensor],
    dims: Sequence[int],
    in_place: bool = False,
) -> list[Fetched]:
    """A group is a batch, keys, counts and times. `fields` has each group's whole cache in turn.

    `in_place`, the values are lazy: only `expand`, `pool` and `written_out` can take them.
    """
    op = library.mx_rec_fetch_in_place if in_place else library.mx_rec_fetch
    outputs = op(*map(list, zip(*groups)), list(fields))
    return [
        Fetched(shaped(values, [None, dim]), shaped(found, [None]), shaped(rows, [None]))
        for dim, values, rows, found in zip(dims, *outputs)
    ]


def update(
    algorithm: int,
    skip_non_finite: bool,
    parameters: Sequence[tf.Tensor],
    tables: Sequence[Sequence[tf.Tensor]],
    fields: Sequence[tf.Tensor],
) -> tf.Operation:
    """A table is a batch, rows and gradients. `fields` has each one's weights and slots in turn."""
    settings = [int(algorithm), int(skip_non_finite), len(tables)]
    columns = map(list, zip(*tables))
    return library.mx_rec_update(settings, tf.stack(list(parameters)), *columns, list(fields))


def read(handle: tf.Tensor, keys: tf.Tensor, dim: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The keys' rows, and whether each has one."""
    values, found = library.mx_rec_read(handle, keys)
    return shaped(values, [None, dim]), shaped(found, [None])


def may_be_lazy(tensor: tf.Tensor) -> bool:
    """Whether it may be lazy rows, now or once it is bound."""
    source = tensor.op
    while source.type == "Identity":
        source = source.inputs[0].op
    makers = ("MxRecFetchInPlace", "MxRecSortGradients", "MxRecReceive", "MxRecRefuse")
    return tensor.dtype == tf.float32 and tensor.shape.ndims == 2 and source.type in makers


def written_out(values: tf.Tensor) -> tf.Tensor:
    """Rows that any op can take, from those that may be lazy. Real ones are not copied."""
    return shaped(library.mx_rec_write_out(values), values.shape)


def expand(values: tf.Tensor, inverse_indices: tf.Tensor) -> tf.Tensor:
    shape = inverse_indices.shape.concatenate(values.shape[1:])
    return shaped(library.mx_rec_expand(values, inverse_indices), shape)


def pool(values: tf.Tensor, inverse_indices: tf.Tensor, bags: Bags) -> tf.Tensor:
    """Weighted sums [bags, dim]. Its gradient reaches the weights, and not `values`."""
    weights = _or_empty(bags.weights, tf.float32)
    sums = library.mx_rec_pool(values, inverse_indices, bags.of_keys, weights, bags.number)
    return shaped(sums, [None, values.shape.as_list()[1]])


@tf.RegisterGradient("MxRecPool")
def _pool_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    values, inverse_indices, bags, weights, _ = op.inputs
    if _is_absent(weights):
        return [None] * 5
    values = written_out(values)
    result = library.mx_rec_pool_weight_gradient(values, inverse_indices, bags, weights, gradient)
    return [None, None, None, shaped(result, weights.shape), None]


@tf.RegisterGradient("MxRecPoolWeightGradient")
def _pool_weight_gradient_gradient(
    op: tf.Operation, of_weights: tf.Tensor
) -> list[tf.Tensor | None]:
    values, inverse_indices, bags, _, gradient = op.inputs
    return [None] * 4 + [
        pool(values, inverse_indices, Bags(bags, of_weights, tf.shape(gradient)[0]))
    ]


def sum_gradients(rows: tf.Tensor, gradients: Sequence[LookupGradient], dim: int) -> RowGradient:
    """The entries of `rows` that some lookup reaches, less the negative ones, and their sums."""
    no_bags, no_weights = empty(tf.int32), empty(tf.float32)
    summed_rows, sums = library.mx_rec_sum_gradients(
        rows,
        dim,
        [each.inverse_indices for each in gradients],
        [each.values for each in gradients],
        [no_bags if each.bags is None else each.bags for each in gradients],
        [no_weights if each.weights is None else each.weights for each in gradients],
    )
    return RowGradient.shaped(summed_rows, sums, dim)


def unsummed(gradient: RowGradient) -> RowGradient:
    """If it comes straight from `sum_gradients`, a twin whose sums are lazy, for `update` to make."""
    op = gradient.values.op
    if op.type == "MxRecWriteOut":  # The ranks' sums, which are lazy before it.
        return RowGradient(gradient.rows, op.inputs[0])
    if op.type != "MxRecSumGradients" or gradient.rows is not op.outputs[0]:
        return gradient
    dim = gradient.values.shape.as_list()[1]
    if dim < _LEAST_SORTED_DIM:
        return gradient
    with tf.control_dependencies(op.control_inputs):
        rows, sums = library.mx_rec_sort_gradients(*_arguments_of_sum(op))
    return RowGradient.shaped(rows, sums, dim)


def _arguments_of_sum(op: tf.Operation) -> list[Any]:
    (rows, dim, *lists), count = op.inputs, op.get_attr("N")
    return [rows, dim, *(lists[i : i + count] for i in range(0, len(lists), count))]


@tf.RegisterGradient("MxRecSumGradients")
def _sum_gradients_gradient(
    op: tf.Operation, _: object, of_sums: tf.Tensor
) -> list[tf.Tensor | None]:
    """For a loss that has a table's gradient in it."""
    rows, dim, inverse_indices, gradients, bags, weights = _arguments_of_sum(op)
    count = len(gradients)
    every = tf.concat(inverse_indices, 0)
    uses = tf.unsorted_segment_sum(tf.ones_like(every), every, tf.size(rows))
    kept = tf.cast(tf.where_v2((uses > 0) & (rows >= 0)), tf.int32)
    of_unique = tf.scatter_nd(kept, tf.convert_to_tensor(of_sums), [tf.size(rows), dim])
    of_gradients, of_weights = [], []
    for each in map(LookupGradient, inverse_indices, gradients, bags, weights):
        of_keys, of_weight = tf.gather(of_unique, each.inverse_indices), None
        if not _is_absent(each.weights):
            of_weight = tf.reduce_sum(of_keys * tf.gather(each.values, each.bags), 1)
            of_keys *= tf.expand_dims(each.weights, 1)
        if not _is_absent(each.bags):
            of_keys = tf.unsorted_segment_sum(of_keys, each.bags, tf.shape(each.values)[0])
        of_gradients.append(of_keys)
        of_weights.append(of_weight)
    return [None] * (2 + count) + of_gradients + [None] * count + of_weights


def accumulate(
    batch: tf.Tensor, rows: tf.Tensor, gradients: tf.Tensor, index: tf.Tensor, count: int
) -> RowGradient:
    """For the last of `count` micro-batches, the rows and their sums over all; otherwise no rows."""
    summed_rows, sums = library.mx_rec_accumulate(batch, rows, gradients, index, count)
    return RowGradient.shaped(summed_rows, sums, gradients.shape.as_list()[1])


def lease(batch: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A lease to pass to `release`, and `rows`, which keep their keys until then."""
    held, leased_rows = library.mx_rec_lease(batch, rows)
    return shaped(held, []), shaped(leased_rows, rows.shape)


def release(held: tf.Tensor) -> tf.Operation:
    return library.mx_rec_release(held)


def pin_thread(cpus: Sequence[int]) -> tf.Operation:
    """Keeps the thread that runs it on these CPUs."""
    return library.mx_rec_pin_thread(cpus)

"""Routes the gradients of lookups to their table's variable.

TensorFlow would add up a table's gradients by concatenating them, which copies every one. So they
do not flow through its backward pass at all. Each lookup, group and table has a *tap*, an `IdentityN`
with a gradient function of ours, and a scalar *thread* runs from the variable through the taps. A tap
passes a marker back along the thread, and notes here what the marker stands for. The table's tap
thus learns exactly which lookups gave a gradient, and sums them in one op.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.compat.walks import reach
from mx_rec.constants import constants
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.native.ops import LookupGradient
from mx_rec.v1 import graph_model
from mx_rec.v1.lookups.group import Group, Lookup

if TYPE_CHECKING:
    from mx_rec.embedding.route import GroupGradient
    from mx_rec.v1.table import Table


@dataclass(frozen=True, eq=False)
class Bags:
    """How a pooled lookup's keys fall into the rows of its result."""

    of_keys: tf.Tensor
    weights: tf.Tensor | None
    count: tf.Tensor


@dataclass(frozen=True, eq=False)
class _TappedLookup:
    order: int
    lookup: Lookup
    group: Group
    bags: Bags | None
    is_hoisted: bool


class _Notes:
    def __init__(self) -> None:
        self.order = itertools.count()
        self.owners: dict[tf.Operation, Any] = {}
        self.markers: dict[tf.Operation, tuple[int, Any]] = {}
        self.threads: dict[Group, tf.Tensor] = {}
        self.group_order: dict[Group, int] = {}
        self.group_of_address: dict[tf.Operation, Group] = {}
        self.terms_of_dense: dict[tf.Operation, Sequence[LookupGradient]] = {}
        # For each dense gradient: its group, and the unique rows that it is a gradient of.
        self.reached: dict[tf.Operation, tuple[Group, tf.Tensor]] = {}
        # For each weighted lookup: the gradient of its result, in the latest backward pass.
        self.upstream: dict[_TappedLookup, tf.Tensor] = {}
        self.distinct_rows: dict[tuple[tf.Operation, int], Table] = {}


def _notes(graph: tf.Graph) -> _Notes:
    return graph_model.of(graph).attached(_Notes)


def _tap(tensors: list[tf.Tensor], gradient_name: str, owner: object) -> list[tf.Tensor]:
    outputs = tf.identity_n(tensors, name="tap")
    graphs.set_gradient(outputs[0].op, gradient_name)
    _notes(outputs[0].graph).owners[outputs[0].op] = owner
    return outputs


def _owner_of(op: tf.Operation) -> Any:
    owner = _notes(op.graph).owners.get(op)
    if owner is None:
        raise RuntimeError(
            f"'{op.name}' belongs to a table in an imported graph, which cannot take new gradients. "
            "Build the model with create_table and sparse_lookup, and restore its checkpoint."
        )
    return owner


def _marker(order: int, meaning: object) -> tf.Tensor:
    marker = tf.constant(0.0, name="marker")
    _notes(marker.graph).markers[marker.op] = (order, meaning)
    return marker


def _meanings(total: tf.Tensor) -> list[Any]:
    """What the markers that were added up to `total` stand for, in the order of the model."""
    markers = _notes(total.graph).markers
    sums = ("Add", "AccumulateN", "Identity")
    ops = reach([total.op], lambda op: _inputs_of(op) if op.type.startswith(sums) else ())
    found = [markers[op] for op in ops if op in markers]
    return [meaning for _, meaning in sorted(found, key=lambda entry: entry[0])]


def _inputs_of(op: tf.Operation) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs]


def _behind_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


# The table.


def tap_table(table: Table) -> tf.Tensor:
    """The start of the table's thread."""
    read = table.variable.value()
    graphs.set_gradient(read.op, "MxRecVariable")
    _notes(table.graph).owners[read.op] = table
    with table.backend.device_scope():
        return _tap([read, tf.constant(0.0)], "MxRecTableTap", table)[1]


def summed(table: Table, parts: Sequence[GroupGradient]) -> tf.IndexedSlices:
    rows, sums = table.route.gradient(table, parts)
    if get_rank_size() > 1:
        terms = [term for _, own in parts for term in own]
        made_from = [t for term in terms for t in (term.gradient, term.weights) if t is not None]
        with table.backend.device_scope():
            sums = _tap([sums, *made_from], "MxRecExchangedGradient", table)[0]
    return distinct_slices(table, rows, sums)


@tf.RegisterGradient("MxRecExchangedGradient")
def _exchanged_gradient(op: tf.Operation, *_: object) -> list[Any]:
    raise ValueError(
        f"The loss depends on the gradient of table '{_owner_of(op).table_name}', which on several "
        "ranks cannot be differentiated again. Use the gradient of sparse_lookup's result in its "
        "place, or tf.stop_gradient."
    )


def distinct_slices(table: Table, rows: tf.Tensor, values: tf.Tensor) -> tf.IndexedSlices:
    """A table's gradient, noted as naming no row twice."""
    rows = table.backend.as_indices(table.cache(), rows)
    _notes(table.graph).distinct_rows[rows.op, rows.value_index] = table
    return tf.IndexedSlices(values, rows, tf.constant(table.variable.shape.as_list()))


def has_distinct_rows(table: Table, gradient: tf.IndexedSlices) -> bool:
    known, rows = _notes(table.graph).distinct_rows, gradient.indices
    while (rows.op, rows.value_index) not in known and rows.op.type == "Identity":
        rows = rows.op.inputs[0]
    return rows.graph is table.graph and known.get((rows.op, rows.value_index)) is table


def is_rows_of(table: Table, tensor: tf.Tensor) -> bool:
    """Whether `tensor` is the indices of one of the table's gradients, or a group's addresses."""
    notes = _notes(table.graph)
    group = notes.group_of_address.get(tensor.op)
    owner = group.table if group else notes.distinct_rows.get((tensor.op, tensor.value_index))
    return owner is table


def dense_gradient_error(table: Table) -> ValueError:
    return ValueError(
        f"Table '{table.table_name}' got a dense gradient, which would move whichever keys happen to "
        "be cached. Keep table.variable out of the loss, and regularize the result of sparse_lookup "
        "in its place. Transform an IndexedSlices gradient through its `values`."
    )


@tf.RegisterGradient("MxRecTableTap")
def _table_gradient(op: tf.Operation, _: object, thread: tf.Tensor) -> list[Any]:
    table, meanings = _owner_of(op), _meanings(thread)
    parts = [part for part in meanings if part is not None]
    if meanings and not parts:
        return [distinct_slices(table, tf.zeros([0], tf.int32), tf.zeros([0, table.dim])), None]
    return [summed(table, parts) if parts else None, None]


def tap_idle(table: Table, result: tf.Tensor) -> tf.Tensor:
    """The result of a lookup that only reads, now giving its table a gradient that has no rows."""
    return _tap([result, table.gradient_tap], "MxRecIdle", table)[0]


@tf.RegisterGradient("MxRecIdle")
def _idle_gradient(op: tf.Operation, gradient: Any, _: object) -> list[Any]:
    return [gradient, _marker(0, None)]


@tf.RegisterGradient("MxRecVariable")
def _variable_gradient(op: tf.Operation, gradient: Any) -> tf.IndexedSlices:
    table = _owner_of(op)
    if not isinstance(gradient, tf.IndexedSlices) or not has_distinct_rows(table, gradient):
        raise dense_gradient_error(table)
    return gradient


# Groups. Each has two taps, and between them the unique rows that `_by_addr` programs differentiate.


def _thread_of(group: Group) -> tf.Tensor:
    table, notes = group.table, _notes(group.table.graph)
    if group not in notes.threads:
        anchors = group.lookups[0].fetched
        with graphs.top_level(table.graph), table.backend.device_scope():
            rows, _ = _tap([anchors.values, table.gradient_tap], "MxRecUniqueRows", group)
            notes.threads[group] = _tap([rows, tf.constant(0.0)], "MxRecGroup", group)[1]
        notes.group_order[group] = next(notes.order)
        notes.group_of_address[anchors.rows.op] = group
        table.graph.add_to_collection(constants.ASCEND_SPARSE_LOOKUP_LOCAL_EMB, rows)
        table.graph.add_to_collection(constants.ASCEND_SPARSE_LOOKUP_ID_OFFSET, anchors.rows)
    return notes.threads[group]


@tf.RegisterGradient("MxRecGroup")
def _group_gradient(op: tf.Operation, _: object, thread: tf.Tensor) -> list[Any]:
    """The dense gradient of the unique rows. It runs only if a program transforms it."""
    group, notes, terms = _owner_of(op), _notes(op.graph), _meanings(thread)
    group.close()
    if not terms:
        return [None, None]
    backend, rows, anchors = group.table.backend, op.inputs[0], group.lookups[0].fetched
    with backend.device_scope():
        unique = tf.shape(rows)[0]
        places = tf.where_v2(anchors.found & (anchors.rows >= 0), tf.range(unique), -1)
        reached, sums = backend.sum_gradients(places, terms, group.table.dim)
        dense = tf.unsorted_segment_sum(sums, reached, unique)
    dense.set_shape(rows.shape)
    notes.terms_of_dense[dense.op], notes.reached[dense.op] = terms, (group, reached)
    return [dense, None]


def _terms_of(group: Group, gradient: Any, reached: tf.Tensor | None) -> Sequence[LookupGradient]:
    dense = tf.convert_to_tensor(gradient)
    terms = _notes(group.table.graph).terms_of_dense.get(_behind_identities(dense).op)
    if terms is not None:
        return terms
    if reached is None:
        return [LookupGradient(tf.range(tf.shape(dense)[0]), dense)]
    return [LookupGradient(reached, tf.gather(dense, tf.maximum(reached, 0)))]


@tf.RegisterGradient("MxRecUniqueRows")
def _unique_rows_gradient(op: tf.Operation, gradient: Any, _: object) -> list[Any]:
    group = _owner_of(op)
    group.close()
    order = _notes(op.graph).group_order[group]
    return [None, _marker(order, (group, _terms_of(group, gradient, None)))]


def by_address(address: object, gradient: Any) -> GroupGradient | None:
    """What a pair from the ID_OFFSET and LOCAL_EMB collections means; None for another tensor."""
    if not isinstance(address, tf.Tensor):
        return None
    notes = _notes(address.graph)
    group = notes.group_of_address.get(address.op)
    if group is None:
        return None
    # If the program also used the unique rows themselves, each of them has a gradient.
    rows = notes.threads[group].op.inputs[0]
    is_used = any(op.type not in ("IdentityN", "Shape", "ZerosLike") for op in rows.consumers())
    return group, _terms_of(group, gradient, None if is_used else _reached_by(group, gradient))


def _reached_by(group: Group, gradient: Any) -> tf.Tensor | None:
    """The unique rows that the group's dense gradients reach, of those that `gradient` comes from."""
    known, start = _notes(group.table.graph).reached, getattr(gradient, "values", gradient).op
    earlier = reach([start], lambda op: () if op in known else _inputs_of(op))
    found = [known[op][1] for op in earlier if op in known and known[op][0] is group]
    if len(found) < 2:
        return found[0] if found else None
    return tf.unique(tf.maximum(tf.concat([[-1], *found], 0), -1)).y[1:]


# Lookups.


def gathered(table: Table, lookup: Lookup, bags: Bags | None) -> tf.Tensor:
    """The lookup's rows, or its bags' sums, with no gradient to the table."""
    values, inverse_indices = lookup.fetched.values, lookup.inverse_indices
    if bags is None:
        return table.backend.expand(values, inverse_indices)
    return table.backend.pool(values, inverse_indices, bags.of_keys, bags.weights, bags.count)


def tap_lookup(
    group: Group, lookup: Lookup, bags: Bags | None, is_hoisted: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """What `gathered` gives, with a gradient to the table, and the thread that `visit` takes."""
    table = group.table
    tapped = _TappedLookup(next(_notes(table.graph).order), lookup, group, bags, is_hoisted)
    thread = _thread_of(group)
    if bags is not None and bags.weights is not None:
        with table.backend.device_scope():
            bags = replace(bags, weights=_tap([bags.weights], "MxRecWeights", tapped)[0])
    result = gathered(table, lookup, bags)
    with table.backend.device_scope():
        output, visits = _tap([result, thread], "MxRecLookup", tapped)
    return output, visits


def visit(result: tf.Tensor, visits: tf.Tensor) -> tf.Tensor:
    """A hoisted result, for use inside a `cond` or `while`. Its gradient counts the uses.

    A branch that is not taken gives a gradient of zeros, which would still move the rows.
    """
    output, _ = tf.identity_n([result, visits], name="visit")
    graphs.set_gradient(output.op, "MxRecVisit")
    return output


@tf.RegisterGradient("MxRecVisit")
def _visit_gradient(op: tf.Operation, gradient: Any, _: object) -> list[Any]:
    return [None if gradient is None else tf.convert_to_tensor(gradient), tf.constant(1.0)]


@tf.RegisterGradient("MxRecLookup")
def _lookup_gradient(op: tf.Operation, gradient: Any, visits: tf.Tensor) -> list[Any]:
    tapped: _TappedLookup = _owner_of(op)
    gradient = tf.convert_to_tensor(gradient)
    table = tapped.group.table
    backend = table.backend
    with backend.device_scope():
        inverse_indices = tf.reshape(tapped.lookup.inverse_indices, [-1])
        if tapped.bags is None:
            term = LookupGradient(inverse_indices, tf.reshape(gradient, [-1, table.dim]))
        else:
            term = LookupGradient(
                inverse_indices, gradient, tapped.bags.of_keys, tapped.bags.weights
            )
        if tapped.is_hoisted:
            term = backend.only_if(visits > 0, term)
    if term.weights is None:
        return [None, _marker(tapped.order, term)]
    _notes(table.graph).upstream[tapped] = gradient
    return [gradient, _marker(tapped.order, term)]


# A weight's gradient is its key's row times its bag's gradient. A loss that has it in it thus has a
# gradient for the table, which the backend's own ops do not give.


@tf.RegisterGradient("MxRecWeights")
def _weights_gradient(op: tf.Operation, of_weights: tf.Tensor) -> list[Any]:
    tapped: _TappedLookup = _owner_of(op)
    upstream = _notes(op.graph).upstream.pop(tapped)
    with tapped.group.table.backend.device_scope():
        inputs = [tf.stop_gradient(of_weights), upstream, _thread_of(tapped.group)]
        return _tap(inputs, "MxRecWeightsGradient", tapped)[:1]


@tf.RegisterGradient("MxRecWeightsGradient")
def _second_weights_gradient(op: tf.Operation, gradient: Any, *_: object) -> list[Any]:
    tapped: _TappedLookup = _owner_of(op)
    assert tapped.bags is not None
    bags = replace(tapped.bags, weights=tf.convert_to_tensor(gradient))
    term = LookupGradient(
        tf.reshape(tapped.lookup.inverse_indices, [-1]), op.inputs[1], bags.of_keys, bags.weights
    )
    of_upstream, _visits = tap_lookup(tapped.group, tapped.lookup, bags, False)
    return [None, of_upstream, _marker(tapped.order, term)]

"""Takes the gradients of lookups to their table's variable.

TensorFlow would add up a table's gradients by concatenating them, which copies every one. So they
do not flow through its backward pass at all. Each lookup, group and table has a gradient hook: an
`IdentityN` with a gradient function of ours. A scalar, the gradient token, runs from the variable
through the hooks. Each hook passes a new token back, and notes what that stands for. The table's hook
thus learns exactly which lookups gave a gradient, and sums them in one op.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.compat.walks import reach
from mx_rec.constants import constants
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding import pooling
from mx_rec.native.ops import Bags, LookupGradient, RowGradient
from mx_rec.v1.lookups import backward
from mx_rec.v1.model import cache_rows, graph_model
from mx_rec.v1.model.group import Group, GroupGradient, Lookup
from mx_rec.v1.model.table import Table


@dataclass(eq=False)
class _HookedLookup:
    order: int
    lookup: Lookup
    group: Group
    bags: Bags | None
    is_hoisted: bool
    upstream: tf.Tensor = None  # If it has weights: its result's gradient, in the latest pass.


def _hook(tensors: list[tf.Tensor], gradient_name: str, owner: object) -> list[tf.Tensor]:
    outputs = tf.identity_n(tensors, name="tap")
    _set_gradient(outputs[0].op, gradient_name, owner)
    return outputs


def _set_gradient(op: tf.Operation, gradient_name: str, owner: object) -> None:
    graphs.set_gradient(op, gradient_name)
    graph_model.of(op.graph).gradient_hooks[op] = owner


def _owner_of(op: tf.Operation) -> Any:
    owner = graph_model.of(op.graph).gradient_hooks.get(op)
    if owner is None:
        raise RuntimeError(
            f"'{op.name}' belongs to a table in an imported graph, which cannot take new gradients. "
            "Build the model with create_table and sparse_lookup, and restore its checkpoint."
        )
    return owner


def _next_order(table: Table) -> int:
    return len(graph_model.of(table.graph).gradient_hooks)


def _token(order: int, meaning: object) -> tf.Tensor:
    token = tf.constant(0.0, name="marker")
    graph_model.of(token.graph).gradient_tokens[token.op] = (order, meaning)
    return token


def _meanings(total: tf.Tensor) -> list[Any]:
    """What the tokens that were added up to `total` stand for, in the order of the model."""
    tokens = graph_model.of(total.graph).gradient_tokens
    sums = ("Add", "AccumulateN", "Identity")
    ops = reach([total.op], lambda op: _inputs_of(op) if op.type.startswith(sums) else ())
    found = [tokens[op] for op in ops if op in tokens]
    return [meaning for _, meaning in sorted(found, key=lambda entry: entry[0])]


def _inputs_of(op: tf.Operation) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs]


# The table.


def hook_table(table: Table) -> tf.Tensor:
    """The table's gradient token."""
    read = table.variable.value()
    _set_gradient(read.op, "MxRecVariable", table)
    with table.backend.device_scope():
        return _hook([read, tf.constant(0.0)], "MxRecTableTap", table)[1]


def summed(table: Table, parts: Sequence[GroupGradient]) -> tf.IndexedSlices:
    rows, sums = backward.gradient_of(table, parts)
    if get_rank_size() > 1:
        made_from = [t for _, own in parts for each in own for t in (each.values, each.weights)]
        with table.backend.device_scope():
            inputs = [sums, *(tensor for tensor in made_from if tensor is not None)]
            sums = _hook(inputs, "MxRecExchangedGradient", table)[0]
    return cache_rows.distinct_slices(table, RowGradient(rows, sums))


def unhooked(sums: tf.Tensor) -> tf.Tensor:
    """What `summed` has put behind its hook, if anything. For an op that has no gradient."""
    is_hooked = isinstance(graph_model.of(sums.graph).gradient_hooks.get(sums.op), Table)
    return sums.op.inputs[0] if is_hooked and sums.op.type == "IdentityN" else sums


@tf.RegisterGradient("MxRecExchangedGradient")
def _exchanged_gradient(op: tf.Operation, *_: object) -> list[Any]:
    raise ValueError(
        f"The loss depends on the gradient of table '{_owner_of(op).table_name}', which on several "
        "ranks cannot be differentiated again. Use the gradient of sparse_lookup's result in its "
        "place, or tf.stop_gradient."
    )


def dense_gradient_error(table: Table) -> ValueError:
    return ValueError(
        f"Table '{table.table_name}' got a dense gradient, which would move whichever keys happen to "
        "be cached. Keep table.variable out of the loss, and regularize the result of sparse_lookup "
        "in its place. Transform an IndexedSlices gradient through its `values`."
    )


@tf.RegisterGradient("MxRecTableTap")
def _table_gradient(op: tf.Operation, _: object, token: tf.Tensor) -> list[Any]:
    table, meanings = _owner_of(op), _meanings(token)
    parts = [part for part in meanings if part is not None]
    if meanings and not parts:
        nothing = RowGradient(tf.zeros([0], tf.int32), tf.zeros([0, table.dim]))
        return [cache_rows.distinct_slices(table, nothing), None]
    return [summed(table, parts) if parts else None, None]


def hook_idle(table: Table, result: tf.Tensor) -> tf.Tensor:
    """The result of a lookup that only reads, now giving its table a gradient that has no rows."""
    return _hook([result, table.gradient_token], "MxRecIdle", table)[0]


@tf.RegisterGradient("MxRecIdle")
def _idle_gradient(op: tf.Operation, gradient: Any, _: object) -> list[Any]:
    return [gradient, _token(0, None)]


@tf.RegisterGradient("MxRecVariable")
def _variable_gradient(op: tf.Operation, gradient: Any) -> tf.IndexedSlices:
    table = _owner_of(op)
    if isinstance(gradient, tf.IndexedSlices) and gradient.indices.graph is not table.graph:
        raise ValueError(
            f"The gradient of table '{table.table_name}' is computed inside a function-style cond "
            "or loop, or a tf.function. Call compute_gradients before it, and only apply_gradients "
            "inside."
        )
    if not isinstance(gradient, tf.IndexedSlices) or not cache_rows.are_distinct(table, gradient):
        raise dense_gradient_error(table)
    return gradient


def by_rows(table: Table, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """`gradient`, with cache rows for its indices if they are the ids of a training lookup."""
    if cache_rows.are_distinct(table, gradient):
        return gradient
    same = cache_rows.same_keys(gradient.indices)
    for group in graph_model.of(table.graph).groups:
        for lookup in group.lookups if group.table is table and group.is_train else ():
            if same & cache_rows.same_keys(lookup.keys):
                group.is_open = False
                with table.backend.device_scope():
                    inverse_indices = tf.reshape(lookup.inverse_indices, [-1])
                    values = tf.reshape(gradient.values, [-1, table.dim])
                return summed(table, [(group, [LookupGradient(inverse_indices, values)])])
    return gradient


# Groups. Each has two hooks, and between them the unique rows that `_by_addr` programs differentiate.


def _token_of(group: Group) -> tf.Tensor:
    if group.gradient_token is None:
        table, fetched = group.table, group.lookups[0].fetched
        with graphs.top_level(table.graph), table.backend.device_scope():
            inputs = [table.backend.kernels.written_out(fetched.values), table.gradient_token]
            rows, _ = _hook(inputs, "MxRecUniqueRows", (_next_order(table), group))
            group.gradient_token = _hook([rows, tf.constant(0.0)], "MxRecGroup", group)[1]
        graph_model.of(table.graph).groups_by_address[fetched.rows.op] = group
        table.addresses.add(fetched.rows.op)
        table.graph.add_to_collection(constants.ASCEND_SPARSE_LOOKUP_LOCAL_EMB, rows)
        table.graph.add_to_collection(constants.ASCEND_SPARSE_LOOKUP_ID_OFFSET, fetched.rows)
    return group.gradient_token


@tf.RegisterGradient("MxRecGroup")
def _group_gradient(op: tf.Operation, _: object, token: tf.Tensor) -> list[Any]:
    """The dense gradient of the unique rows. It runs only if a program transforms it."""
    group, gradients = _owner_of(op), _meanings(token)
    group.is_open = False
    if not gradients:
        return [None, None]
    backend, rows, fetched = group.table.backend, op.inputs[0], group.lookups[0].fetched
    with backend.device_scope():
        unique = tf.shape(rows)[0]
        indices = tf.where_v2(fetched.found & (fetched.rows >= 0), tf.range(unique), -1)
        reached, sums = backend.kernels.sum_gradients(indices, gradients, group.table.dim)
        dense = tf.unsorted_segment_sum(sums, reached, unique)
    dense.set_shape(rows.shape)
    group.dense_gradients[dense.op] = (gradients, reached)
    return [dense, None]


def _of_lookups(group: Group, gradient: Any, reached: tf.Tensor | None) -> Sequence[LookupGradient]:
    """From a dense gradient of the unique rows. If it is one of ours, the gradients that it sums."""
    dense = source = tf.convert_to_tensor(gradient)
    while source.op.type == "Identity":
        source = source.op.inputs[0]
    if source.op in group.dense_gradients:
        return group.dense_gradients[source.op][0]
    if reached is None:
        return [LookupGradient(tf.range(tf.shape(dense)[0]), dense)]
    return [LookupGradient(reached, tf.gather(dense, tf.maximum(reached, 0)))]


@tf.RegisterGradient("MxRecUniqueRows")
def _unique_rows_gradient(op: tf.Operation, gradient: Any, _: object) -> list[Any]:
    order, group = _owner_of(op)
    group.is_open = False
    return [None, _token(order, (group, _of_lookups(group, gradient, None)))]


def by_address(address: object, gradient: Any) -> GroupGradient | None:
    """What a pair from the ID_OFFSET and LOCAL_EMB collections means; None for another tensor."""
    if not isinstance(address, tf.Tensor):
        return None
    group = graph_model.of(address.graph).groups_by_address.get(address.op)
    if group is None:
        return None
    # If the program also used the unique rows themselves, each of them has a gradient.
    rows = group.gradient_token.op.inputs[0]
    is_used = any(op.type not in ("IdentityN", "Shape", "ZerosLike") for op in rows.consumers())
    return group, _of_lookups(group, gradient, None if is_used else _reached_by(group, gradient))


def _reached_by(group: Group, gradient: Any) -> tf.Tensor | None:
    """The unique rows that the group's dense gradients reach, of those that `gradient` comes from."""
    known, start = group.dense_gradients, getattr(gradient, "values", gradient).op
    earlier = reach([start], lambda op: () if op in known else _inputs_of(op))
    found = [known[op][1] for op in earlier if op in known]
    if len(found) < 2:
        return found[0] if found else None
    return tf.unique(tf.maximum(tf.concat([[-1], *found], 0), -1)).y[1:]


# Lookups.


def hook_lookup(
    group: Group, lookup: Lookup, bags: Bags | None, is_hoisted: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """What `pooling.gather` gives, with a gradient to the table, and the token that `visit` takes."""
    backend = group.table.backend
    hooked = _HookedLookup(_next_order(group.table), lookup, group, bags, is_hoisted)
    token = _token_of(group)
    if bags is not None and bags.weights is not None:
        with backend.device_scope():
            bags = bags._replace(weights=_hook([bags.weights], "MxRecWeights", hooked)[0])
    result = pooling.gather(backend.kernels, lookup.fetched.values, lookup.inverse_indices, bags)
    with backend.device_scope():
        output, visits = _hook([result, token], "MxRecLookup", hooked)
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
    hooked: _HookedLookup = _owner_of(op)
    gradient, table, bags = tf.convert_to_tensor(gradient), hooked.group.table, hooked.bags
    with table.backend.device_scope():
        # An update that came before the lookup would have to copy the unique rows for it.
        with tf.control_dependencies([op.inputs[0]] if table.backend.cache_on_host else []):
            inverse_indices = tf.reshape(hooked.lookup.inverse_indices, [-1])
        if bags is None:
            own = LookupGradient(inverse_indices, tf.reshape(gradient, [-1, table.dim]))
        else:
            own = LookupGradient(inverse_indices, gradient, bags.of_keys, bags.weights)
        if hooked.is_hoisted:
            own = table.backend.kernels.only_if(visits > 0, own)
    hooked.upstream = None if own.weights is None else gradient
    return [hooked.upstream, _token(hooked.order, own)]


# A weight's gradient is its key's row times its bag's gradient. A loss that has it in it thus has a
# gradient for the table, which the backend's own ops do not give.


@tf.RegisterGradient("MxRecWeights")
def _weights_gradient(op: tf.Operation, of_weights: tf.Tensor) -> list[Any]:
    hooked: _HookedLookup = _owner_of(op)
    with hooked.group.table.backend.device_scope():
        inputs = [tf.stop_gradient(of_weights), hooked.upstream, _token_of(hooked.group)]
        return _hook(inputs, "MxRecWeightsGradient", hooked)[:1]


@tf.RegisterGradient("MxRecWeightsGradient")
def _second_weights_gradient(op: tf.Operation, gradient: Any, *_: object) -> list[Any]:
    hooked: _HookedLookup = _owner_of(op)
    assert hooked.bags is not None
    bags = hooked.bags._replace(weights=tf.convert_to_tensor(gradient))
    inverse_indices = tf.reshape(hooked.lookup.inverse_indices, [-1])
    own = LookupGradient(inverse_indices, op.inputs[1], bags.of_keys, bags.weights)
    of_upstream, _visits = hook_lookup(hooked.group, hooked.lookup, bags, False)
    return [None, of_upstream, _token(hooked.order, own)]

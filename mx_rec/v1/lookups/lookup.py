"""`sparse_lookup`: builds a lookup on deferred tensors, and records its cutting point."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import Any, Mapping

from mx_rec.compat import graphs, savers, tf
from mx_rec.config import arguments
from mx_rec.config.history import parse_rule
from mx_rec.constants.constants import ASCEND_SPARSE_LOOKUP_ENTRANCE
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding import keys as key_parsing
from mx_rec.embedding import pooling
from mx_rec.embedding.batch import deduplicate
from mx_rec.v1 import contexts
from mx_rec.v1.lookups import gradients, history, manual, staging
from mx_rec.v1.lookups.feature_spec import FeatureSpec
from mx_rec.v1.model import graph_model, node_tags
from mx_rec.v1.model.deferred import defer
from mx_rec.v1.model.group import Group, Lookup, deferred_rows, unbound
from mx_rec.v1.model.table import OPS_COUNTED, Table


@tf.autograph.experimental.do_not_convert  # Keras would have AutoGraph rewrite all that it calls.
def sparse_lookup(
    hashtable: Table,
    ids: Any,
    send_count: int | None = None,
    is_train: bool = True,
    name: str | None = None,
    modify_graph: bool = False,
    batch: Any = None,
    access_and_evict_config: Mapping[str, int | None] | None = None,
    is_grad: bool = True,
    serving_default_value: Any = None,
    *,
    combiner: str | None = None,
    weights: Any = None,
    dim: Any = None,
    multi_lookup: Any = None,
    lookup_ids: Any = None,
    feature_spec_name_ids_dict: Any = None,
    **unknown: Any,
) -> tf.Tensor:
    """Gives the rows of keys, or with a `combiner` one pooled row for each bag of keys.

    Every int64 but -1 is a key. -1 is "no key", and so is the empty string. A graph that trains needs
    an optimizer from `mx_rec.optimizers`, and then `GraphModifierHook`, or for a plain session
    `modify_graph_and_start_emb_cache()`. For the finer rules, see docs/api.md#keys-and-steps.

    Args:
        hashtable: What `create_table` returned, in this graph.
        ids: A tensor of keys, a `SparseTensor`, a `RaggedTensor` of rank 2, or a `FeatureSpec`.
        send_count: The most distinct keys of a batch, for docs/accelerators.md#static-shapes.
        is_train: `False` only reads: it adds no key, has no gradient and needs no hook.
        name: Names the lookup in the graph and in reports.
        batch: The batch that a `FeatureSpec` takes its keys from. See docs/api.md#manual-mode.
        access_and_evict_config: A dict with any of `access_threshold`, `faae_coefficient` and
            `eviction_threshold`. See docs/api.md#admission-and-eviction.
        is_grad: `False` adds keys and gives no gradient.
        serving_default_value: What a key with no row gives, in place of zeros. It broadcasts to the
            result, or to one row if pooled.
        combiner: `"sum"`, `"mean"` or `"sqrtn"` pools the last axis. Sparse and ragged ids need one.
        weights: For a `combiner`: one for each id, in the same form. They get a gradient.
        modify_graph, dim, multi_lookup, lookup_ids, feature_spec_name_ids_dict: Rec SDK's. No effect.
        **unknown: Refused, except in Rec SDK mode.

    Returns:
        float32, with the shape of `ids` plus `[dim]`. Pooling drops the last axis of `ids`.

    Raises:
        TypeError: `hashtable` is no table, or the ids or another argument have the wrong type.
        ValueError: Arguments do not fit each other or an earlier lookup, or a training lookup's keys
            are computed inside `tf.cond` or `tf.while_loop`.
        RuntimeError: It is called in eager mode, `tf.function`, XLA or `tf.distribute`.

    Example:
        >>> from mx_rec.graph import GraphModifierHook
        >>> from mx_rec.optimizers.gradient_descent import create_hash_optimizer
        >>> table = create_table(tf.int64, 2, "items", tf.ones_initializer(), device_vocabulary_size=8)
        >>> bags = sparse_lookup(table, tf.constant([[7, 8], [7, -1]]), combiner="sum")
        >>> train = create_hash_optimizer(0.25).minimize(tf.reduce_sum(bags))
        >>> rows = sparse_lookup(table, tf.constant([7, 8, 9]), is_train=False)
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     session.run([bags, train])[0].tolist()
        ...     session.run(rows).tolist()
        [[2.0, 2.0], [1.0, 1.0]]
        [[0.5, 0.5], [0.75, 0.75], [0.0, 0.0]]
    """
    arguments.unknown("sparse_lookup", unknown)
    table = _checked_table(hashtable)
    of = f"of a lookup of table '{table.table_name}'"
    is_train = arguments.flag(f"is_train {of}", is_train)
    is_grad = arguments.flag(f"is_grad {of}", is_grad) and is_train
    if send_count is not None:
        send_count = arguments.integer(f"send_count {of}", send_count, 1, 2**31 - 1)
    if combiner is not None:
        arguments.choice(f"combiner {of}", combiner, key_parsing.COMBINERS)
    elif weights is not None:
        raise ValueError(f"weights {of} need a combiner: one of {key_parsing.COMBINERS}.")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name {of} must be a string, not {name!r}.")
    arguments.without_meaning(
        "sparse_lookup",
        {
            "modify_graph": bool(modify_graph),
            "dim": dim is not None,
            "multi_lookup": multi_lookup is not None,
            "lookup_ids": lookup_ids is not None,
            "feature_spec_name_ids_dict": feature_spec_name_ids_dict is not None,
        },
    )
    savers.add_to_calling_layer(table.variable)
    rule = parse_rule(of, access_and_evict_config)
    if isinstance(ids, FeatureSpec):
        ids, rule = manual.resolve(table, ids, batch, rule)
    in_control_flow = graphs.building_control_flow()
    keys_are_outside = _check_origin(table, key_parsing.tensors_in([ids, weights]), is_train)
    is_hoisted = in_control_flow and keys_are_outside
    label = re.sub(r"[^A-Za-z0-9_.\-/]", "_", name or f"{table.table_name}_lookup").lstrip("_-/")

    with contextlib.ExitStack() as scopes:
        if is_hoisted:
            scopes.enter_context(graphs.top_level(table.graph))
        scopes.enter_context(graphs.counted_as(table.graph, OPS_COUNTED))
        scope = scopes.enter_context(tf.name_scope(label.rstrip("/") or "lookup"))
        with table.backend.host_scope():
            keys = key_parsing.parse(table.config, ids, combiner, weights)
            cutting_point = tf.identity(keys.values, name="keys")
        history.adopt(table, rule, cutting_point, is_train)
        if is_train and table.config.read_only:
            # On several ranks, the reads so far must now ask the keys' owners.
            model = graph_model.of(table.graph)
            has_reads = get_rank_size() > 1 and any(g.table is table for g in model.groups)
            change = model.rewire if has_reads else model.configure
            change(table, "add a training lookup to", read_only=False)
        by_hand = manual.keys_in(batch, table, ids) if keys_are_outside else None
        lookup = Lookup(scope[:-1], cutting_point, is_grad, send_count, by_hand)
        if is_train and keys.strings:
            lookup.strings = keys.strings._replace(keys=cutting_point)
        group, kernels = _join(table, lookup, is_train), table.backend.kernels
        (values, found, _), inverse_indices = lookup.fetched, lookup.inverse_indices
        if is_grad:
            result, visits = gradients.hook_lookup(group, lookup, keys.bags, is_hoisted)
        else:
            result = pooling.gather(kernels, values, inverse_indices, keys.bags)

    with graphs.counted_as(table.graph, OPS_COUNTED), tf.name_scope(f"{label or 'lookup'}_result"):
        if is_hoisted and is_grad:
            result = gradients.visit(result, visits)
        default = _default(
            of, serving_default_value, result.shape if combiner is None else [table.dim]
        )
        keys = dataclasses.replace(keys, values=cutting_point)
        result = pooling.finish(kernels, result, keys, found, inverse_indices, combiner, default)
    lookup.output = result
    return result


def _checked_table(table: object) -> Table:
    if not isinstance(table, Table):
        raise TypeError(f"sparse_lookup takes what create_table returned, not {table!r}.")
    if contexts.current_graph(table.table_name) is not table.graph:
        raise ValueError(
            f"Table '{table.table_name}' belongs to another graph. Call create_table in the graph "
            "that uses it; under Estimator, inside model_fn."
        )
    return table


def _check_origin(table: Table, tensors: list[tf.Tensor], is_train: bool) -> bool:
    """Whether the keys exist outside any control flow that the lookup is in."""
    if any(graphs.outside_control_flow(tensor.graph) is not table.graph for tensor in tensors):
        raise ValueError(f"The ids for table '{table.table_name}' belong to another graph.")
    if all(graphs.is_at_top_level(tensor) for tensor in tensors):
        return True
    if is_train:
        raise ValueError(
            f"A training lookup of table '{table.table_name}' has keys that are computed inside a "
            "tf.cond or tf.while_loop body. Compute the keys before it, or look up all the keys "
            "before it and index the result inside: rows = sparse_lookup(table, ids), then rows[i]."
        )
    return False


def _join(table: Table, lookup: Lookup, is_train: bool) -> Group:
    """Adds a lookup to its group. One that only reads is bound at once, and so needs no lowering."""
    model, group = graph_model.of(table.graph), Group(table, is_train, frozenset())
    if graphs.is_at_top_level(lookup.keys):
        group = model.group_for(table, is_train, lookup.keys)
        table.graph.add_to_collection(ASCEND_SPARSE_LOOKUP_ENTRANCE, lookup.keys)
    if not is_train:
        alone = Group(table, is_train, group.sources, [lookup]).new_batch()
        with table.backend.host_scope():
            (alone.keys,) = deduplicate([alone])
        with model.guard.trusted():
            table.sharding.read(alone)
            lookup.fetched = deferred_rows(table, alone.fetched)
        staging.note_read(model, group, lookup.name)
        inverse_indices = table.backend.with_shape(alone.keys.inverse_indices[0])
    else:
        if group.lookups:
            lookup.fetched = group.lookups[0].fetched
        else:
            with graphs.top_level(table.graph):
                lookup.fetched = deferred_rows(table, unbound(table))
        inverse_indices = lookup.fetched.rows.op.inputs[0]  # It fails as they do.
    for tensor in lookup.fetched:
        if tensor is not None:
            model.sources.declare(tensor.op, lookup.fetched.values.op)
    with table.backend.device_scope():
        lookup.inverse_indices = defer(inverse_indices, lookup.keys.shape, "positions")
    node_tags.lookup(table, lookup)
    group.lookups.append(lookup)
    return group


def _default(of: str, value: Any, shape: Any) -> tf.Tensor | None:
    if value is None:
        return None
    default, shape = tf.cast(value, tf.float32), tf.TensorShape(shape)
    if default.shape.ndims is not None and shape.ndims is not None:
        sizes = zip(reversed(default.shape.as_list()), reversed(shape.as_list()))
        fits = all(own in (1, None, wanted) or wanted is None for own, wanted in sizes)
        if not fits or default.shape.ndims > shape.ndims:
            raise ValueError(
                f"serving_default_value {of} has shape {default.shape}, which does not broadcast "
                f"to {shape}. Give it a scalar or one row."
            )
    return default

"""Sorts what `apply_gradients` is given by table, and keeps an optimizer's slots."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Iterable

from mx_rec.compat import graphs, tf
from mx_rec.compat.variables import register_slot
from mx_rec.v1.lookups import gradients
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.group import GroupGradient
from mx_rec.v1.model.table import Table
from mx_rec.v1.variable import add_slot, table_of


def table_variables(loss: Any) -> list[tf.Variable]:
    """Those of the graph that `loss` is in, or of the default graph if `loss` is a function."""
    return [
        table.variable for table in graph_model.of(getattr(loss, "graph", None)).tables.values()
    ]


def variables_in(var_list: Any) -> list[Any]:
    """A table stands for its variable."""
    return [
        each.variable if isinstance(each, Table) else each for each in tf.nest.flatten(var_list)
    ]


def split(
    grads_and_vars: Iterable[tuple[Any, Any]],
) -> tuple[dict[Table, tf.IndexedSlices], list[tuple[Any, Any]]]:
    """One gradient for each table, whether named by variable or by address, and the other pairs."""
    listed = list(grads_and_vars)
    slices: dict[Table, list[tf.IndexedSlices]] = {}
    addressed: dict[Table, list[GroupGradient]] = {}
    others = []
    for gradient, target in listed:
        if gradient is None:
            continue
        (target,) = variables_in(target)
        table, part = table_of(target), gradients.by_address(target, gradient)
        if table is not None:
            if not isinstance(gradient, tf.IndexedSlices):
                raise gradients.dense_gradient_error(table)
            with in_graph_of(table.graph):
                slices.setdefault(table, []).append(gradients.by_rows(table, gradient))
        elif part is not None:
            addressed.setdefault(part[0].table, []).append(part)
        else:
            others.append((gradient, target))
    for table, parts in addressed.items():
        with in_graph_of(table.graph):
            slices.setdefault(table, []).append(gradients.summed(table, parts))
    if not slices and not others:
        names = [getattr(target, "name", target) for _, target in listed]
        raise ValueError(
            f"No gradients were provided for any of {names}. The loss must depend on a lookup with "
            "is_train=True and is_grad=True."
        )
    return {table: _joined(parts) for table, parts in slices.items()}, others


def _joined(parts: list[tf.IndexedSlices]) -> tf.IndexedSlices:
    if len(parts) == 1:
        return parts[0]
    values = tf.concat([part.values for part in parts], 0)
    return tf.IndexedSlices(values, tf.concat([part.indices for part in parts], 0))


def in_graph_of(graph: tf.Graph) -> ContextManager[object]:
    """Makes `graph` the default, unless the caller is in it or in one of its `cond` bodies."""
    if not tf.executing_eagerly() and graphs.outside_control_flow(tf.get_default_graph()) is graph:
        return contextlib.nullcontext()
    return graph.as_default()


def slot(
    optimizer: tf.train.Optimizer,
    table: Table,
    name: str,
    stored_name: str,
    initial_value: float,
    row_wise: bool = False,
) -> tf.Variable:
    """The optimizer's slot of this name for `table`, made on first use."""
    variable = optimizer.get_slot(table.variable, name)
    if variable is None:
        variable = add_slot(table, stored_name, initial_value, row_wise)
        register_slot(optimizer, table.variable, name, variable)
    return variable

"""Completes the lookups once the model is whole, and the members of each group and the slots known."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

from mx_rec.backends.base import Fetched
from mx_rec.compat import graphs, tf
from mx_rec.native.ops import Deduplicated
from mx_rec.v1 import graph_model
from mx_rec.v1.inputs import manual
from mx_rec.v1.lookups import history, races, updates
from mx_rec.v1.lookups.group import Group
from mx_rec.v1.saving import warm_start
from mx_rec.v1.table import Table


@dataclass(frozen=True, eq=False)
class _Binding:
    group: Group
    prepared: Deduplicated
    fetched: Fetched


class Plan:
    """Ops that are built but not yet used. Until `apply`, the model runs as it did before."""

    def __init__(self, bindings: Sequence[_Binding], views: dict[Table, tf.Operation]) -> None:
        self._bindings = bindings
        self._views = views
        self.groups = [binding.group for binding in bindings]
        # The op that gives each group its rows.
        self.swaps = {binding.group: binding.fetched.values.op for binding in bindings}

    def apply(self) -> None:
        for binding in self._bindings:
            binding.group.bind(binding.prepared, binding.fetched)
        for table, view in self._views.items():
            graphs.add_control_input(table.variable.synced, view)
            table.is_lowered = True
        if self.groups:
            with graphs.top_level(self.groups[0].table.graph), tf.name_scope("mx_rec/"):
                self.groups[0].table.route.finish(self.groups)


def plan(graph: tf.Graph) -> Plan:
    """Checks the model, and builds the ops of each group that is not lowered yet."""
    state = graph_model.of(graph)
    groups = [group for group in state.groups if group.lookups and not group.is_lowered]
    if not groups:
        return Plan([], {})
    state.check_editable("rewrite the graph")
    trained = list(dict.fromkeys(group.table for group in groups if group.is_train))
    for table in trained:
        updates.check_writers(table)
    check_updated(groups)
    warm_start.warn_of_left_out(list(state.tables.values()))
    times = {group: history.timestamps_for(group) for group in groups if group.is_train}

    bindings, views = [], {}
    order = races.Order(groups)
    for bundle in order.arranged(groups[0].table.route.bundles(groups)):
        with bundle[0].table.building(), updates.by_backend([group.table for group in bundle]):
            bindings += _build(bundle, times, order)
    for table in trained:
        with table.building(), updates.by_backend([table]):
            views[table] = table.backend.show_to_host(table.cache())
    return Plan(bindings, views)


def without_update(groups: Sequence[Group]) -> list[Table]:
    """The tables that these groups ask a gradient for, and that no optimizer has yet."""
    trained = (
        group.table
        for group in groups
        if not group.is_lowered and any(lookup.is_grad for lookup in group.lookups)
    )
    return [table for table in dict.fromkeys(trained) if not table.applied_gradients]


def check_updated(groups: Sequence[Group]) -> None:
    left_out = without_update(groups)
    if left_out:
        updates.check_writers(left_out[0])
        raise ValueError(no_update_message(left_out[0]))


def no_update_message(table: Table) -> str:
    return (
        f"Table '{table.table_name}' is looked up for training, and nothing updates it: tables "
        "are not among the trainable variables. Put table.variable, which "
        "get_dense_and_sparse_variable() lists too, in the var_list of an optimizer from "
        "mx_rec.optimizers or for_tables. Or look the table up with is_grad=False or is_train=False."
    )


def _build(
    bundle: Sequence[Group], times: dict[Group, list[tf.Tensor]], order: races.Order
) -> list[_Binding]:
    route = bundle[0].table.route
    by_hand = {group: manual.prepared_for(group) for group in bundle}
    rest = [group for group in bundle if by_hand[group] is None]
    computed = dict(zip(rest, route.prepare(rest) if rest else ()))
    prepared = [by_hand[group] or computed[group] for group in bundle]
    for group, keys in zip(bundle, prepared):
        group.prepared = keys

    def fetch(ready: Sequence[Deduplicated]) -> list[Fetched]:
        if not bundle[0].is_train:
            return [route.read(g.table, keys, g.most_keys) for g, keys in zip(bundle, ready)]
        with route.backend.host_scope():
            stamps = [history.as_one_tensor(times[group]) for group in bundle]
        return route.fetch(bundle, ready, stamps)

    fetched = order.in_turn(bundle, prepared, fetch)
    shaped = [
        replace(
            keys, inverse_indices=[route.backend.with_shape(each) for each in keys.inverse_indices]
        )
        for keys in prepared
    ]
    return [_Binding(*parts) for parts in zip(bundle, shaped, fetched)]

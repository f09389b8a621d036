"""Completes the lookups once the model is whole, and the members of each group and the slots known."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Callable, Mapping, Sequence

from mx_rec.backends.base import Stager
from mx_rec.compat import graphs, tf
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding.batch import deduplicate
from mx_rec.v1.lookups import backward, fusion, history, manual, races, staging, updates
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.deferred import bind
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.group import Group
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import warm_start


@dataclasses.dataclass(frozen=True)
class Plan:
    """Ops that are built but not yet used. Until `apply`, the model runs as it did before."""

    model: GraphModel
    inverse_indices: dict[Group, list[tf.Tensor]]  # For each lookup of each group that is lowered.
    flushes: dict[Table, tf.Operation]  # For each trained table.
    in_step: dict[Group, str | None]  # See `staging.in_step`.
    operations: Sequence[tuple[tf.Operation, int, tf.Tensor]] = ()  # See `Operations.lowered`.

    @property
    def groups(self) -> list[Group]:
        return list(self.inverse_indices)

    @property
    def swaps(self) -> dict[Group, tf.Operation]:
        """The op that gives each group its rows."""
        return {group: group.batch.fetched.values.op for group in self.groups}

    def apply(self) -> None:
        if not self.groups:
            return
        for group, inverse_indices in self.inverse_indices.items():
            group.bind(inverse_indices, group.batch.fetched)
            group.is_lowered, group.is_open = True, False
            if group.deferred_splits:
                splits = group.batch.splits
                tensors = splits.sent, splits.received, splits.inverse_indices, splits.rows
                for deferred, tensor in zip(group.deferred_splits, tensors):
                    bind(deferred, tensor)
        for op, index, tensor in self.operations:
            graphs.replace_input(op, index, tensor)
        for table, flush in self.flushes.items():
            graphs.add_control_input(table.checkpoint.synced, flush)
            table.is_lowered = True
            self.model.configure(
                table, "shard", **vars(table.sharding.trained_config(table.config))
            )
        staging.apply(self.model, self.groups, self.in_step)
        self.model.sharding.publish([group.batch for group in self.groups])
        with graphs.top_level(self.model.graph), tf.name_scope("mx_rec/"):
            backward.exchange_pending(self.model)


def plan(
    graph: tf.Graph, held: Callable[[Sequence[Group]], Mapping[Group, str]] | None = None
) -> Plan:
    """Checks the model, and builds the ops of each group that is not lowered yet.

    `held` gives the groups whose keys will stay in the step, and why. With None they all will.
    """
    model = graph_model.of(graph)
    groups = [group for group in model.groups if group.lookups and not group.is_lowered]
    if not groups:
        return Plan(model, {}, {}, {})
    model.check_editable("rewrite the graph")
    trained = list(dict.fromkeys(group.table for group in groups if group.is_train))
    for table in trained:
        updates.check_writers(table)
    check_updated(groups)
    if get_rank_size() > 1:
        _check_not_read_whole(model, trained)
    warm_start.warn_of_left_out(model)
    times = {group: history.timestamps_for(group) for group in groups if group.is_train}

    inverse_indices, flushes = {}, {}
    order = races.Order(model, groups)
    arranged = order.arranged(fusion.fused(model, groups))
    stay = (
        held(groups) if held and model.backend.stager else dict.fromkeys(groups, staging.NOT_MOVED)
    )
    in_step = staging.in_step(model, arranged, stay)
    parted = (fusion.connected({g: [g in in_step] for g in together}) for together in arranged)
    for fused in itertools.chain.from_iterable(parted):
        with fused[0].table.building(), updates.by_backend([group.table for group in fused]):
            _build(
                model, fused, times, order, None if fused[0] in in_step else model.backend.stager
            )
            for group in fused:
                indices = group.batch.keys.inverse_indices
                inverse_indices[group] = list(map(model.backend.with_shape, indices))
    for table in trained:
        with table.building(), updates.by_backend([table]):
            flushes[table] = table.backend.swapper.flush(table.shard())
    model.sharding.check([group.batch for group in groups])
    operations = [edit for table in trained for edit in table.operations.lowered()]
    return Plan(model, inverse_indices, flushes, in_step, operations)


def _check_not_read_whole(model: GraphModel, trained: Sequence[Table]) -> None:
    read = {group.table for group in model.groups if group.is_lowered}
    for table in trained:
        if table in read and not table.is_lowered:
            raise RuntimeError(
                f"Table '{table.table_name}' got a training lookup after the graph was rewritten "
                "to only read it. On several ranks, build all its lookups before the rewrite."
            )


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
    model: GraphModel,
    fused: Sequence[Group],
    times: dict[Group, list[tf.Tensor]],
    order: races.Order,
    stager: Stager | None,
) -> None:
    """Gives each group its batch, fetched: in the step, or else through `stager`."""
    sharding = model.sharding
    for group in fused:
        group.batch = group.new_batch()
    by_hand = {group: manual.keys_for(group) for group in fused}
    keys = {group: found for group, found in by_hand.items() if found is not None}
    # An op that took two iterators' keys could move into neither.
    for alike in fusion.connected({group: [group.sources] for group in fused if group not in keys}):
        with model.backend.host_scope():
            keys.update(zip(alike, deduplicate([group.batch for group in alike])))
    for group in fused:
        if stager is None:
            sharding.bucketize(group.batch, keys[group])
        else:
            sharding.bucketize_staged(stager, group.batch, keys[group])

    def fetch() -> None:
        for group in fused:
            if group.is_train:
                with model.backend.host_scope():
                    group.batch.times = history.as_one_tensor(times[group])
            elif stager is None:
                sharding.read(group.batch)
            else:
                sharding.read_staged(stager, group.batch)
        batches = [group.batch for group in fused if group.is_train]
        if batches and stager is None:
            sharding.fetch(batches)
        elif batches and stager is not None:
            sharding.fetch_staged(stager, batches)

    order.fetch(fused, fetch)

"""Builds a table's gradient. Between ranks it waits for lowering, for tables to share an exchange."""

from __future__ import annotations

import re
from typing import Hashable, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.compat.sources import SourceFinder
from mx_rec.compat.walks import reach
from mx_rec.distributed import gradient_kind
from mx_rec.distributed.gradient_kind import Kind
from mx_rec.embedding.batch import Batch, BatchGradient
from mx_rec.log import logger
from mx_rec.native.ops import RowGradient
from mx_rec.v1.lookups import fusion
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.deferred import bind, defer
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.group import Group, GroupGradient, PendingGradient, unbound
from mx_rec.v1.model.table import Table

_ELEMENTWISE = ("Identity", "Mul", "RealDiv", "Cast", "Select")


def gradient_of(table: Table, parts: Sequence[GroupGradient]) -> RowGradient:
    kind = table.sharding.gradient_kind(table.config)
    for group, _ in parts:
        group.gradient_calls.add(_call_of(parts))
    if kind in (Kind.SHARDED, Kind.REPLICATED):
        refusal = unbound(table)
        with table.backend.device_scope():
            rows = defer(refusal.rows, [None], "gradient_rows")
            values = defer(refusal.values, [None, table.dim], "gradient")
            table.backend.kernels.keep_in_place(values)
            result = RowGradient(rows, table.backend.kernels.written_out(values))
        pending = PendingGradient(parts, result)
        if graphs.building_control_flow() or all(group.is_lowered for group, _ in parts):
            _exchange([pending])
        else:
            graph_model.of(table.graph).pending_gradients.append(pending)
    else:
        (result,) = table.sharding.backward([[(_batch(group), own) for group, own in parts]])
    if kind is not None:
        gradient_kind.tag(result.rows, kind)
    return result


def exchange_pending(model: GraphModel) -> None:
    """One exchange for those from one `tf.gradients` call, or from calls that need the same inputs."""
    pending, model.pending_gradients = model.pending_gradients, []
    finder = SourceFinder()
    for parts, result in pending:
        for tensor in parts[0][0].table.backend.kernels.unsummed(result):
            finder.declare(tensor.op, result.values.op)
    labels: dict[int, list[Hashable]] = {}
    for i, (parts, _) in enumerate(pending):
        tensors = [
            t for _, own in parts for each in own for t in (each.inverse_indices, each.values)
        ]
        labels[i] = [_call_of(parts), frozenset().union(*map(finder.of, tensors))]
    for together in fusion.connected(labels):
        _exchange([pending[i] for i in together])
    for parts, result in pending:
        if not parts[0][0].table.config.replicated:
            _warn_of_stock_clipping(parts[0][0].table, result.values)


def _call_of(parts: Sequence[GroupGradient]) -> str:
    """The name scope of the `tf.gradients` call that made these."""
    name = parts[0][1][0].values.op.name
    found = re.match(r"(.*?/)??gradients(_\d+)?/", name)
    return name if found is None else found.group()


def _exchange(together: Sequence[PendingGradient]) -> None:
    tables: list[list[BatchGradient]] = [
        [(_with_splits(group), own) for group, own in parts] for parts, _ in together
    ]
    sharding = together[0].parts[0][0].table.sharding
    unsummed = sharding.backend.kernels.unsummed
    for (_, deferred), total in zip(together, sharding.backward(tables)):
        for unbound_tensor, tensor in zip(unsummed(deferred), unsummed(total)):
            bind(unbound_tensor, tensor)


def _batch(group: Group) -> Batch:
    batch = group.new_batch()
    batch.fetched = group.lookups[0].fetched
    return batch


def _with_splits(group: Group) -> Batch:
    if group.is_lowered:
        return group.batch
    table, batch = group.table, _batch(group)
    if not group.deferred_splits:
        with graphs.top_level(table.graph), table.backend.host_scope():
            nothing, names = unbound(table).rows, ("sent", "received", "received_positions")
            on_host = [defer(nothing, [None], name) for name in names]
            with table.backend.device_scope():
                group.deferred_splits = [*on_host, defer(nothing, [None], "owned_rows")]
    batch.splits = table.sharding.splits(batch, *group.deferred_splits)
    return batch


def _warn_of_stock_clipping(table: Table, values: tf.Tensor) -> None:
    """Follows a shard's gradient through elementwise ops, to see if `tf.global_norm` takes it."""

    def users(op: tf.Operation) -> list[tf.Operation]:
        outputs = op.outputs if op.type.startswith(_ELEMENTWISE) else ()
        return [user for output in outputs for user in output.consumers()]

    for op in reach(values.consumers(), users):
        if op.type == "L2Loss" and "global_norm" in op.name:
            logger.warning(
                "'%s' takes the norm of the gradient of table '%s', of which each rank has only its "
                "own shard, so the ranks will clip differently. Use "
                "mx_rec.distributed.clip_by_global_norm.",
                op.name,
                table.table_name,
            )
            return

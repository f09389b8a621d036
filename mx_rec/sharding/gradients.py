"""Holds tables' gradients back until lowering, so that they share one exchange."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Hashable, Sequence

from mx_rec.compat import tf
from mx_rec.compat.sources import SourceFinder
from mx_rec.log import logger
from mx_rec.v1.lookups import bundling
from mx_rec.v1.lookups import group as groups

if TYPE_CHECKING:
    from mx_rec.embedding.route import GroupGradient
    from mx_rec.v1.table import Table


@dataclass(eq=False)
class Pending:
    table: Table
    parts: Sequence[GroupGradient]
    rows: tf.Tensor  # Anchors.
    values: tf.Tensor


def pending(table: Table, parts: Sequence[GroupGradient]) -> Pending:
    refusal = groups.unbound(table)
    with table.backend.device_scope():
        rows = groups.anchor(refusal.rows, [None], "gradient_rows")
        values = groups.anchor(refusal.values, [None, table.dim], "gradient")
    return Pending(table, parts, rows, values)


def together(waiting: Sequence[Pending]) -> list[list[Pending]]:
    """Those from one `tf.gradients` call, or from calls that need the same inputs."""
    finder = SourceFinder()
    for each in waiting:
        for tensor in (each.rows, each.values):
            finder.declare(tensor.op, each.values.op)
    labels: dict[Pending, list[Hashable]] = {}
    for each in waiting:
        terms = [term for _, own in each.parts for term in own]
        tensors = [tensor for term in terms for tensor in (term.inverse_indices, term.gradient)]
        sources = frozenset().union(*map(finder.of, tensors))
        labels[each] = [bundling.call_of(each.parts), sources]
    return bundling.joined(labels)


def warn_of_stock_clipping(table: Table, values: tf.Tensor) -> None:
    """Follows a shard's gradient through elementwise ops, to see if `tf.global_norm` takes it."""
    stack, seen = list(values.consumers()), set()
    while stack:
        op = stack.pop()
        if op.type == "L2Loss" and "global_norm" in op.name:
            logger.warning(
                "'%s' takes the norm of the gradient of table '%s', of which each rank has only its "
                "own shard, so the ranks will clip differently. Use "
                "mx_rec.distributed.clip_by_global_norm.",
                op.name,
                table.table_name,
            )
            return
        if op not in seen and op.type.startswith(("Identity", "Mul", "RealDiv", "Cast", "Select")):
            seen.add(op)
            stack += [consumer for output in op.outputs for consumer in output.consumers()]

"""Warns of lookups in one step whose results depend on which of them runs first."""

from __future__ import annotations

from typing import Sequence

from mx_rec.compat import graphs
from mx_rec.core.group import Group
from mx_rec.core.table import Table
from mx_rec.log import logger


def warn_of(table: Table, groups: Sequence[Group]) -> None:
    """`groups` are the table's."""
    inputs = {group.sources for group in groups if group.is_train}
    if table.options.access_threshold > 0 and len(inputs) > 1:
        logger.warning(
            "Table '%s' has an access_threshold, and training lookups with %d different inputs. When "
            "they run in one step, a key that they share may get its row a step later in one of them. "
            "Feed them from one iterator or placeholder.",
            table.table_name,
            len(inputs),
        )
    reads = {
        lookup.fetched.values.op: lookup.name
        for group in groups
        for lookup in group.lookups
        if not group.is_train
    }
    for gradient in filter(graphs.is_at_top_level, table.applied_gradients if reads else ()):
        for op in table.state.sources.of(gradient).intersection(reads):
            logger.warning(
                "The gradient of table '%s' depends on its own lookup '%s', which has is_train=False. "
                "That may or may not find a key that the same step adds. Use is_grad=False instead.",
                table.table_name,
                reads.pop(op),
            )

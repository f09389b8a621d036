"""Notes on a table's ops that survive an export, so that `freeze` can find each lookup again."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from mx_rec.compat import graphs, tf

if TYPE_CHECKING:
    from mx_rec.v1.lookups.group import Lookup
    from mx_rec.v1.table import Table

ATTRIBUTE = "_mx_rec"
VERSION = 1


def _mark(op: tf.Operation, role: str, **fields: object) -> None:
    graphs.set_text(op, ATTRIBUTE, json.dumps({"version": VERSION, "role": role, **fields}))


def plane(variable: tf.Variable) -> None:
    """A cache, or one of its slots."""
    _mark(variable.op, "plane")


def batch(consumer: tf.Operation, old_get_next: tf.Operation) -> None:
    """The inputs of `consumer` are what the rewrite put in the place of the old iterator's outputs."""
    _mark(consumer, "batch", replaces=old_get_next.name)


def lookup(table: Table, marked: Lookup) -> None:
    """Its cutting point and its anchors. Names serve only as labels, as an export may change them."""
    group, own = marked.fetched.values.op.name, marked.keys.op.name
    _mark(marked.keys.op, "keys", lookup=own)
    _mark(marked.inverse_indices.op, "positions", lookup=own, group=group)
    _mark(marked.fetched.found.op, "found", group=group)
    about = {"table": table.table_name, "dim": table.dim, "is_save": table.config.is_save}
    _mark(marked.fetched.values.op, "rows", group=group, **about)

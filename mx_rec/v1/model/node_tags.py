"""Tags on a table's ops that survive an export, so that `freeze` can find each lookup again."""

from __future__ import annotations

import json

from mx_rec.compat import graphs, tf
from mx_rec.v1.model.group import Lookup
from mx_rec.v1.model.table import Table

ATTRIBUTE = "_mx_rec"
VERSION = 1


def _tag(op: tf.Operation, role: str, **fields: object) -> None:
    graphs.set_text(op, ATTRIBUTE, json.dumps({"version": VERSION, "role": role, **fields}))


def field(variable: tf.Variable) -> None:
    """A cache, or one of its slots."""
    _tag(variable.op, "plane")


def batch(consumer: tf.Operation, old_get_next: tf.Operation) -> None:
    """The inputs of `consumer` are what the rewrite put in the place of the old iterator's outputs."""
    _tag(consumer, "batch", replaces=old_get_next.name)


def lookup(table: Table, tagged: Lookup) -> None:
    """Its cutting point and deferred tensors. Names are only labels, as an export may change them."""
    group, own = tagged.fetched.values.op.name, tagged.keys.op.name
    _tag(tagged.keys.op, "keys", lookup=own)
    _tag(tagged.inverse_indices.op, "positions", lookup=own, group=group)
    _tag(tagged.fetched.found.op, "found", group=group)
    about = {"table": table.table_name, "dim": table.dim, "is_save": table.config.is_save}
    _tag(tagged.fetched.values.op, "rows", group=group, **about)


def top_k(table: Table, results: tf.Operation) -> None:
    """An IdentityN of the scores, the keys, the queries and `k`."""
    _tag(results, "top_k", table=table.table_name, dim=table.dim, is_save=table.config.is_save)

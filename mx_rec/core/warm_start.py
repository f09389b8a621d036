"""Brings tables along in TensorFlow's warm starts, which by default take trainable variables only."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Sequence

from mx_rec.compat import edges, graphs, tf, warm_starts
from mx_rec.log import logger
from mx_rec.native import checkpoint_ops, engine, ops

if TYPE_CHECKING:
    from mx_rec.core.table import Table


def follow_estimator(table: Table) -> None:
    """Called for each new table. A list of variables reaches the table through TensorFlow itself."""
    settings = warm_starts.estimator_settings()
    pattern = None if settings is None else settings.vars_to_warm_start
    if not isinstance(pattern, str) or not re.match(pattern, table.variable.name):
        return
    if not table.traits.is_save:
        return
    assert settings is not None
    path = os.fsdecode(settings.ckpt_to_initialize_from)
    prefix = (tf.io.gfile.isdir(path) and tf.train.latest_checkpoint(path)) or path
    manifest = _manifest(prefix, table)
    if manifest is None:
        fail_at_start(
            table,
            f"warm_start_from is '{prefix}', which has no table '{table.table_name}'. Add "
            f"WarmStartHook({{'{table.table_name}': ...}}) with where it starts from, or with None "
            "to start it empty.",
        )
    else:
        logger.info("Table '%s' starts from '%s'.", table.table_name, prefix)
        table.variable.start_from(prefix, manifest)


def warn_of_left_out(tables: Sequence[Table]) -> None:
    """For `tf.train.warm_start`, whose pattern leaves no trace in the graph."""
    cold = [
        table for table in tables if table.traits.is_save and not table.variable.is_warm_started
    ]
    if not cold:
        return
    dense = cold[0].graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    for prefix in sorted(set(filter(None, map(warm_starts.source_of, dense)))):
        reader = tf.train.load_checkpoint(prefix)
        for table in cold:
            if reader.has_tensor(checkpoint_ops.entry_name(table.table_name)):
                logger.warning(
                    "Dense variables start from '%s', but its table '%s' was not asked for, and "
                    "starts empty. Name it in vars_to_warm_start, or in a WarmStartHook that comes "
                    "before GraphModifierHook.",
                    prefix,
                    table.table_name,
                )


def withdraw(table: Table) -> None:
    """The table's initializer only empties it again."""
    edges.set_control_inputs(table.variable.initializer, [table.variable.emptied])
    table.variable.is_warm_started = False


def fail_at_start(table: Table, message: str) -> None:
    """Only if it is initialized: a restore needs nothing from a warm start."""
    with table.building(), table.backend.host_scope():
        graphs.add_control_input(table.variable.initializer, ops.fail(message))
    table.variable.is_warm_started = True


def _manifest(prefix: str, table: Table) -> bytes | None:
    reader, entry = tf.train.load_checkpoint(prefix), checkpoint_ops.entry_name(table.table_name)
    if not reader.has_tensor(entry):
        return None
    manifest = bytes(reader.get_tensor(entry).tobytes())
    return manifest if engine.describe_checkpoint(os.fsencode(prefix), manifest) else None

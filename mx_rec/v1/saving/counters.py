"""Optimizers' step counts. They are kept in a table's manifest, and not as dense variables, so that
a checkpoint restores under another optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mx_rec.compat import graphs, tf
from mx_rec.config import names
from mx_rec.native import checkpoint_ops
from mx_rec.native.library import as_bytes

if TYPE_CHECKING:
    from mx_rec.v1.saving.restoring import Source
    from mx_rec.v1.table import Table


class Counters:
    """One table's. A counter may come before or after the ops that save and restore it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._saved: dict[str, tf.Variable] = {}
        self._owned: dict[str, tf.Variable] = {}
        self._restores: list[tuple[tf.Operation, tf.Operation, Source]] = []
        self._lines = tf.identity("", name="counters")
        self.text = as_bytes(self._lines)

    def add(self, name: str) -> tf.Variable:
        with self._table.backend.host_scope():
            counter = tf.Variable(
                0, False, collections=[], name=name, dtype=tf.int64, use_resource=True
            )
            name = self._save(name, counter)
            self._owned[name] = counter
            for restore in self._restores:
                self._assign(name, *restore)
        return counter

    def keep_copy(self, name: str, counter: tf.Variable) -> None:
        """Saves another table's counter too, so that it survives that table's leaving the model."""
        if not any(counter is saved for saved in self._saved.values()):
            with self._table.building(), self._table.backend.host_scope():
                self._save(name, counter)

    def _save(self, name: str, counter: tf.Variable) -> str:
        name = names.unused(name, self._saved)
        self._saved[name] = counter
        anchor = self._lines.op
        lines = tf.strings.join([anchor.inputs[0], f"{name} ", tf.as_string(counter), "\n"])
        graphs.replace_input(anchor, 0, lines)
        return name

    def restore_after(self, installed: tf.Operation, source: Source) -> tf.Operation:
        done = tf.no_op(name="counters_restored")
        self._restores.append((done, installed, source))
        for name in self._owned:
            self._assign(name, done, installed, source)
        return done

    def _assign(self, name: str, done: tf.Operation, after: tf.Operation, source: Source) -> None:
        with tf.control_dependencies([after]):
            value = checkpoint_ops.saved_counter(source.manifest, source.contents, name)
            graphs.add_control_input(done, self._owned[name].assign(value, read_value=False))

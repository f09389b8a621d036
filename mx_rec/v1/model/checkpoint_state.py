"""The ops through which a table is initialized, saved and restored, which are built bit by bit.

A slot, a counter, a Saver and a warm start may come in any order, and each adds to the others' ops.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from mx_rec.backends.placement import Placement
from mx_rec.compat import graphs, tf
from mx_rec.config import names
from mx_rec.embedding.checkpoint import Source
from mx_rec.native import checkpoint_ops, ops
from mx_rec.native.library import as_bytes


class Counters:
    """Optimizers' step counts. They are kept in a table's manifest, and not as dense variables, so
    that a checkpoint restores under another optimizer."""

    def __init__(self, placement: Placement) -> None:
        self._on = placement
        self._saved: dict[str, tf.Variable] = {}
        self._owned: dict[str, tf.Variable] = {}
        self._restores: list[tuple[tf.Operation, tf.Operation, Source]] = []
        self._lines = tf.identity("", name="counters")
        self.text = as_bytes(self._lines)

    def add(self, name: str) -> tf.Variable:
        counter = _integer_variable(name)
        name = self.save(name, counter)
        self._owned[name] = counter
        for restore in self._restores:
            self._assign(name, *restore)
        return counter

    def saves(self, counter: tf.Variable) -> bool:
        return any(counter is saved for saved in self._saved.values())

    def save(self, name: str, counter: tf.Variable) -> str:
        """Gives the name that it has in the manifest."""
        name = names.unused(name, self._saved)
        self._saved[name] = counter
        deferred = self._lines.op
        lines = tf.strings.join([deferred.inputs[0], f"{name} ", tf.as_string(counter), "\n"])
        graphs.replace_input(deferred, 0, lines)
        return name

    def restore_after(self, installed: tf.Operation, source: Source) -> tf.Operation:
        with self._on.joining_scope():
            done = tf.no_op(name="counters_restored")
        self._restores.append((done, installed, source))
        for name in self._owned:
            self._assign(name, done, installed, source)
        return done

    def _assign(self, name: str, done: tf.Operation, after: tf.Operation, source: Source) -> None:
        with tf.control_dependencies([after]):
            value = checkpoint_ops.saved_counter(source.manifest, source.contents, name)
            graphs.add_control_input(done, self._owned[name].assign(value, read_value=False))


class CheckpointState:
    """One table's."""

    def __init__(self, name: str, handle: tf.Tensor, placement: Placement) -> None:
        self.counters = Counters(placement)
        # Deferred: whether a restore fails if its checkpoint lacks the table, or else what it loads.
        self.is_required = tf.identity(True, name="must_be_saved")
        no_manifest = tf.placeholder_with_default(ops.empty(tf.uint8), [None])
        self.fallback = Source(tf.identity(""), no_manifest, tf.identity(0))
        self.falls_back_in_place = False  # `fallback` is in the very checkpoint that is restored.

        # What an imported MetaGraph has for the table among its variables, and the read of it, which
        # fails. The cache would come back as a plain variable, and be saved without the table. It is
        # an integer, or `add_check_numerics_ops` would run that read.
        self.proxy = _integer_variable("needs_the_imported_saver")
        refusal = ops.fail(
            f"Table '{name}' was imported from a MetaGraph, and a new Saver cannot save it. Use "
            "the Saver that import_meta_graph returned, or build the model from its code."
        )
        with tf.control_dependencies([refusal]):
            self.proxy_read = tf.raw_ops.ReadVariableOp(resource=self.proxy.handle, dtype=tf.int64)

        self.synced = tf.no_op(name="synced")  # It waits for whatever a save needs first.
        self.opened = tf.no_op(name="opened")  # It starts what a session's table needs beside it.
        self.reset = ops.reset(handle)  # Until it has run, other ranks may be reading the cache.
        starts = [self.reset, self.proxy.initializer, self.opened]
        with placement.joining_scope(), tf.control_dependencies(starts):
            self.emptied = tf.no_op(name="emptied")  # It also allocates each field of the cache.
        # For each restore: the op that allocates the cache anew, and what that waits for.
        self.allocations: list[tuple[tf.Operation, Sequence[tf.Operation]]] = []
        self.is_warm_started = False
        self.warm_start_hook: tf.train.SessionRunHook | None = None


@dataclass
class SaverState:
    """One Saver's."""

    manifests: dict[str, tf.Tensor] = field(default_factory=dict)
    is_finished: bool = False
    # Its restore stages all its tables, and then reads all its dense tensors.
    all_staged: tf.Operation = None
    all_read: tf.Operation = None
    prefix_to_restore: tf.Tensor = None


def _integer_variable(name: str) -> tf.Variable:
    return tf.Variable(0, False, collections=[], name=name, dtype=tf.int64, use_resource=True)

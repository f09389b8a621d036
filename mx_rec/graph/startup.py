"""The pass that finds the initializers and batches that Rec SDK programs ask for, and the hook runs."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mx_rec.compat import datasets, graphs, tf, walks
from mx_rec.constants.constants import ASCEND_CUTTING_POINT_INITIALIZER
from mx_rec.embedding import route
from mx_rec.graph.passes import Context, Pass
from mx_rec.graph.walk import Op
from mx_rec.v1 import graph_model
from mx_rec.v1.inputs import caps, iterators


class Start(Pass):
    def __init__(self, context: Context) -> None:
        self._model = graph_model.of(context.graph)
        self._initializers: list[tuple[Op, Op, set[bool]]] = []  # With its iterator and modes.
        self._batches: dict[bool, Callable[[], Any]] = {}
        readers = caps.readers_of(context.lowered.groups) if context.moves else {}
        self._modes = sorted(set().union(*readers.values()))
        known = iterators.Iterators(context.graph)
        for old, modes in readers.items():
            for iterator in [] if old in self._model.inputs.rewritten else known.behind(old):
                found = iterators.initializers(iterator)
                if len(found) == 1:  # Among several, only the program can choose.
                    self._initializers.append((found[0], iterator, modes))
            if old.type != "IteratorGetNextAsOptional":
                batch = context.pipelines[old].batch if old in context.pipelines else old.outputs
                nested = functools.partial(datasets.nested_batch, old.inputs[0], old.outputs, batch)
                self._batches = {**dict.fromkeys(modes, nested), **self._batches}

    def __str__(self) -> str:
        return f"publish the initializers {[op.name for op, _, _ in self._initializers]}"

    def apply(self) -> None:
        graph, state = self._model.graph, self._model.inputs
        state.target_batches = {**self._batches, **state.target_batches}
        with route.of(self._model).backend.host_scope():
            for initializer, iterator, modes in self._initializers:
                if initializer not in graph.get_collection(ASCEND_CUTTING_POINT_INITIALIZER):
                    graph.add_to_collection(ASCEND_CUTTING_POINT_INITIALIZER, initializer)
                    if not _needs_feeding(initializer):
                        state.has_started[initializer] = _watch(iterator, initializer)
                for is_train in modes:
                    state.make_iterators.setdefault(is_train, []).append(initializer)
            for is_train in self._modes:
                made = state.make_iterators.get(is_train, [])
                state.initializers[is_train] = tf.group(*made, name="initializer")


def start_iterators(session: tf.Session) -> None:
    """Initializes those that need no feed, unless the program has started or restored them."""
    has_started = graph_model.of(session.graph).inputs.has_started
    if has_started:
        states = session.run(list(has_started.values()))
        session.run([op for op, is_started in zip(has_started, states) if not is_started])


def _needs_feeding(initializer: Op) -> bool:
    return any(op.type.startswith("Placeholder") for op in walks.ancestors(initializer))


def _watch(iterator: Op, initializer: Op) -> tf.Tensor:
    """TensorFlow cannot say whether an iterator has started, so a hidden hash table records it.

    Not a variable: Ascend's plug-in would write one on the host, and read another on the card.
    """
    with tf.name_scope("has_started") as scope, tf.device(iterator.device):
        flags = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=tf.int64, shared_name=scope
        )
        one = tf.constant([1], tf.int64)
        raised = tf.raw_ops.LookupTableInsertV2(table_handle=flags, keys=one, values=one)
        for op in [initializer, *iterators.users(iterator, "DeserializeIterator")]:
            graphs.add_control_input(op, raised)
        return tf.raw_ops.LookupTableSizeV2(table_handle=flags)

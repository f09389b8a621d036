"""The initializers and batches that Rec SDK programs ask for, and that the hook runs."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

from mx_rec.compat import datasets, graphs, tf, walks
from mx_rec.constants.constants import ASCEND_CUTTING_POINT_INITIALIZER
from mx_rec.graph.walk import Op
from mx_rec.v1 import graph_model
from mx_rec.v1.inputs import iterators


def sole_initializers(behind: Sequence[Op]) -> dict[Op, Op]:
    """By iterator. Among several initializers, only the program can choose."""
    found = {iterator: iterators.initializers(iterator) for iterator in behind}
    return {iterator: ops[0] for iterator, ops in found.items() if len(ops) == 1}


def publish(
    graph: tf.Graph, modes: Mapping[Op, set[bool]], initializers: Mapping[Op, Mapping[Op, Op]]
) -> None:
    """Both mappings are by GetNext op."""
    state = graph_model.of(graph).inputs
    for get_next, fed in modes.items():
        for iterator, initializer in initializers[get_next].items():
            if initializer not in graph.get_collection(ASCEND_CUTTING_POINT_INITIALIZER):
                graph.add_to_collection(ASCEND_CUTTING_POINT_INITIALIZER, initializer)
                if not _needs_feeding(initializer):
                    state.has_started[initializer] = _watch(iterator, initializer)
            for is_train in fed:
                state.make_iterators.setdefault(is_train, []).append(initializer)
    for is_train in sorted(set().union(*modes.values())):
        made = state.make_iterators.get(is_train, [])
        state.initializers[is_train] = tf.group(*made, name="initializer")


def publish_batch(fed: set[bool], get_next: Op, batch: Sequence[tf.Tensor]) -> None:
    """Call it while `get_next` still reads the program's iterator."""
    nested = functools.partial(datasets.nested_batch, get_next.inputs[0], get_next.outputs, batch)
    for is_train in fed:
        graph_model.of(get_next.graph).inputs.target_batches.setdefault(is_train, nested)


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

"""The pass that finds the initializers and batches that Rec SDK programs ask for, and the hook runs."""

from __future__ import annotations

import functools

from mx_rec.compat import datasets, graphs, tf, walks
from mx_rec.constants.constants import ASCEND_CUTTING_POINT_INITIALIZER
from mx_rec.graph.passes import Context, Plan
from mx_rec.graph.walk import Op
from mx_rec.v1.inputs import caps, iterators
from mx_rec.v1.model import graph_model


def start(context: Context) -> Plan:
    model = graph_model.of(context.graph)
    state, known = model.inputs, iterators.Iterators(context.graph)
    readers = caps.readers_of(context.lowered.groups) if context.moves else {}
    initializers: list[tuple[Op, set[bool]]] = []  # Each with the `is_train` of what it feeds.
    batches = dict(state.target_batches)
    for old, modes in readers.items():
        behind = [] if old in state.rewritten else known.behind(old)
        # Among several initializers, only the program can choose.
        found = map(iterators.initializers, behind)
        initializers += [(ops[0], modes) for ops in found if len(ops) == 1]
        batch = context.pipelines[old].batch if old in context.pipelines else old.outputs
        nested = functools.partial(datasets.nested_batch, old.inputs[0], old.outputs, batch)
        for is_train in modes if old.type != "IteratorGetNextAsOptional" else ():
            batches.setdefault(is_train, nested)
    iterator_of = {op: op.inputs[1].op for op, _ in initializers}

    def apply() -> None:
        state.target_batches = batches
        with model.backend.host_scope():
            for op, modes in initializers:
                if op not in op.graph.get_collection(ASCEND_CUTTING_POINT_INITIALIZER):
                    op.graph.add_to_collection(ASCEND_CUTTING_POINT_INITIALIZER, op)
                    if not _needs_feeding(op):
                        state.has_started[op] = _watch(iterator_of[op], op)
                for is_train in modes:
                    state.make_iterators.setdefault(is_train, []).append(op)
            for is_train in sorted(set().union(*readers.values())):
                made = state.make_iterators.get(is_train, [])
                state.initializers[is_train] = tf.group(*made, name="initializer")

    return Plan(f"publish the initializers {[op.name for op in iterator_of]}", apply)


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

"""Moves a graph's edges to a new pipeline, and keeps the program's old tensors honest."""

from __future__ import annotations

from typing import AbstractSet, Mapping, Sequence

from mx_rec.compat import datasets, graphs, tf
from mx_rec.graph.inputs import TO_HANDLE
from mx_rec.graph.pipeline import Pipeline
from mx_rec.graph.report import Edge
from mx_rec.graph.walk import Op
from mx_rec.native import ops
from mx_rec.v1.inputs import iterators
from mx_rec.v1.model import graph_model, node_tags


def apply(pipeline: Pipeline) -> list[Edge]:
    """Gives the edges that changed among the ops that still run."""
    old, cut = pipeline.source.get_next, pipeline.cut
    moved, once = set(cut.moved), set(cut.with_effects)
    exports = list(zip(cut.exports, pipeline.exports))
    for_all = [*zip(old.outputs, pipeline.batch), *(pair for pair in exports if pair[0].op in once)]
    changed = _move_consumers(for_all, once) + _move_consumers(exports, moved)
    changed += _move_control_edges(
        {old: pipeline.batch[0].op, **dict.fromkeys(cut.awaited, pipeline.done)}, moved
    )
    changed += _retire_iterators(pipeline)
    if not pipeline.source.is_optional:
        _replay(old, pipeline.batch)

    graph = old.graph
    for op in [old, *cut.moved, *cut.copied, *(tensor.op for tensor in cut.captures)]:
        for tensor in op.outputs:
            graph.prevent_feeding(tensor)
    for op in cut.with_effects:
        graph.prevent_fetching(op)
    dead = {op.name for op in moved}
    return [edge for edge in changed if edge.consumer not in dead]


def _move_consumers(
    pairs: Sequence[tuple[tf.Tensor, tf.Tensor]], skipped: AbstractSet[Op]
) -> list[Edge]:
    replacements = {old.name: new for old, new in pairs}
    consumers = {op for old, _ in pairs for op in old.consumers()} - skipped
    changed = []
    for op in sorted(consumers, key=lambda op: op.name):
        for index, tensor in enumerate(list(op.inputs)):
            if tensor.name in replacements:
                changed.append(_move(op, index, tensor, replacements[tensor.name]))
    return changed


def _move(op: Op, index: int, old: tf.Tensor, new: tf.Tensor) -> Edge:
    graphs.replace_input(op, index, new)
    return Edge(op.name, index, old.name, new.name)


def _move_control_edges(replacements: Mapping[Op, Op], moved: AbstractSet[Op]) -> list[Edge]:
    waiting = {op for old in replacements for op in graphs.control_consumers(old)}
    changed = []
    for op in sorted(waiting, key=lambda op: op.name):
        before = list(op.control_inputs)
        swapped = {
            old: replacements[old]
            for old in before
            if old in replacements and not (old in moved and op in moved)
        }
        if swapped:
            graphs.set_control_inputs(op, [swapped.get(old, old) for old in before])
            changed += [Edge(op.name, -1, old.name, new.name) for old, new in swapped.items()]
    return changed


def _retire_iterators(pipeline: Pipeline) -> list[Edge]:
    """The program's initializers now start the new iterators, and any later use of the old fails."""
    changed = []
    for old, new in pipeline.replacements.items():
        for initializer, dataset in new.datasets.items():
            changed.append(_move(initializer, 0, initializer.inputs[0], dataset))
            changed.append(_move(initializer, 1, old.outputs[0], new.iterator))
        if pipeline.source.handle is not None:
            for op in iterators.users(old, TO_HANDLE):
                changed.append(_move(op, 0, old.outputs[0], new.iterator))
        message = (
            f"Iterator '{old.name}' was replaced by mx_rec's rewrite, and then given a new use. "
            "Make its initializers, get_next calls and saveables before the rewrite, and list "
            "CheckpointInputPipelineHook before GraphModifierHook. Or keep the iterator as it is, "
            "with GraphModifierHook(modify_graph=False) or start_asc_pipeline()."
        )
        graphs.add_control_input(old, ops.fail(message))
    return changed


def _replay(old: Op, batch: Sequence[tf.Tensor]) -> None:
    """Makes the old GetNext give the new one's batch. That runs only if an old tensor is fetched."""
    specs = datasets.specs_of(old)
    with tf.name_scope("replay"), tf.device(old.device):
        iterator = datasets.scratch_iterator(specs)
        shapes = [spec.shape for spec in specs]
        dataset = tf.raw_ops.TensorDataset(components=list(batch), output_shapes=shapes)
        node_tags.batch(dataset.op, old)
        # With no options, TensorFlow would optimize and autotune this dataset on every run.
        dataset = datasets.unoptimized(dataset, specs)
        # Ascend's plug-in keeps a whole run on the host if it sees a MakeIterator there.
        is_hidden = graph_model.of(old.graph).backend.is_clustered
        start = datasets.start_in_function if is_hidden else tf.raw_ops.MakeIterator
        started = start(dataset=dataset, iterator=iterator)
    graphs.replace_input(old, 0, iterator)
    graphs.add_control_input(old, started)

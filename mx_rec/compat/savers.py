"""Taking part in a `tf.train.Saver` while it builds its ops, with no patch to it."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, NoReturn

from tensorflow.python.framework.ops import strip_name_scope
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

from mx_rec.compat import tf
from mx_rec.compat.variables import RefVariable

__all__ = [
    "SaveSpec",
    "SaverOnly",
    "WarmStartableShape",
    "last_save_op",
    "names_saved_with",
    "prefix_being_built",
    "reads_of",
    "stand_in_proto",
]


class SaverOnly(RefVariable, SaveableObject):
    """A variable that tells a Saver how to save it. `tf.train.Checkpoint` would not ask."""

    def _refuse_checkpoint(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"'{self.op.name}' is an mx_rec table, which tf.train.Checkpoint cannot save or restore. "
            "Use a tf.compat.v1.train.Saver."
        )

    _gather_saveables_for_checkpoint = _refuse_checkpoint
    _serialize_to_tensors = _restore_from_tensors = _refuse_checkpoint


def prefix_being_built() -> tf.Tensor | None:
    """The checkpoint prefix of the Saver whose name scope the caller is in."""
    graph = tf.get_default_graph()
    scope = graph.get_name_scope()
    while scope:
        # Savers that are given one absolute name share a scope, and the last is being built.
        prefixes = [
            op.outputs[0]
            for op in _numbered(graph, f"{scope}/Const")
            if op.type == "PlaceholderWithDefault" and op.outputs[0].dtype == tf.string
        ]
        if prefixes:
            return prefixes[-1]
        scope = scope.rpartition("/")[0]
    return None


def _numbered(graph: tf.Graph, name: str) -> Iterator[tf.Operation]:
    for i in itertools.count():
        try:
            yield graph.get_operation_by_name(f"{name}_{i}" if i else name)
        except KeyError:
            return


def last_save_op(prefix: tf.Tensor) -> tf.Operation | None:
    """What `Saver.save` fetches. Its control inputs write TensorFlow's files."""
    ends = [
        op
        for op in prefix.consumers()
        if op.type in ("Identity", "ShardedFilespec") and op.control_inputs
    ]
    return max(ends, key=lambda op: op._id, default=None)


def names_saved_with(entry: tf.Tensor) -> list[str] | None:
    """All the entries of the op that saves this one, or None until that op is built."""
    for op in entry.consumers():
        if op.type in ("SaveV2", "SaveSlices"):
            return [name.decode() for name in tf.get_static_value(op.inputs[1])]
    return None


def stand_in_proto(
    variable: tf.Variable, read: tf.Tensor, initializer: tf.Operation, export_scope: str | None
) -> Any:
    """Describes a resource variable to a MetaGraph, with another initializer and another `read`,
    which is what a new Saver saves."""
    proto = variable.to_proto(export_scope)
    if proto is not None:
        proto.snapshot_name = strip_name_scope(read.name, export_scope)
        proto.initializer_name = strip_name_scope(initializer.name, export_scope)
    return proto


def reads_of(prefix: tf.Tensor) -> list[tf.Operation]:
    """The ops built so far that read tensors from this checkpoint."""
    return [op for op in prefix.consumers() if op.type == "RestoreV2"]


class WarmStartableShape(tf.TensorShape):
    """`init_from_checkpoint` compares a variable's shape with its entry's, which for us is text."""

    def is_compatible_with(self, other: Any) -> bool:
        is_entry = isinstance(other, list) and len(other) == 1
        return is_entry or super().is_compatible_with(other)

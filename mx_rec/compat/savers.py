"""Taking part in a `tf.train.Saver` while it builds its ops, with no patch to it."""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING, Any, Callable, Iterator, NoReturn

from tensorflow.python.framework.ops import strip_name_scope
from tensorflow.python.training.saving.saveable_object import SaveableObject
from tensorflow.python.training.saving.saveable_object import SaveSpec as SaveSpec

from mx_rec.compat import callers, tf
from mx_rec.compat.variables import RefVariable
from mx_rec.compat.walks import before, reach

_LISTERS = ("get_collection", "op_list_to_dict")

if TYPE_CHECKING:  # With a base of unknown type, any attribute would pass.
    _Trackable = object
else:
    _Trackable = next(base for base in RefVariable.__mro__ if base.__name__ == "Trackable")


class NotTracked(_Trackable):
    """`tf.train.Checkpoint` and Keras refuse what holds one, where they would pass it over."""

    @property
    def table_name(self) -> str:
        raise NotImplementedError

    def _refusal(self, who: str) -> str:
        return (
            f"'{self.table_name}' is an mx_rec table, which {who} cannot save or restore. Use a "
            "tf.compat.v1.train.Saver."
        )

    def _refuse_checkpoint(self, *_: Any) -> NoReturn:
        raise TypeError(self._refusal("tf.train.Checkpoint and Keras"))

    _gather_saveables_for_checkpoint = _refuse_checkpoint
    _serialize_to_tensors = _restore_from_tensors = _refuse_checkpoint


class SaverOnly(RefVariable, NotTracked, SaveableObject):
    """A variable that tells a Saver how to save it. Nothing else would ask."""

    on_listed: Callable[[], object] | None = None  # A warm start may be going through its list.

    _gather_saveables_for_checkpoint = NotTracked._refuse_checkpoint
    _serialize_to_tensors = _restore_from_tensors = NotTracked._refuse_checkpoint

    @property
    def table_name(self) -> str:
        return self.op.name

    @property
    def name(self) -> str:
        if self.on_listed and sys._getframe(1).f_code.co_name in _LISTERS:
            self.on_listed()
        return super().name

    def _as_graph_element(self) -> tf.Tensor:
        if callers.locals_of("batch_get_value", within=16) is not None:
            raise TypeError(self._refusal("Keras"))
        return super()._as_graph_element()

    @property
    def numpy(self) -> NoReturn:
        """What Keras's own file formats call. To `hasattr` it is absent."""
        raise AttributeError(self._refusal("Keras"))


def add_to_calling_layer(variable: SaverOnly) -> None:
    """Makes it a weight of the Keras layer or `tf.Module` whose method is running, if there is one."""
    for frame in callers.frames():
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self":
            owner = frame.f_locals.get("self")
            if isinstance(owner, tf.Module) or _is_keras_layer(owner):
                setattr(owner, f"mx_rec_table_{variable.op.name}", variable)
                return


def _is_keras_layer(value: object) -> bool:
    bases = type(value).__mro__
    return any(base.__name__ == "Layer" and "keras" in base.__module__ for base in bases)


def listed_by_new_saver() -> dict[str, str] | None:
    """If the caller is a Saver that has just built its ops: the name of each thing that it saves, and
    the key that its `var_list` has for that."""
    names = callers.locals_of("_build_internal", within=8)
    if names is None:
        return None
    listed = {saveable.name: saveable.name for saveable in names["saveables"]}
    if isinstance(names["names_to_saveables"], dict):
        given = names["names_to_saveables"].items()
        listed.update((value.name, key) for key, value in given if isinstance(value, SaverOnly))
    return listed


def save_by_hook(hook: tf.train.CheckpointSaverHook, run_context: Any) -> bool:
    """Has the hook save now. False if it has saved this step already."""
    step = run_context.session.run(hook._global_step_tensor)
    if step == hook._timer.last_triggered_step():
        return False
    hook._timer.update_last_triggered_step(step)
    if hook._save(run_context.session, step):
        run_context.request_stop()
    return True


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


def save_ops_before(last: tf.Operation, prefix: tf.Tensor) -> list[tf.Operation]:
    """The `SaveV2` of each part of that Saver, and none of an older one that it waits for."""
    earlier = reach([last], lambda op: before(op) if op._id > prefix.op._id else ())
    return [op for op in earlier if op.type == "SaveV2" and op._id > prefix.op._id]


def names_saved_with(entry: tf.Tensor) -> list[str] | None:
    """All the entries of the op that saves this one, or None until that op is built."""
    for op in entry.consumers():
        if op.type in ("SaveV2", "SaveSlices"):
            return [name.decode() for name in tf.get_static_value(op.inputs[1])]
    return None


def proxy_proto(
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

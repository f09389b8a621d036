"""Object-based checkpoints and SavedModels, as TensorFlow 2.15 and later write them."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Mapping, Sequence

from google.protobuf import wrappers_pb2
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model import registration, save_context

from mx_rec.compat import callers, tf

_PACKAGE = "mx_rec"
_NEAR = 100  # Frames between `Checkpoint.write` and a saver, even one that runs in a function.


def is_exporting() -> bool:
    """Whether functions are being traced for a SavedModel."""
    return bool(save_context.in_save_context())


def track(parent: Any, name: str, child: Any) -> None:
    """Whatever saves `parent` then saves `child`, and Keras does not take it for a weight."""
    parent._track_trackable(child, name, overwrite=True)


class SelfSavingVariable(ResourceVariable):
    """A variable that stands for more than its value. See `register`."""

    def describe(self) -> str:
        """What a SavedModel keeps for `from_description`."""
        raise NotImplementedError

    @classmethod
    def from_description(cls, description: str) -> SelfSavingVariable:
        raise NotImplementedError

    def refuse_async_save(self) -> None:
        raise NotImplementedError

    def _serialize_to_proto(self, **unused: Any) -> Any:
        return wrappers_pb2.StringValue(value=self.describe())

    @classmethod
    def _deserialize_from_proto(cls, proto: Any, **unused: Any) -> SelfSavingVariable:
        return cls.from_description(wrappers_pb2.StringValue.FromString(proto.value).value)

    def _export_to_saved_model_graph(self, object_map: Any, **others: Any) -> Any:
        captured = super()._export_to_saved_model_graph(object_map=object_map, **others)
        object_map[self] = self  # The copy is a plain variable, which the saver would not be given.
        return captured

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        self.refuse_async_save()


def register(
    kind: type,
    name: str,
    save: Callable[[Mapping[str, Any], tf.Tensor], Sequence[tf.Tensor]],
    restore: Callable[[Mapping[str, Any], tf.Tensor], object],
) -> None:
    """Has checkpoints and SavedModels keep a kind of `SelfSavingVariable`. They store `name`.

    Both functions get the variables by their paths, and the checkpoint's prefix. `save` runs before
    TensorFlow's own writes, and gives the prefixes of bundles to merge with them.
    """

    def save_fn(trackables: Mapping[str, Any], file_prefix: tf.Tensor) -> Sequence[tf.Tensor]:
        with tf.device("CPU:0"):
            length = tf.strings.length(file_prefix) - len(f"-{_PACKAGE}.{name}")
            return save(trackables, tf.strings.substr(file_prefix, 0, length))

    def restore_fn(trackables: Mapping[str, Any], merged_prefix: tf.Tensor) -> None:
        with tf.device("CPU:0"):
            restore(trackables, merged_prefix)

    registration.register_serializable(_PACKAGE, name)(kind)
    registration.register_checkpoint_saver(
        _PACKAGE, name, lambda candidate: isinstance(candidate, kind), save_fn, restore_fn
    )


def after_this_save(then: Callable[[str], object]) -> None:
    """For a saver: calls `then` with the prefix once the save in progress is over, even if it failed.

    A CheckpointManager has by then deleted what it does not keep. Nothing is called for a save that
    is being traced into a program's own function.
    """
    writing = callers.locals_of("_write", _NEAR) or {}
    saving = callers.locals_of("_save_cached_when_graph_building", _NEAR) or {}
    options, prefix = writing.get("options"), saving.get("file_prefix")
    if prefix is None or not hasattr(prefix, "numpy"):
        return
    path = tf.compat.as_str(prefix.numpy())
    if options is None:  # A SavedModel's save takes no callback, and drops its saver as it ends.
        weakref.finalize(saving["saver"], then, path)
        return

    def once() -> None:
        others = [each for each in options.experimental_write_callbacks if each is not once]
        options.experimental_write_callbacks = others or None
        then(path)

    options.experimental_write_callbacks = [*(options.experimental_write_callbacks or ()), once]

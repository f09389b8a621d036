"""A weight of Keras 2 or Keras 3 whose value is a vector of bytes that lives elsewhere.

`get_weights`, `set_weights` and `.h5` files ask a layer for nothing but its list of weights. They
read each with `numpy` and write it with `assign`. TensorFlow's ops see an empty vector.
"""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from mx_rec.compat import callers, tf, trackables
from mx_rec.compat.keras import IS_KERAS_3, keras


class Contents(abc.ABC):
    @abc.abstractmethod
    def get(self) -> np.ndarray: ...

    @abc.abstractmethod
    def set(self, value: Any) -> None: ...

    @abc.abstractmethod
    def refuse_graph_saver(self) -> None:
        """Called when a `tf.compat.v1.train.Saver`, which would save no bytes, is given the weight."""


class _Forwarding:
    _contents: Contents

    def numpy(self) -> np.ndarray:
        return self._contents.get()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any, *unused: Any, **also_unused: Any) -> Any:
        self._contents.set(value)
        return self


class _Keras2Weight(_Forwarding, ResourceVariable):
    @property
    def device(self) -> str:
        if callers.locals_of("_build_internal", 10) is not None:
            self._contents.refuse_graph_saver()
        return super().device


class _AnyLength(tf.TensorShape):
    """Keras 3 has no weight of unknown length. It counts this as 0, and finds it equal to any."""

    def __eq__(self, other: Any) -> bool:
        return tf.TensorShape(other).rank == 1

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = tf.TensorShape.__hash__


if IS_KERAS_3:

    class _Keras3Weight(_Forwarding, keras.Variable):
        @property
        def shape(self) -> tf.TensorShape:
            return _AnyLength([0])

        @property
        def value(self) -> Any:
            if callers.locals_of("_create_nested_dict", 4) is not None:  # For `get_state_tree`.
                return tf.constant(self.numpy())
            return super().value


def add(layer: Any, name: str, contents: Contents) -> Any:
    """Gives the layer's new weight, which is not trainable."""
    with tf.init_scope(), tf.device("CPU:0"):
        if IS_KERAS_3:
            with keras.name_scope(layer.name, caller=layer):
                weight = _Keras3Weight("zeros", (0,), "uint8", trainable=False, name=name)
            layer._track_variable(weight)
        else:
            empty, path = np.zeros(0, np.uint8), f"{layer.name}/{name}"
            weight = _Keras2Weight(empty, trainable=False, name=path, shape=[None])
            layer._non_trainable_weights.append(weight)
    weight._contents = contents
    trackables.track(layer, name, weight)
    return weight


def own(layer: Any) -> list[Any]:
    """Its weights, without those of the layers in it."""
    if IS_KERAS_3:
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*layer._trainable_weights, *layer._non_trainable_weights]


def holds_numbers(weight: Any) -> bool:
    """Not so for one that `add` gave, or for Keras 2's stand-in for a vocabulary."""
    is_variable = hasattr(weight, "assign") and not isinstance(weight, _Forwarding)
    return is_variable and tf.as_dtype(weight.dtype) != tf.string


def has_value(weight: Any) -> bool:
    """Called eagerly. A variable that a `tf.function` makes has none until the trace has ended."""
    return bool(tf.raw_ops.VarIsInitializedOp(resource=weight.handle))

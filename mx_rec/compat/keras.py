"""The Keras that `tf.keras` is, and what a layer needs of its private API in Keras 2 and 3."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow

from mx_rec.compat import callers, tf

if tuple(map(int, tf.VERSION.split(".")[:2])) < (2, 15):
    raise ImportError(
        f"mx_rec.keras needs TensorFlow 2.15 or later, and this is {tf.VERSION}. Upgrade it, or use "
        "create_table and sparse_lookup."
    )

from tensorflow.python.eager import context, record

keras: Any = tensorflow.keras
IS_KERAS_3 = hasattr(keras, "ops")

if IS_KERAS_3 and keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"mx_rec.keras needs Keras's TensorFlow backend, and not {keras.backend.backend()!r}. Set "
        "KERAS_BACKEND=tensorflow."
    )

# What each of Keras's optimizers reads of a weight before it changes any.
_READ_BY_OPTIMIZERS = "overwrite_with_gradient" if IS_KERAS_3 else "_distributed_container"


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` or `tf.random.set_seed` was given."""
    return context.global_seed()


def recorded_value(weight: Any) -> tf.Tensor | None:
    """Its value, if a `GradientTape` is watching it."""
    if not record.could_possibly_record():
        return None
    value = value_of(weight)
    return value if record.should_record_backprop([value]) else None


def not_padding(ids: Any, padding: int | str) -> Any:
    """The mask of these ids, which Keras may give as a symbolic tensor."""
    if IS_KERAS_3 and keras.backend.is_keras_tensor(ids):
        return _NotPadding(padding)(ids)
    if isinstance(ids, tf.SparseTensor):
        ids = tf.sparse.to_dense(ids, padding, validate_indices=False)
    return tf.not_equal(ids, padding)


@keras.utils.register_keras_serializable("mx_rec", "NotPadding")
class _NotPadding(keras.layers.Layer):
    """Keras 3's own comparison takes neither strings nor sparse ids."""

    def __init__(self, padding: int | str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding, self.built = padding, True
        take_inputs_as_they_are(self)

    def call(self, ids: Any) -> Any:
        return not_padding(ids, self.padding)

    def compute_output_spec(self, ids: Any) -> Any:
        return keras.KerasTensor(ids.shape, "bool")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding": self.padding}


def take_inputs_as_they_are(layer: Any) -> None:
    """Keras would convert them, and round ids that are floats to the layer's compute dtype."""
    if IS_KERAS_3:
        layer.autocast = layer._convert_input_args = False
        layer._allow_non_tensor_positional_args = True
    else:
        layer._autocast = False


def serialize_shared(layer: Any) -> dict[str, Any]:
    """For a layer in another's config, which the model may also use elsewhere.

    Keras marks the first use only when it meets the second, and by then it has copied this one.
    """
    name = "serialize_keras_object"
    asking = next((f for f in callers.frames() if f.f_code.co_name == name), None)
    if asking is not None and ".legacy" in asking.f_globals["__name__"]:  # That of .h5 files.
        return asking.f_globals[name](layer)
    serialized = keras.utils.serialize_keras_object(layer)
    serialized.setdefault("shared_object_id", id(layer))
    return serialized


def add_token(layer: Any, dim: int, on_apply: Callable[[list[Any]], None]) -> Any:
    """A trainable float32 weight [0, dim], with the name of a Keras Embedding's.

    Before optimizers apply a gradient to it, `on_apply` gets them, from the innermost outwards.
    """
    no_cast = {"autocast" if IS_KERAS_3 else "experimental_autocast": False}
    # Keras 2 scopes only what `build` makes, and an .h5 file needs the names to differ.
    name = "embeddings" if IS_KERAS_3 else f"{layer.name}/embeddings"
    token = layer.add_weight(
        name=name, shape=(0, dim), dtype="float32", initializer="zeros", **no_cast
    )
    token._mx_rec_on_apply = on_apply
    token.__class__ = _watched(token.__class__)
    return token


@functools.lru_cache(maxsize=None)
def _watched(stock: Any) -> type:
    def read(weight: Any) -> Any:
        frames = (f for f in callers.frames() if f.f_code.co_name in ("apply", "apply_gradients"))
        applying = [frame.f_locals.get("self") for frame in frames]
        optimizers = [each for each in applying if hasattr(each, "apply_gradients")]
        if optimizers:
            weight._mx_rec_on_apply(optimizers)
        return getattr(super(watched, weight), _READ_BY_OPTIMIZERS)

    members = {_READ_BY_OPTIMIZERS: property(read), "__module__": stock.__module__}
    watched: Any = type(stock)(stock.__name__, (stock,), members)
    return watched


def value_of(weight: Any) -> tf.Tensor:
    return tf.convert_to_tensor(weight.value if IS_KERAS_3 else weight)

"""The layer that takes the place of a `keras.layers.Embedding`, and its ways of taking its rows."""

from __future__ import annotations

import os
import tempfile
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mx_rec.compat import keras_models, tf
from mx_rec.compat.keras import IS_KERAS_3, keras, value_of
from mx_rec.config.conversion import ram_bytes
from mx_rec.config.table import Field
from mx_rec.embedding import checkpoint, dense_variables
from mx_rec.keras import layers, rules
from mx_rec.keras.rowwise import RowwiseAdagrad, RowwiseAdam
from mx_rec.native import checkpoint_ops

_PIECE_VALUES = 2**20


# Keras's files know a layer by the name of its class, so it has the name of the one it replaces.
@keras.utils.register_keras_serializable("mx_rec", "ConvertedEmbedding")
class Embedding(layers.Embedding):
    """Takes ids as Keras's own does, and loads what that saved.

    `input_dim` is None if the ids are no longer hashed into buckets.
    """

    def __init__(self, input_dim: int | None, output_dim: int, **kwargs: Any) -> None:
        super().__init__(output_dim, **{**kwargs, "serving_default_value": "initializer"})
        self.input_dim = input_dim
        keras_models.on_saved_matrix(self, self.token, self._restore_matrix)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "input_dim": self.input_dim}

    @property
    def embeddings(self) -> Any:
        raise AttributeError(
            f"Layer '{self.name}' was converted to a table, and has no matrix. Use "
            f"layer.table.read(ids), or keep the matrix with convert(exclude=['{self.name}'])."
        )

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:  # type: ignore[override]
        if isinstance(inputs, tf.SparseTensor):
            inputs = tf.sparse.to_dense(inputs, validate_indices=False)
        ids = tf.ragged.map_flat_values(self._keys, inputs)
        # A matrix takes a gradient from any tape, whatever `training` is.
        return super().call(ids, training=True if training is True else None)

    def _keys(self, ids: Any) -> tf.Tensor:
        ids = tf.convert_to_tensor(ids)
        ids = ids if ids.dtype in (tf.int32, tf.int64) else tf.cast(ids, tf.int32)
        if self.input_dim is None:
            return ids
        ids = tf.cast(ids, tf.int64)
        if IS_KERAS_3:  # It counts negative ids from the end.
            ids = tf.where_v2(ids < 0, ids + self.input_dim, ids)
        is_inside = tf.logical_and(tf.reduce_min(ids) >= 0, tf.reduce_max(ids) < self.input_dim)
        message = f"Layer '{self.name}' was given an id that is not in [0, {self.input_dim})."
        check = tf.raw_ops.Assert(condition=is_inside, data=[message])
        with tf.control_dependencies([] if check is None else [check]):
            return tf.identity(ids)

    def get_weights(self) -> list[np.ndarray]:
        """The matrix, as Keras's own layer gives it. A model's `get_weights` does not come here."""
        if self.input_dim is None or 4 * self.input_dim * self.output_dim > ram_bytes() // 2:
            raise ValueError(
                f"Layer '{self.name}' was converted to a table, whose matrix would not fit in RAM. "
                "Use layer.table.read(ids), or save the model."
            )
        matrix = np.empty([self.input_dim, self.output_dim], np.float32)
        for keys in self._pieces(self.input_dim):
            matrix[keys] = self.table.read(keys)
        return [matrix]

    def set_weights(self, weights: Sequence[Any]) -> None:
        if len(weights) == 1:
            self.take_rows(np.asarray(weights[0], np.float32))
        else:
            super().set_weights(weights)

    def _pieces(self, rows: int) -> Iterator[np.ndarray]:
        step = max(1, _PIECE_VALUES // self.output_dim)
        return (np.arange(start, min(start + step, rows)) for start in range(0, rows, step))

    def load_own_variables(self, store: Any) -> None:
        if list(store.keys()) == ["0"]:
            self.take_rows(keras_models.stored_matrix(store))
        else:
            super().load_own_variables(store)

    def take_rows(self, matrix: Any) -> None:
        """From an array, a variable or an HDF5 dataset, a piece at a time."""
        rows = self._checked(matrix.shape)
        if IS_KERAS_3 and isinstance(matrix, keras.Variable):
            matrix = matrix.value
        for keys in self._pieces(rows):
            is_variable = isinstance(matrix, tf.compat.v2.Variable)
            piece = matrix.sparse_read(keys) if is_variable else matrix[keys[0] : keys[-1] + 1]
            self.table.assign(keys, piece)

    def take_rows_and_slots(self, matrix: Any, optimizer: Any) -> None:
        """Only a restore gives a table slots, so they go through a temporary checkpoint."""
        slots, _ = keras_models.slots_of(optimizer, matrix)
        fields = rules.slots(optimizer)
        names = [field.name for field in fields]
        values = [value_of(each) for each in (matrix, *slots)]
        if isinstance(optimizer, keras.optimizers.Adagrad):
            values[1] += optimizer.epsilon  # See `rules.slots`.
        with tempfile.TemporaryDirectory(prefix="mx_rec-") as folder, tf.device("CPU:0"):
            prefix, keys = os.path.join(folder, "matrix"), ["rows", *names]
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=keys, shape_and_slices=[""] * len(keys), tensors=values
            )
            self._restore(prefix, "rows", dict(zip(fields, names)))

    def _restore_matrix(self, saved: keras_models.SavedMatrix) -> None:
        self._checked(saved.shape)
        keys = saved.take()
        for kind, stock_names in _SLOTS.items():
            if set(keys) == set(stock_names):
                slots = {field: keys[name] for field, name in zip(rules.slots(kind()), stock_names)}
                return self._restore(saved.prefix, saved.key, slots)
        return self._restore(saved.prefix, saved.key, {})

    def _restore(self, prefix: str, key: str, slots: Mapping[Field, str]) -> None:
        assert self.input_dim is not None
        config, rows = self.table.config, dense_variables.Rows(self.input_dim, 0, self.input_dim)
        tensors = {field.name: tensor for field, tensor in slots.items()}
        row_wise = [field.name for field in slots if field.row_wise]
        text = dense_variables.manifest(config.name, config.dim, rows, key, tensors, row_wise)
        with tf.init_scope(), tf.device("CPU:0"):
            source = checkpoint.Source(
                tf.constant(os.fsencode(prefix)),
                tf.constant(np.frombuffer(text, np.uint8)),
                tf.constant(int(checkpoint_ops.Contents.EVERYTHING)),
            )
            checkpoint_ops.install(checkpoint.stage(self.table.shard(), source))

    def _checked(self, shape: Any) -> int:
        if self.input_dim is None:
            raise ValueError(
                f"Layer '{self.name}' has a row for each value, and the saved rows are those of hash "
                "buckets. Convert the model without collision_free to load them."
            )
        if tuple(shape) != (self.input_dim, self.output_dim):
            raise ValueError(
                f"Layer '{self.name}' stands for a matrix {[self.input_dim, self.output_dim]}, and "
                f"was given one of {list(shape)}. Load what was saved from the same model."
            )
        return self.input_dim


_SLOTS = {
    keras.optimizers.Adagrad: ["accumulators"],
    keras.optimizers.Ftrl: ["accumulators", "linears"],
    keras.optimizers.Adam: ["momentums", "velocities"],
    RowwiseAdagrad: ["row_accumulators"],
    RowwiseAdam: ["momentums", "row_velocities"],
}

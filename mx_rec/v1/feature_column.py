"""An embedding column whose rows are in a table."""

from __future__ import annotations

import inspect
from typing import Any, Mapping

from mx_rec.compat import estimators, tf
from mx_rec.compat.feature_columns import ColumnOverIds, is_categorical
from mx_rec.config import arguments, names
from mx_rec.config.table import MAX_DIM
from mx_rec.embedding import initializers, keys
from mx_rec.v1.creation import create_table
from mx_rec.v1.lookups import gradients
from mx_rec.v1.lookups.lookup import sparse_lookup
from mx_rec.v1.model import graph_model

__all__ = ["embedding_column"]


class _EmbeddingColumn(ColumnOverIds):
    _table_arguments: dict[str, Any]
    _is_train: bool | None
    _access_and_evict_config: Mapping[str, int | None] | None

    @property
    def name(self) -> str:
        return _name_of(self.categorical_column)

    def embed(self, ids: Any, weights: Any, training: bool | None, trainable: bool) -> tf.Tensor:
        # A column outlives graphs, so each graph gets its table on first use.
        model, name = graph_model.of(), self._table_arguments["name"]
        made = model.column_arguments
        if name not in made:
            # The default is known by its identity, which a copy of the column would lose.
            default = (
                {} if self.initializer is not None else {"emb_initializer": initializers.BY_DIM}
            )
            create_table(**{**self._table_arguments, **default})
            made[name] = self._table_arguments
        elif made[name] != self._table_arguments:
            raise ValueError(
                f"Columns that share table '{name}' must have the same dimension, initializer object "
                f"and table arguments, and column '{self.name}' differs."
            )
        call = estimators.model_fn_call() if self._is_train is None else None
        is_idle = call is not None and not call.is_training
        ids, weights = self._kept(ids, weights)
        rows = sparse_lookup(
            model.tables[name],
            ids,
            name=self.name,
            is_train=not is_idle and self._is_train is not False and training is not False,
            is_grad=trainable,
            combiner=self.combiner,
            weights=weights,
            access_and_evict_config=self._access_and_evict_config,
        )
        # Some model_fns build their train_op in every mode, and an optimizer wants a gradient.
        return gradients.hook_idle(model.tables[name], rows) if is_idle and trainable else rows

    def _kept(self, ids: Any, weights: Any) -> tuple[Any, Any]:
        """A stock column drops negative ids and, but from a sum, weights that are not positive."""
        if isinstance(self.categorical_column, str) or not ids.dtype.is_integer:
            return ids, weights
        is_kept = ids.values >= 0
        if weights is not None:
            weights = _with_values(
                weights, keys.weights_for(f"column '{self.name}'", weights.values, ids.values)
            )
            if self.combiner != "sum":
                is_kept &= weights.values > 0
            weights = _with_values(weights, tf.where_v2(is_kept, weights.values, 0.0))
        no_key = tf.constant(keys.NO_KEY, ids.dtype)
        return _with_values(ids, tf.where_v2(is_kept, ids.values, no_key)), weights


def _with_values(sparse: tf.SparseTensor, values: tf.Tensor) -> tf.SparseTensor:
    return tf.SparseTensor(sparse.indices, values, sparse.dense_shape)


def _name_of(source: Any) -> str:
    return names.cleaned(getattr(source, "name", source)) + "_embedding"


def embedding_column(
    categorical_column: Any,
    dimension: int,
    combiner: str = "mean",
    initializer: Any = None,
    *,
    is_train: bool | None = None,
    table_name: str | None = None,
    access_and_evict_config: Mapping[str, int | None] | None = None,
    **table_arguments: Any,
) -> ColumnOverIds:
    """Like `tf.feature_column.embedding_column`, with its rows in a table.

    Like a stock column it drops negative ids and, unless the combiner is `"sum"`, weights that are not
    positive. To train it in a canned Estimator, pass `optimizer=for_tables(...)`. See
    docs/from-tensorflow.md#canned-estimators-and-model-libraries.

    Args:
        categorical_column: A categorical column, or a feature's name, whose values are then the keys.
        dimension: A row's width, 1 to 8192.
        combiner: `"sum"`, `"mean"` or `"sqrtn"`.
        initializer: As for `create_table`. None is a truncated normal of deviation 1 / √`dimension`.
        is_train: None trains, but only reads when an Estimator evaluates, predicts or exports. It never
            trains in a Keras layer that is called with `training=False`.
        table_name: Columns with one share a table. None takes the column's name, `<input>_embedding`.
        access_and_evict_config: As for `sparse_lookup`.
        **table_arguments: For `create_table`, such as the sizes. `key_dtype` is `tf.int64` by default.

    Returns:
        An `EmbeddingColumn`, for `input_layer` and `DenseFeatures`. Each graph gets its own table.

    Raises:
        TypeError: The column is a sequence or is not categorical, or an argument is unknown.
        ValueError: `dimension` or `combiner` is out of range.

    Example:
        >>> words = tf.feature_column.categorical_column_with_hash_bucket("word", 2**40)
        >>> column = embedding_column(words, 16, device_vocabulary_size=100_000)
        >>> tf.feature_column.input_layer({"word": [["red"], ["hat"]]}, [column]).shape.as_list()[1]
        16
    """
    source = categorical_column
    if not isinstance(source, str) and not is_categorical(source):
        raise TypeError(
            f"embedding_column takes a feature's name, or a categorical column that is not a "
            f"sequence, and got {source!r}."
        )
    name = _name_of(source)
    of = f"of column '{name}'"
    dim = arguments.integer(f"dimension {of}", dimension, 1, MAX_DIM)
    table = dict(
        {"key_dtype": table_arguments.pop("key_dtype", tf.int64)},
        dim=dim,
        name=name if table_name is None else table_name,
        emb_initializer=initializer,
        **table_arguments,
    )
    inspect.signature(create_table).bind(**table)
    combiner = arguments.choice(f"combiner {of}", combiner, keys.COMBINERS)
    column = _EmbeddingColumn(source, dim, combiner, initializer, None, None, None, True)
    column._table_arguments, column.feature_dtype = table, table["key_dtype"]
    column._is_train = None if is_train is None else arguments.flag(f"is_train {of}", is_train)
    column._access_and_evict_config = access_and_evict_config
    return column

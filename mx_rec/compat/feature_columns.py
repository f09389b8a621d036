"""An embedding column that serves both generations of tf.feature_column's private protocol."""

from __future__ import annotations

import abc
from typing import Any, Callable

from tensorflow.python.feature_column import feature_column as first
from tensorflow.python.feature_column import feature_column_v2 as second

from mx_rec.compat import tf


def is_categorical(column: object) -> bool:
    kinds = (first._CategoricalColumn, second.CategoricalColumn)
    sequences = (first._SequenceCategoricalColumn, second.SequenceCategoricalColumn)
    return isinstance(column, kinds) and not isinstance(column, sequences)


class ColumnOverIds(second.EmbeddingColumn):
    """A stock column to the libraries that ask, though it makes no variable.

    Its `categorical_column` may also be the name of a feature that holds keys.
    """

    @abc.abstractmethod
    def embed(self, ids: Any, weights: Any, training: bool | None, trainable: bool) -> tf.Tensor:
        """[batch, width]. `training` is None unless a Keras layer was told."""

    def _embed(
        self,
        feature: Callable[[], Any],
        pair: Callable[[], Any],
        training: Any = None,
        trainable: bool = True,
    ) -> tf.Tensor:
        ids, weights = (feature(), None) if isinstance(self.categorical_column, str) else pair()
        return self.embed(ids, weights, training if isinstance(training, bool) else None, trainable)

    def get_dense_tensor(self, cache: Any, state_manager: Any, training: Any = None) -> tf.Tensor:
        return self._embed(
            lambda: cache.get(self.categorical_column, state_manager),
            lambda: self.categorical_column.get_sparse_tensors(cache, state_manager),
            training,
            getattr(state_manager, "_trainable", True),
        )

    def _get_dense_tensor(
        self, inputs: Any, weight_collections: Any = None, trainable: bool | None = None
    ) -> tf.Tensor:
        return self._embed(
            lambda: inputs.get(self.categorical_column),
            lambda: self.categorical_column._get_sparse_tensors(inputs),
            trainable=trainable is not False,
        )

    def transform_feature(self, cache: Any, state_manager: Any) -> Any:
        return cache.get(self.categorical_column, state_manager)

    def _transform_feature(self, inputs: Any) -> Any:
        return inputs.get(self.categorical_column)

    def create_state(self, state_manager: Any) -> None:
        pass

    @property
    def parse_example_spec(self) -> dict[str, Any]:
        if isinstance(self.categorical_column, str):
            return {self.categorical_column: tf.io.VarLenFeature(self.feature_dtype)}
        return self.categorical_column.parse_example_spec

    def get_config(self) -> dict[str, Any]:
        raise TypeError(
            f"Column '{self.name}' holds a table, and has no Keras config. Use a Saver."
        )

    feature_dtype = tf.int64
    _parse_example_spec = parse_example_spec
    _get_config = get_config
    _is_v2_column = True
    # As tuples, two columns would be equal whatever their tables.
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

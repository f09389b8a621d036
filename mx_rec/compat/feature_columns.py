"""A dense column that serves both generations of tf.feature_column's private protocol."""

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


class ColumnOverIds(second.DenseColumn, first._DenseColumn):
    """`source` is a categorical column, or the name of a feature that holds keys."""

    def __init__(self, source: Any, name: str, width: int) -> None:
        self.source, self._name, self._width = source, name, width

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
        ids, weights = (feature(), None) if isinstance(self.source, str) else pair()
        return self.embed(ids, weights, training if isinstance(training, bool) else None, trainable)

    def get_dense_tensor(self, cache: Any, state_manager: Any, training: Any = None) -> tf.Tensor:
        return self._embed(
            lambda: cache.get(self.source, state_manager),
            lambda: self.source.get_sparse_tensors(cache, state_manager),
            training,
            getattr(state_manager, "_trainable", True),
        )

    def _get_dense_tensor(
        self, inputs: Any, weight_collections: Any = None, trainable: bool | None = None
    ) -> tf.Tensor:
        return self._embed(
            lambda: inputs.get(self.source),
            lambda: self.source._get_sparse_tensors(inputs),
            trainable=trainable is not False,
        )

    def transform_feature(self, cache: Any, state_manager: Any) -> Any:
        return cache.get(self.source, state_manager)

    def _transform_feature(self, inputs: Any) -> Any:
        return inputs.get(self.source)

    @property
    def name(self) -> str:
        return self._name

    @property
    def parents(self) -> list[Any]:
        return [self.source]

    @property
    def variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self._width])

    @property
    def parse_example_spec(self) -> dict[str, Any]:
        if isinstance(self.source, str):
            return {self.source: tf.io.VarLenFeature(self.feature_dtype)}
        return self.source.parse_example_spec

    def get_config(self) -> dict[str, Any]:
        raise TypeError(
            f"Column '{self.name}' holds a table, and has no Keras config. Use a Saver."
        )

    feature_dtype = tf.int64
    _variable_shape = variable_shape
    _parse_example_spec = parse_example_spec
    _get_config = get_config
    _is_v2_column = True

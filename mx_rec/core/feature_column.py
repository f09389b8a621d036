"""An embedding column whose rows are in a table."""

from __future__ import annotations

import inspect
from typing import Any, Dict, Mapping

from mx_rec.compat import tf
from mx_rec.compat.feature_columns import ColumnOverIds, is_categorical
from mx_rec.core import arguments, graph_state, names
from mx_rec.core.creation import create_table
from mx_rec.core.keys import COMBINERS
from mx_rec.core.lookup import sparse_lookup
from mx_rec.core.options import MAX_DIM

__all__ = ["embedding_column"]


class _ArgumentsOfTables(Dict[str, Dict[str, Any]]):
    """What the columns of one graph made each table with, by its name."""


class _EmbeddingColumn(ColumnOverIds):
    def __init__(
        self, source: Any, name: str, table: dict[str, Any], lookup: dict[str, Any]
    ) -> None:
        super().__init__(source, name, table["dim"])
        self._table_arguments, self._lookup_arguments = table, lookup
        self.feature_dtype = table["key_dtype"]

    def embed(self, ids: Any, weights: Any, training: bool | None, trainable: bool) -> tf.Tensor:
        # A column outlives graphs, so each graph gets its table on first use.
        state, name = graph_state.of(), self._table_arguments["name"]
        made = state.attached(_ArgumentsOfTables)
        if name not in made:
            create_table(**self._table_arguments)
            made[name] = self._table_arguments
        elif made[name] != self._table_arguments:
            raise ValueError(
                f"Columns that share table '{name}' must have the same dimension, initializer object "
                f"and table arguments, and column '{self.name}' differs."
            )
        lookup: dict[str, Any] = dict(self._lookup_arguments, is_grad=trainable)
        lookup["is_train"] = lookup["is_train"] and training is not False
        return sparse_lookup(state.tables[name], ids, name=self.name, weights=weights, **lookup)


def embedding_column(
    categorical_column: Any,
    dimension: int,
    combiner: str = "mean",
    initializer: Any = None,
    *,
    is_train: bool = True,
    table_name: str | None = None,
    access_and_evict_config: Mapping[str, int | None] | None = None,
    **table_arguments: Any,
) -> ColumnOverIds:
    """Like `tf.feature_column.embedding_column`, for `input_layer` and `DenseFeatures`.

    In place of a column it takes a feature's name, whose values are then the keys themselves.
    `table_arguments` go to `create_table`. Columns with one `table_name` share their table.
    """
    source = categorical_column
    if not isinstance(source, str) and not is_categorical(source):
        raise TypeError(
            f"embedding_column takes a feature's name, or a categorical column that is not a "
            f"sequence, and got {source!r}."
        )
    name = names.cleaned(getattr(source, "name", source)) + "_embedding"
    of = f"of column '{name}'"
    dim = arguments.integer(f"dimension {of}", dimension, 1, MAX_DIM)
    table = dict(
        {"key_dtype": table_arguments.pop("key_dtype", tf.int64)},
        dim=dim,
        name=name if table_name is None else table_name,
        emb_initializer=_DEFAULT_INITIALIZER if initializer is None else initializer,
        **table_arguments,
    )
    inspect.signature(create_table).bind(**table)
    lookup = {
        "combiner": arguments.choice(f"combiner {of}", combiner, COMBINERS),
        "is_train": arguments.flag(f"is_train {of}", is_train),
        "access_and_evict_config": access_and_evict_config,
    }
    return _EmbeddingColumn(source, name, table, lookup)


# A truncated normal with a deviation of 1 / sqrt(dimension).
_DEFAULT_INITIALIZER = tf.variance_scaling_initializer()

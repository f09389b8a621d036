"""Operations on a table between its steps, and the checks of their arguments."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from mx_rec.backends.base import Backend, TableShard
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.config.strings import SMALL, are_strings
from mx_rec.config.table import TableConfig
from mx_rec.embedding import keys as key_parsing
from mx_rec.native import live_ops, ops, string_ops
from mx_rec.native.library import shaped

_MOST_K = 2**31 - 1
_COMPOSITE = (tf.SparseTensor, tf.SparseTensorValue, tf.RaggedTensor, tf.ragged.RaggedTensorValue)


def parse_keys(table: TableConfig, keys: Any) -> tf.Tensor:
    return _parsed(table, keys).values


def parse_assignment(table: TableConfig, keys: Any, rows: Any) -> list[tf.Tensor]:
    """The keys, the rows, and the packed strings of a table that keeps them."""
    parsed = _parsed(table, keys)
    strings = string_ops.pack([parsed.strings], 1).words if parsed.strings else ops.empty(tf.int64)
    return [parsed.values, _rows(table, parsed.values, rows), strings]


def _parsed(table: TableConfig, keys: Any) -> key_parsing.Keys:
    if isinstance(keys, _COMPOSITE):
        raise TypeError(
            f"Table '{table.name}' takes a dense tensor of keys here, and not a "
            f"{type(keys).__name__}. Pass its values."
        )
    listed = sorted(keys) if isinstance(keys, (set, frozenset)) else keys
    if table.key_dtype == "string" and _are_int64(listed):
        return key_parsing.Keys(_fingerprints(table, tf.convert_to_tensor(listed, tf.int64)))
    return key_parsing.parse(table, listed, None, None)


def _are_int64(keys: Any) -> bool:
    if tf.is_tensor(keys):
        return bool(keys.dtype.base_dtype == tf.int64)
    if key_parsing.tensors_in(keys):
        return False
    return not are_strings(keys) and np.asarray(keys).dtype == np.int64


def _fingerprints(table: TableConfig, keys: tf.Tensor) -> tf.Tensor:
    """As `export` and `top_k` give them. Ids that are still to be made strings would match nothing."""
    is_large = (keys <= -SMALL) | (keys >= SMALL)
    are_none = tf.reduce_all(tf.equal(keys, key_parsing.NO_KEY))
    message = (
        f"Table '{table.name}' has string keys, and was given integers that are too small to be "
        "their fingerprints. Give the keys as strings."
    )
    check = tf.raw_ops.Assert(condition=tf.reduce_any(is_large) | are_none, data=[message])
    with tf.control_dependencies([check] if check is not None else []):
        return tf.identity(keys)


def _rows(table: TableConfig, keys: tf.Tensor, given: Any) -> tf.Tensor:
    rows = _floats(f"The rows to assign to table '{table.name}'", given)
    are_empty = keys.shape.num_elements() == rows.shape.num_elements() == 0
    if not are_empty and not rows.shape.is_compatible_with(keys.shape.concatenate([table.dim])):
        raise ValueError(
            f"Table '{table.name}' has dim {table.dim}, and was given keys of shape {keys.shape} "
            f"with rows of shape {rows.shape}. Give each key one row."
        )
    return rows


def parse_queries(table: TableConfig, given: Any) -> tf.Tensor:
    queries = _floats(f"The queries of top_k of table '{table.name}'", given)
    if not queries.shape[-1:].is_compatible_with([table.dim]):
        raise ValueError(
            f"Table '{table.name}' has dim {table.dim}, and top_k was given queries of shape "
            f"{queries.shape}. Give their last axis that length."
        )
    return queries


def parse_k(table: TableConfig, k: Any) -> tf.Tensor:
    what = f"k of top_k of table '{table.name}'"
    if not tf.is_tensor(k):
        return tf.constant(arguments.integer(what, k, 0, _MOST_K), tf.int64)
    k = tf.convert_to_tensor(k)
    if not k.dtype.is_integer or not k.shape.is_compatible_with([]):
        raise TypeError(f"{what} must be one integer, not {k!r}.")
    return tf.cast(k, tf.int64)


def _floats(what: str, given: Any) -> tf.Tensor:
    try:
        values = tf.convert_to_tensor(given, dtype_hint=tf.float32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be a dense tensor or array of numbers. ({error})") from error
    if not values.dtype.is_floating and not values.dtype.is_integer:
        raise TypeError(f"{what} must be real numbers, not {values.dtype.name}.")
    return tf.stop_gradient(tf.cast(values, tf.float32))


class LiveTable:
    """A table that this process holds whole. Its methods take parsed arguments, in a host scope.

    A shard with no `fields` has no cache that a backend would have to bring to the host.
    """

    def __init__(self, backend: Backend, shard: TableShard) -> None:
        self.backend, self.shard = backend, shard
        self.gives_strings = shard.config.keep_strings  # In place of their fingerprints.

    def assign(self, keys: tf.Tensor, rows: tf.Tensor, strings: tf.Tensor) -> list[tf.Tensor]:
        """How many keys were added."""
        return [shaped(self._assign(keys, rows, strings), [])]

    def remove(self, keys: tf.Tensor) -> list[tf.Tensor]:
        """How many keys had a row."""
        return [shaped(self._remove(keys), [])]

    def export(self) -> list[tf.Tensor]:
        keys, rows = self._export()
        return [shaped(keys, [None]), shaped(rows, [None, self.shard.config.dim])]

    def top_k(self, queries: tf.Tensor, k: tf.Tensor) -> list[tf.Tensor]:
        known = tf.get_static_value(k)
        shape = queries.shape[:-1].concatenate([None if known is None or known < 0 else int(known)])
        return [shaped(result, shape) for result in self._top_k(queries, k)]

    def _assign(self, keys: tf.Tensor, rows: tf.Tensor, strings: tf.Tensor) -> tf.Tensor:
        handle, on_host = self.shard.handle, self.backend.cache_on_host
        return self._between_steps(
            [keys, rows, strings], lambda: [live_ops.assign(handle, keys, rows, strings, on_host)]
        )[0]

    def _remove(self, keys: tf.Tensor) -> tf.Tensor:
        return self._between_steps(
            [keys], lambda: [live_ops.remove(self.shard.handle, keys)], reads_rows=False
        )[0]

    def _export(self) -> list[tf.Tensor]:
        return self._between_steps(
            [], lambda: live_ops.export(self.shard.handle, self.gives_strings)
        )

    def _top_k(self, queries: tf.Tensor, k: tf.Tensor) -> list[tf.Tensor]:
        return self._between_steps(
            [queries, k], lambda: live_ops.top_k(self.shard.handle, queries, k, self.gives_strings)
        )

    def _between_steps(
        self,
        inputs: Sequence[tf.Tensor],
        build: Callable[[], list[tf.Tensor]],
        reads_rows: bool = True,
    ) -> list[tf.Tensor]:
        if self.backend.cache_on_host or not self.shard.fields:
            return build()
        return self.backend.swapper.between_steps(self.shard, inputs, build, reads_rows)

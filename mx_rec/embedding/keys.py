"""From what a user looks up to int64 keys, and to the bags that a pooled lookup has."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Iterator

import numpy as np

from mx_rec.compat import tf
from mx_rec.config.strings import are_strings
from mx_rec.config.table import TableConfig
from mx_rec.embedding.fingerprints import NO_KEY as NO_KEY
from mx_rec.embedding.fingerprints import fingerprint
from mx_rec.native.ops import Bags
from mx_rec.native.string_ops import KeyStrings

COMBINERS = ("sum", "mean", "sqrtn")
_EXACT_BITS = {tf.float32: 24, tf.float64: 53}


@dataclass(frozen=True, eq=False)
class Keys:
    values: tf.Tensor
    bags: Bags | None = None  # These three are for a pooled lookup.
    bag_shape: tf.Tensor | None = None
    static_bag_shape: tf.TensorShape | None = None
    strings: KeyStrings | None = None  # For a table that keeps them.


def _pooled(
    keys: Keys, bags: tf.Tensor, weights: Any, shape: tf.Tensor, static: tf.TensorShape
) -> Keys:
    pooled = Bags(bags, weights, tf.reduce_prod(shape))
    return replace(keys, bags=pooled, bag_shape=shape, static_bag_shape=static)


def tensors_in(value: Any) -> list[tf.Tensor]:
    parts = tf.nest.flatten(value, expand_composites=True)
    return [part for part in parts if isinstance(part, tf.Tensor)]


def parse(table: TableConfig, ids: Any, combiner: str | None, weights: Any) -> Keys:
    of = f"a lookup of table '{table.name}'"
    ids, weights = _composite(ids), _composite(weights)
    if not isinstance(ids, (tf.SparseTensor, tf.RaggedTensor)):
        keys = _as_int64(table, ids)
        return keys if combiner is None else _dense_bags(of, keys, weights)
    if combiner is None:
        raise ValueError(
            f"The ids of {of} are sparse or ragged, so it needs a combiner: {COMBINERS}."
        )
    if weights is not None and not isinstance(weights, type(ids)):
        raise TypeError(f"The weights of {of} must be a {type(ids).__name__}, as its ids are.")
    if isinstance(ids, tf.SparseTensor):
        return _sparse_bags(of, table, ids, weights)
    if ids.ragged_rank != 1 or ids.values.shape.ndims not in (1, None):
        raise ValueError(f"Ragged ids of {of} must have rank 2, not {ids.shape}. Use to_sparse().")
    return _pooled(
        _as_int64(table, ids.values),
        tf.cast(ids.value_rowids(), tf.int32),
        None if weights is None else weights_for(of, weights.values, ids.values),
        tf.reshape(tf.cast(ids.nrows(), tf.int32), [1]),
        ids.shape[:1],
    )


def _composite(value: Any) -> Any:
    """What a session gives for a sparse or ragged tensor, as that tensor. Anything else as it is."""
    if isinstance(value, tf.SparseTensorValue):
        return tf.SparseTensor.from_value(value)
    if isinstance(value, tf.ragged.RaggedTensorValue):
        return tf.RaggedTensor.from_row_splits(_composite(value.values), value.row_splits)
    return value


@contextlib.contextmanager
def _converting(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"The {what} must be a tensor, or an array with rows of one length. For rows of several "
            f"lengths, give the ids and any weights as a RaggedTensor or a SparseTensor. ({error})"
        ) from error


def _as_int64(table: TableConfig, ids: Any) -> Keys:
    wants_text = table.key_dtype == "string"
    with _converting(f"ids of a lookup of table '{table.name}'"):
        if not tf.is_tensor(ids) and not tensors_in(ids):
            # NumPy's own strings would lose their last zero bytes.
            ids = np.array(ids, object) if wants_text and are_strings(ids) else np.asarray(ids)
            ids = ids.astype(object if wants_text else np.int64) if ids.size == 0 else ids
        ids = tf.convert_to_tensor(ids)
    dtype = ids.dtype.base_dtype
    if not (dtype == tf.string if wants_text else is_number(dtype)):
        hint = "create it with key_dtype=tf.string" if dtype == tf.string else "pass that dtype"
        raise TypeError(
            f"Table '{table.name}' has key_dtype {table.key_dtype}, and was looked "
            f"up with {dtype.name}. Convert the ids, or {hint}."
        )
    keys = fingerprint(ids) if wants_text else from_numbers(table.name, ids)
    return Keys(keys, strings=KeyStrings(keys, ids) if table.keep_strings else None)


def is_number(dtype: tf.DType) -> bool:
    return dtype.is_integer or dtype in _EXACT_BITS


def from_numbers(table_name: str, ids: tf.Tensor) -> tf.Tensor:
    """int64 keys. A float that is not whole, or may have been rounded from another id, fails."""
    dtype = ids.dtype.base_dtype
    if dtype.is_integer:
        return tf.cast(ids, tf.int64)
    bound = 2 ** _EXACT_BITS[dtype]
    message = (
        f"Table '{table_name}' has key_dtype int64 or int32, and was looked up with a {dtype.name} "
        f"that is not a whole number below {bound} in size. Larger ids are rounded into each other. "
        "Keep the ids integers, as with tf.strings.to_number(text, tf.int64)."
    )
    known = tf.get_static_value(ids)
    if known is not None and not np.all((np.floor(known) == known) & (np.abs(known) < bound)):
        raise TypeError(message)
    is_key = tf.logical_and(tf.equal(tf.floor(ids), ids), tf.abs(ids) < bound)
    with tf.control_dependencies([tf.Assert(tf.reduce_all(is_key), [message])]):
        return tf.cast(ids, tf.int64)


def weights_for(of: str, weights: Any, values: tf.Tensor) -> tf.Tensor:
    """Flat float32 weights, checked to be one for each of `values`."""
    with _converting(f"weights of {of}"):
        weights = tf.convert_to_tensor(weights)
    if weights.dtype == tf.string:
        raise TypeError(f"The weights of {of} are strings. Convert them with tf.strings.to_number.")
    message = f"The weights of {of} must have one value for each id."
    if not weights.shape.is_compatible_with(values.shape):
        raise ValueError(f"{message} Their shape is {weights.shape}, and the ids' {values.shape}.")
    same = tf.debugging.assert_equal(tf.shape(weights), tf.shape(values), message=message)
    with tf.control_dependencies([same]):
        return tf.reshape(tf.cast(weights, tf.float32), [-1])


def _dense_bags(of: str, keys: Keys, weights: Any) -> Keys:
    values = keys.values
    if not values.shape.ndims:
        raise ValueError(
            f"To pool over their last axis, the ids of {of} need a known rank above 0."
        )
    shape = tf.shape(values)
    return _pooled(
        keys,
        tf.range(tf.size(values)) // tf.maximum(shape[-1], 1),
        None if weights is None else weights_for(of, weights, values),
        shape[:-1],
        values.shape[:-1],
    )


def _sparse_bags(of: str, table: TableConfig, ids: tf.SparseTensor, weights: Any) -> Keys:
    shape = tf.cast(ids.dense_shape[:-1], tf.int32)
    static = ids.get_shape()
    if static.ndims is None:
        static = tf.TensorShape([None] * (tf.dimension_value(ids.indices.shape[-1]) or 2))
        message = (
            f"Sparse ids of {of} have no static rank, and so must have rank {static.ndims}. Give "
            "them a shape, as with tf.sparse_placeholder(tf.int64, [None, None, None])."
        )
        with tf.control_dependencies(
            [tf.Assert(tf.equal(tf.size(shape), static.ndims - 1), [message])]
        ):
            shape = tf.identity(shape)
    if static.ndims == 2:
        bags = tf.cast(ids.indices[:, 0], tf.int32)
    else:
        strides = tf.cumprod(shape, exclusive=True, reverse=True)
        bags = tf.reduce_sum(tf.cast(ids.indices[:, :-1], tf.int32) * strides, axis=1)
    return _pooled(
        _as_int64(table, ids.values),
        bags,
        None if weights is None else weights_for(of, weights.values, ids.values),
        shape,
        static[:-1],
    )

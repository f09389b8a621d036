"""Typed functions for the operations on a table between steps. See ops/engine/table/live.h."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.native import string_ops
from mx_rec.native.library import library

for _op_type in ("MxRecAssign", "MxRecExport", "MxRecTopK"):
    tf.no_gradient(_op_type)


def assign(
    handle: tf.Tensor, keys: tf.Tensor, rows: tf.Tensor, strings: tf.Tensor, cache_on_host: bool
) -> tf.Tensor:
    """How many of the keys are new. `strings` are packed, or empty."""
    return library.mx_rec_assign(handle, keys, rows, cache_on_host, strings)


def remove(handle: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """How many of the keys had a row."""
    return library.mx_rec_remove(handle, keys)


def export(handle: tf.Tensor, as_strings: bool) -> list[tf.Tensor]:
    """The keys, in ascending order, and their rows."""
    keys, rows, strings = library.mx_rec_export(handle)
    return [string_ops.parsed(strings, keys) if as_strings else keys, rows]


def top_k(handle: tf.Tensor, queries: tf.Tensor, k: tf.Tensor, as_strings: bool) -> list[tf.Tensor]:
    """The scores, and their keys."""
    scores, keys, strings = library.mx_rec_top_k(handle, queries, k)
    return [scores, string_ops.parsed(strings, keys) if as_strings else keys]

"""Tells a graph's dense variables from its tables."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.v1 import graph_model

__all__ = ["get_dense_and_sparse_variable"]


def get_dense_and_sparse_variable() -> tuple[list[tf.Variable], list[tf.Variable]]:
    """The default graph's trainable variables, and its tables' variables."""
    return tf.trainable_variables(), [table.variable for table in graph_model.of().tables.values()]

"""Tells a graph's dense variables from its tables."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.v1.model import graph_model

__all__ = ["get_dense_and_sparse_variable"]


def get_dense_and_sparse_variable() -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Tells the default graph's variables apart, for a dense optimizer and a table's.

    Returns:
        The trainable variables, and the tables' variables.

    Example:
        >>> table = create_table(tf.int64, 8, "items", tf.zeros_initializer())
        >>> bias = tf.get_variable("bias", [8])
        >>> dense, sparse = get_dense_and_sparse_variable()
        >>> dense[0] is bias, sparse[0] is table.variable
        (True, True)
    """
    return tf.trainable_variables(), [table.variable for table in graph_model.of().tables.values()]

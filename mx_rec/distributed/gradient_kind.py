"""Tells tables and their gradients from dense ones, for code that knows only tensors."""

from __future__ import annotations

import enum
from typing import Any

from mx_rec.compat import tf

_ATTRIBUTE = "_mx_rec_gradient_kind"
_MOST_OPS_BETWEEN = 4


class Kind(enum.Enum):
    SHARDED = "the gradient of all ranks' batches, for this rank's keys"
    REPLICATED = "the gradient of all ranks' batches, for every key"
    LOCAL = "the gradient of this rank's batch"


def tag(indices: tf.Tensor, kind: Kind) -> None:
    setattr(indices.op, _ATTRIBUTE, kind)


def of(gradient: Any) -> Kind | None:
    """None unless it is a table's gradient, on several ranks."""
    if not isinstance(gradient, tf.IndexedSlices):
        return None
    ops = [gradient.indices.op]
    for _ in range(1 + _MOST_OPS_BETWEEN):
        for op in ops:
            if hasattr(op, _ATTRIBUTE):
                return getattr(op, _ATTRIBUTE)
        ops = [tensor.op for op in ops for tensor in op.inputs if tensor.dtype.is_integer]
    return None


def is_table(variable: object) -> bool:
    return isinstance(variable, tf.Variable) and hasattr(variable, "table")

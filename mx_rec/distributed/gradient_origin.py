"""Tells a gradient that was reduced over the ranks from one that was not, by what it is made from."""

from __future__ import annotations

import enum
from typing import Iterable

from mx_rec.compat import graphs, tf

_ATTRIBUTE = "_mx_rec_is_reduced"
# A norm only scales a gradient, whichever gradients it is the norm of.
_NORMS = ("L2Loss", "EuclideanNorm", "Sqrt", "Rsqrt", "Max")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


class Origin(enum.Enum):
    REDUCED = "a gradient that was reduced"
    LOCAL = "this rank's own gradient"


def tag_reduced(values: tf.Tensor) -> tf.Tensor:
    """`values`, as a gradient that has been reduced."""
    values = tf.identity(values, name="reduced")
    setattr(values.op, _ATTRIBUTE, True)
    return values


def origins(values: tf.Tensor) -> set[Origin]:
    """The gradients that were clipped, scaled, added or accumulated into `values`."""
    trained = {variable.op for variable in tf.trainable_variables()}
    found, seen, stack = set(), {values.op}, [values.op]
    while stack:
        op = stack.pop()
        if hasattr(op, _ATTRIBUTE):
            found.add(Origin.REDUCED)
        elif graphs.is_in_backward_pass(op):
            found.add(Origin.LOCAL)
        elif op.type not in _NORMS and op not in trained:
            new = {tensor.op for tensor in _parts_of(op)} - seen
            seen |= new
            stack += new
    return found


def _parts_of(op: tf.Operation) -> Iterable[tf.Tensor]:
    if op.type in _VARIABLES:
        writers = [user for user in op.outputs[0].consumers() if _writes(user)]
        tensors = [tensor for writer in writers for tensor in writer.inputs]
    else:
        tensors = [*op.inputs, *graphs.captured_by(op)]
    return [each for each in tensors if each.dtype.is_floating or each.dtype == tf.resource]


def _writes(op: tf.Operation) -> bool:
    return op.type.startswith(("Assign", "Scatter", "ResourceScatter"))

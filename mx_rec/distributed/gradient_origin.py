"""Tells a gradient that was reduced over the ranks from one that was not, by what it is made from."""

from __future__ import annotations

import enum

from mx_rec.compat import graphs, tf, walks

_ATTRIBUTE = "_mx_rec_is_reduced"
# A norm only scales a gradient, whichever gradients it is the norm of.
_NORMS = ("L2Loss", "EuclideanNorm", "Sqrt", "Rsqrt", "Max")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_WRITERS = ("Assign", "Scatter", "ResourceScatter")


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

    def made_from(op: tf.Operation) -> list[tf.Operation]:
        is_end = _origin_of(op) is not None or op.type in _NORMS or op in trained
        return [] if is_end else _parts_of(op)

    return set(filter(None, map(_origin_of, walks.reach([values.op], made_from))))


def _origin_of(op: tf.Operation) -> Origin | None:
    if hasattr(op, _ATTRIBUTE):
        return Origin.REDUCED
    return Origin.LOCAL if graphs.is_in_backward_pass(op) else None


def _parts_of(op: tf.Operation) -> list[tf.Operation]:
    if op.type in _VARIABLES:
        writers = [user for user in op.outputs[0].consumers() if user.type.startswith(_WRITERS)]
        tensors = [tensor for writer in writers for tensor in writer.inputs]
    else:
        tensors = [*op.inputs, *graphs.captured_by(op)]
    return [each.op for each in tensors if each.dtype.is_floating or each.dtype == tf.resource]

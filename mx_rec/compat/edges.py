"""Control edges, and the Switch/Merge constructs that an op is in."""

from __future__ import annotations

from typing import Sequence

from tensorflow.python.ops import control_flow_util

from mx_rec.compat import tf


def control_consumers(op: tf.Operation) -> list[tf.Operation]:
    return op._control_outputs


def set_control_inputs(op: tf.Operation, before: Sequence[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(dict.fromkeys(before)))


def has_context(op: tf.Operation) -> bool:
    """Whether `tf.cond` or `tf.while_loop` built `op` as part of a Switch/Merge construct."""
    return op._control_flow_context is not None


def is_guarded(op: tf.Operation) -> bool:
    """Whether the outputs of `op` exist only in one branch, or only inside a loop."""
    if op._control_flow_context is None:
        return op.type in ("Switch", "RefSwitch")
    return control_flow_util.GetOutputContext(op) is not None

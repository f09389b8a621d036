"""An update that is made only sometimes, with no control flow.

The plug-in skips all of a cluster if one input is from an untaken branch, and a card refuses
`Switch` in a graph with dynamic shapes. So the update always runs, and is then undone.
"""

from __future__ import annotations

from typing import Callable, Container

from mx_rec.compat import graphs, tf, variables


def unless(
    is_kept: tf.Tensor, build: Callable[[], tf.Operation], spared: Container[tf.Operation]
) -> tf.Operation:
    """Runs what `build` makes. Unless `is_kept`, each variable but `spared` then gets its value back."""
    gate = tf.no_op(name="remembered")
    with tf.control_dependencies([gate]):
        done = tf.group(build())
    undone = []
    for variable in variables.written_between(gate, done):
        if variable in spared:
            continue
        value = current_value(variable)
        # A new tensor, where the value itself may share the variable's memory.
        before = tf.where_v2(is_kept, tf.zeros([], value.dtype.base_dtype), value)
        graphs.add_control_input(gate, before.op)
        with tf.control_dependencies([done]):
            undone.append(_assign(variable, tf.where_v2(is_kept, current_value(variable), before)))
    return tf.group(done, *undone)


def current_value(variable: tf.Operation) -> tf.Tensor:
    """What the variable holds once the control dependencies are met, in any of the card's clusters."""
    (handle,), dtype = variable.outputs, variable.get_attr("dtype")
    if handle.dtype == tf.resource:
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    # An op that only reads a ref variable may get a copy that was made earlier in the run.
    return tf.raw_ops.AssignAdd(ref=handle, value=tf.zeros(handle.shape, dtype))


def _assign(variable: tf.Operation, value: tf.Tensor) -> tf.Operation:
    (handle,) = variable.outputs
    if handle.dtype == tf.resource:
        return tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return tf.raw_ops.Assign(ref=handle, value=value).op

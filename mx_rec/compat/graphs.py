"""Editing a graph, and telling where in one an op, or the caller, is."""

from __future__ import annotations

import contextlib
import gc
from typing import Callable, Iterator, Sequence

from tensorflow.python.client import session
from tensorflow.python.ops import control_flow_util

from mx_rec.compat import tf

_CONTROL_FLOW_BODIES = {"CondBranchFuncGraph", "WhileCondFuncGraph", "WhileBodyFuncGraph"}


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def add_control_input(op: tf.Operation, before: tf.Operation) -> None:
    op._add_control_input(before)


def control_consumers(op: tf.Operation) -> list[tf.Operation]:
    return op._control_outputs


def set_control_inputs(op: tf.Operation, before: Sequence[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(dict.fromkeys(before)))


def move_consumers(old: tf.Tensor, new: tf.Tensor) -> None:
    """What took `old`, or waited for its op, now has `new`."""
    for op in dict.fromkeys(old.consumers()):
        for index in [i for i, tensor in enumerate(op.inputs) if tensor is old]:
            replace_input(op, index, new)
    for op in control_consumers(old.op):
        set_control_inputs(op, [new.op if each is old.op else each for each in op.control_inputs])


def has_context(op: tf.Operation) -> bool:
    """Whether `tf.cond` or `tf.while_loop` built `op` as part of a Switch/Merge construct."""
    return op._control_flow_context is not None


def is_guarded(op: tf.Operation) -> bool:
    """Whether the outputs of `op` exist only in one branch, or only inside a loop."""
    if op._control_flow_context is None:
        return op.type in ("Switch", "RefSwitch")
    return control_flow_util.GetOutputContext(op) is not None


def replace_constant(op: tf.Operation, value: object) -> None:
    op._set_attr("value", tf.AttrValue(tensor=tf.make_tensor_proto(value)))


def set_flag(op: tf.Operation, name: str) -> None:
    op._set_attr(name, tf.AttrValue(b=True))


def clear_flag(op: tf.Operation, name: str) -> None:
    op._clear_attr(name)


def set_integer(op: tf.Operation, name: str, value: int) -> None:
    op._set_attr(name, tf.AttrValue(i=value))


def set_text(op: tf.Operation, name: str, text: str) -> None:
    op._set_attr(name, tf.AttrValue(s=text.encode()))


def set_gradient(op: tf.Operation, registered_name: str) -> None:
    set_text(op, "_gradient_op_type", registered_name)


def only_if(condition: tf.Tensor, build: Callable[[], tf.Operation | tf.Tensor]) -> tf.Operation:
    """What `build` makes runs only if `condition` holds. The op given waits for it either way.

    Not `tf.cond`, whose function-style form cannot write to a ref variable.
    """
    # Grappler replaces Switch(x, x) with new ops, which lack the mark that keeps them on the host.
    skipped, taken = tf.raw_ops.Switch(data=tf.logical_not(condition), pred=condition)
    with tf.control_dependencies([tf.identity(taken)]):
        done = build()
    with tf.control_dependencies([done]):
        finished = tf.identity(taken)
    return tf.raw_ops.Merge(inputs=[skipped, finished])[0].op


def outside_control_flow(graph: tf.Graph) -> tf.Graph:
    """The graph around any function-style `cond` and `while` bodies that `graph` is among."""
    while type(graph).__name__ in _CONTROL_FLOW_BODIES:
        graph = graph.outer_graph
    return graph


def is_at_top_level(tensor: tf.Tensor) -> bool:
    """Whether `tensor` exists outside every `cond`, `while` and function."""
    return (
        not tensor.graph.building_function and control_flow_util.GetOutputContext(tensor.op) is None
    )


def captured_by(op: tf.Operation) -> list[tf.Tensor]:
    """The outer tensor that `op` stands for, if it is a capture of a function's."""
    pairs = getattr(op.graph, "captures", ()) if op.type == "Placeholder" else ()
    return [outer for outer, inner in pairs if inner.op is op and hasattr(outer, "op")]


def is_in_backward_pass(op: tf.Operation) -> bool:
    """Whether `tf.gradients` or a tape built `op`. The first starts its name scope with `grad_ys_0`."""
    scopes = op.name.split("/")[:-1]
    taken = op.graph._names_in_use
    starts = ("/".join([*scopes[: i + 1], "grad_ys_0"]).lower() for i in range(len(scopes)))
    return "gradient_tape" in scopes or any(name in taken for name in starts)


def building_control_flow() -> bool:
    graph = tf.get_default_graph()
    return graph is not outside_control_flow(graph) or graph._get_control_flow_context() is not None


def device_asked_for() -> tf.DeviceSpec:
    """Where the caller's `tf.device` scopes would put an op."""
    has_scopes = len(tf.get_default_graph()._device_function_stack) > 0
    return tf.DeviceSpec.from_string(tf.no_op(name="placement").device if has_scopes else "")


def building_for_xla() -> bool:
    graph = tf.get_default_graph()
    scopes = graph._attr_scope_map
    asked = "_XlaCompile" in scopes and scopes["_XlaCompile"].b
    return bool(asked or control_flow_util.GraphOrParentsInXlaContext(graph))


@contextlib.contextmanager
def top_level(graph: tf.Graph) -> Iterator[None]:
    """Builds in `graph`, free of the caller's control flow and control dependencies."""
    with graph.as_default(), graph.control_dependencies(None):
        yield


@contextlib.contextmanager
def counted_as(graph: tf.Graph, ops: int) -> Iterator[None]:
    """Makes what is built inside count as this many ops, however many it is.

    TensorFlow 1.15 seeds each random op with the count so far. So on it a model would otherwise
    start from other dense weights on another backend or number of ranks.
    """
    if not tf.VERSION.startswith("1."):
        yield
        return
    start = graph._next_id_counter
    yield
    graph._next_id_counter = max(graph._next_id_counter, start + ops)


def open_sessions(graph: tf.Graph) -> list[tf.Session]:
    """Searches the whole heap, so it is for rare calls."""
    return [
        found
        for found in gc.get_objects()
        if issubclass(type(found), session.BaseSession)
        and getattr(found, "_graph", None) is graph
        and not found._closed
    ]

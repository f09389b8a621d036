"""Brings the frozen tables' variables into the `cond` and `while` bodies that read them."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable, Mapping, Sequence

from mx_rec.compat import tf, walks
from mx_rec.compat.graph_defs import functions_called, node_of
from mx_rec.saver.freezing.body import Body, data_inputs, set_data_inputs

BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_RESOURCE = tf.resource.as_datatype_enum


def in_frame_of(body: Body, node: tf.NodeDef, handles: Sequence[str]) -> list[str]:
    """`handles`, entered into each Switch-and-Merge loop that `node` is in."""
    entered = list(handles)
    for frame in reversed(_frames_around(body, node)):
        for i, handle in enumerate(entered):
            enter = tf.NodeDef(name=body.fresh_name("enter"), op="Enter", input=[handle])
            enter.attr["T"].type, enter.attr["is_constant"].b = _RESOURCE, True
            for name in ("frame_name", "parallel_iterations"):
                if name in frame.attr:
                    enter.attr[name].CopyFrom(frame.attr[name])
            entered[i] = body.reference(body.add(enter).name)
    return entered


def _frames_around(body: Body, node: tf.NodeDef) -> list[tf.NodeDef]:
    """An Enter op of each, the innermost first. Any path back from a node crosses them all."""
    frames, left, seen = [], 0, set()
    while node.name not in seen:
        seen.add(node.name)
        if node.op in ("Exit", "RefExit"):
            left += 1
        elif node.op in ("Enter", "RefEnter"):
            if left:
                left -= 1
            else:
                frames.append(node)
        before = (body.nodes[name] for name in map(node_of, node.input) if name in body.nodes)
        node = next((n for n in before if not n.op.endswith("NextIteration")), node)
    return frames


def pass_into_functions(
    top: Body, functions: Mapping[str, Body], readers: Iterable[str], handles: Sequence[str]
) -> list[str]:
    """Gives `readers`, and the functions around them, one more argument for each of `handles`."""
    nodes = ((body, node) for body in (top, *functions.values()) for node in body)
    calls = [(body, node, functions_called(node)) for body, node in nodes]
    changes_with: dict[str, list[str]] = defaultdict(list)
    for body, _, called in calls:
        caller = [body.function.signature.name] if body.function else []
        for name in called:
            changes_with[name] += [*called, *caller]  # An op's functions take the same arguments.
    extended = set(walks.reach(readers, changes_with.__getitem__))

    arguments = [f"mx_rec_frozen_table_{i}" for i in range(len(handles))]
    loop_bodies = set()
    for body, node, called in calls:
        if extended.intersection(called):
            _extend_call(node, in_frame_of(body, node, arguments if body.function else handles))
            if node.op in LOOPS:
                loop_bodies.add(node.attr["body"].func.name)
    for name in extended:
        _extend_function(functions[name], arguments, passes_them_on=name in loop_bodies)
    return arguments


def _extend_call(node: tf.NodeDef, handles: Sequence[str]) -> None:
    if node.op not in BRANCHES + LOOPS + CALLS:
        raise ValueError(
            f"'{node.name}' is a {node.op} op with a lookup inside it. Only a lookup inside tf.cond, "
            "tf.switch_case, tf.while_loop or tf.function can be frozen: look the keys up outside."
        )
    set_data_inputs(node, [*data_inputs(node), *handles])
    node.attr["T" if node.op in LOOPS else "Tin"].list.type.extend([_RESOURCE] * len(handles))
    if node.op in LOOPS:
        _add_scalar_shapes(node.attr, "output_shapes", len(handles))
        _add_scalar_shapes(node.attr, "_output_shapes", len(handles))


def _extend_function(body: Body, arguments: Sequence[str], passes_them_on: bool) -> None:
    function = body.function
    assert function is not None
    function.signature.is_stateful = True
    _add_scalar_shapes(function.attr, "_input_shapes", len(arguments))
    for name in arguments:
        function.signature.input_arg.add(name=name, type=_RESOURCE)
        if passes_them_on:
            function.signature.output_arg.add(name=f"{name}_out", type=_RESOURCE)
            function.ret[f"{name}_out"] = name


def _add_scalar_shapes(attributes: Mapping[str, tf.AttrValue], name: str, count: int) -> None:
    if name in attributes and attributes[name].list.shape:
        for _ in range(count):
            attributes[name].list.shape.add()

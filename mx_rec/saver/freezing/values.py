"""Gives ops the values of variables in place of their handles, through branches, loops and calls.

A request that takes all these values from one snapshot cannot see half of an update.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Container, Dict, Iterator, Mapping, NamedTuple, Tuple

from mx_rec.compat import tf
from mx_rec.compat.graph_defs import functions_called, library_of, node_of
from mx_rec.compat.saved_models import FunctionDef
from mx_rec.saver.freezing.body import Body, data_inputs, set_data_inputs
from mx_rec.saver.freezing.control_flow import BRANCHES, CALLS, LOOPS

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_FORWARDS = ("Identity", "IdentityN", "Enter", "Switch")
_HINTS = ("_output_shapes", "_handle_dtypes", "_handle_shapes", "_read_only_resource_inputs")


class Value(NamedTuple):
    """What a handle stands for."""

    name: str
    dtype: tf.DType
    shape: tuple[int | None, ...] | None


class Uses(NamedTuple):
    read: set[str]
    other: dict[str, str]  # For each variable that is not only read, what does more with it.


_Output = Tuple[str, int]
_Inputs = Dict[int, Value]


class Library:
    """A graph's functions. One that is to take values is copied, and the copy is edited."""

    def __init__(self, graph_def: tf.GraphDef, scope: str) -> None:
        self._library, self._scope = graph_def.library, scope
        self._originals = {name: f.SerializeToString() for name, f in library_of(graph_def).items()}
        self._uses: dict[tuple[object, ...], Uses] = {}
        self._copies: dict[tuple[object, ...], str] = {}
        self.added: dict[str, Body] = {}

    def uses(
        self, body: Body, handles: Mapping[str, Value], within: Container[str] | None = None
    ) -> Uses:
        """What the nodes `within` the body do with `handles`, which are nodes or arguments."""
        return self._uses_in(body, handles, within, is_loop_body=False)

    def replace(
        self,
        body: Body,
        handles: Mapping[str, Value],
        references: Mapping[str, str],
        within: Container[str],
    ) -> None:
        """Those nodes take `references`, by handle. They must do nothing with them but read."""
        self._edit(body, _follow(body, handles, within)[0], references)

    def _uses_in(
        self,
        body: Body,
        handles: Mapping[str, Value],
        within: Container[str] | None,
        is_loop_body: bool,
    ) -> Uses:
        consumers, carried = _follow(body, handles, within)
        found = Uses(set(), {})
        for node, inputs in consumers:
            names = [value.name for value in inputs.values()]
            if node.op in _READS:
                found.read.update(names)
            elif node.op in BRANCHES + LOOPS + CALLS:
                for function, arguments in _callees(node, inputs):
                    inner = self._uses_of(function, arguments, _is_loop_body(node, function))
                    found.read.update(inner.read)
                    found.other.update(inner.other)
            elif node.op not in _FORWARDS:
                found.other.update(dict.fromkeys(names, f"the {node.op} op '{node.name}'"))
        for output in map(_output_of, [] if is_loop_body else body.results()):
            if output in carried:
                found.other[carried[output].name] = "a function that returns it"
        return found

    def _uses_of(self, name: str, arguments: _Inputs, is_loop_body: bool) -> Uses:
        key = (name, *sorted(arguments.items()))
        if key not in self._uses:
            function = FunctionDef.FromString(self._originals[name])
            body, handles = Body(function, self._scope), _by_name(function, arguments)
            self._uses[key] = self._uses_in(body, handles, None, is_loop_body)
        return self._uses[key]

    def _edit(
        self, body: Body, consumers: list[tuple[tf.NodeDef, _Inputs]], references: Mapping[str, str]
    ) -> None:
        renamed = {}
        for node, inputs in consumers:
            for index in inputs:
                node.input[index] = references.get(node_of(node.input[index]), node.input[index])
            _drop_hints(node)
            if node.op == "ReadVariableOp":
                renamed[body.reference(node.name, "value")] = body.reference(node.name)
            if node.op in _READS:
                _read_value(body, node, inputs[0])
                continue
            types = node.attr["Tin" if "Tin" in node.attr else "T"]
            for index, value in inputs.items():
                if node.op in ("Identity", "Enter", "Switch"):
                    types.type = value.dtype.as_datatype_enum
                else:
                    types.list.type[index - (node.op in BRANCHES)] = value.dtype.as_datatype_enum
                if node.op in LOOPS:
                    _set_shape(node.attr, "output_shapes", index, value)
            copies = {
                function: self._copy_of(function, arguments, _is_loop_body(node, function))
                for function, arguments in _callees(node, inputs)
            }
            for attribute in node.attr.values():
                for called in (attribute.func, *attribute.list.func):
                    if called.name:
                        called.name = copies[called.name]
        body.rename_references(renamed)

    def _copy_of(self, name: str, arguments: _Inputs, is_loop_body: bool) -> str:
        key = (name, *sorted(arguments.items()))
        if key not in self._copies:
            copied = self._copies[key] = f"{name}_{self._scope}_{len(self._copies)}"
            function = self._library.function.add()
            function.ParseFromString(self._originals[name])
            function.signature.name = copied
            for index, value in arguments.items():
                _take_value(function, index, value, is_loop_body)
            body = self.added[copied] = Body(function, self._scope)
            self._edit(body, _follow(body, _by_name(function, arguments), None)[0], {})
        return self._copies[key]


def _output_of(reference: str) -> _Output:
    """It is right for the ops that `_follow` follows."""
    name, *rest = reference.split(":")
    return name, 1 if rest[:1] == ["output_true"] else int(rest[-1]) if rest else 0


def _follow(
    body: Body, handles: Mapping[str, Value], within: Container[str] | None
) -> tuple[list[tuple[tf.NodeDef, _Inputs]], dict[_Output, Value]]:
    """The nodes that the handles reach, each with those of its inputs, and the tensors on the way."""
    takers = defaultdict(list)
    for node in body:
        if within is None or node.name in within:
            for index, reference in enumerate(data_inputs(node)):
                takers[_output_of(reference)].append((node, index))
    carried = {(name, 0): value for name, value in handles.items()}
    reached: dict[str, _Inputs] = defaultdict(dict)
    waiting = list(carried)
    while waiting:
        output = waiting.pop()
        for node, index in takers[output]:
            reached[node.name][index] = carried[output]
            if node.op in _FORWARDS + LOOPS:
                for passed in (0, 1) if node.op == "Switch" else (index,):
                    carried[node.name, passed] = carried[output]
                    waiting.append((node.name, passed))
    return [(body.nodes[name], inputs) for name, inputs in reached.items()], carried


def _callees(node: tf.NodeDef, inputs: _Inputs) -> Iterator[tuple[str, _Inputs]]:
    """A branch's first input chooses its function, and is no argument."""
    arguments = {index - (node.op in BRANCHES): value for index, value in inputs.items()}
    return ((name, arguments) for name in functions_called(node))


def _is_loop_body(node: tf.NodeDef, function: str) -> bool:
    return node.op in LOOPS and node.attr["body"].func.name == function


def _by_name(function: FunctionDef, arguments: _Inputs) -> dict[str, Value]:
    return {function.signature.input_arg[index].name: value for index, value in arguments.items()}


def _read_value(body: Body, node: tf.NodeDef, value: Value) -> None:
    """The node keeps its name, and passes on the result of the same op for tensors."""
    op, inputs, dtype = node.op, data_inputs(node), value.dtype
    settings = {name: node.attr[name] for name in node.attr}
    if op == "VariableShape":
        dtype = tf.as_dtype(settings["out_type"].type) if "out_type" in settings else tf.int32
        inputs = body.splice(
            "shape",
            lambda x: [tf.shape(x, out_type=dtype)],
            [(inputs[0], value.dtype)],
            node.device,
        )
    elif op != "ReadVariableOp":
        batch = settings["batch_dims"].i if "batch_dims" in settings else 0

        def gather(values: tf.Tensor, at: tf.Tensor) -> list[tf.Tensor]:
            if op == "ResourceGatherNd":
                return [tf.raw_ops.GatherNd(params=values, indices=at)]
            return [tf.raw_ops.GatherV2(params=values, indices=at, axis=batch, batch_dims=batch)]

        types = (dtype, tf.as_dtype(settings["Tindices"].type))
        inputs = body.splice("gather", gather, list(zip(inputs, types)), node.device)
    node.op = "Identity"
    set_data_inputs(node, inputs)
    node.ClearField("attr")
    node.attr["T"].type = dtype.as_datatype_enum


def _drop_hints(node: tf.NodeDef) -> None:
    """They describe handles. A loader infers them again."""
    for name in set(_HINTS).intersection(node.attr):
        del node.attr[name]
    _clear(node, "experimental_type")


def _take_value(function: FunctionDef, index: int, value: Value, passes_it_on: bool) -> None:
    signature = function.signature
    for argument in (signature.input_arg[index], *signature.output_arg[index:][:passes_it_on]):
        argument.type = value.dtype.as_datatype_enum
        _clear(argument, "handle_data", "experimental_full_type")
    _set_shape(function.attr, "_input_shapes", index, value)
    for described in (function.arg_attr, getattr(function, "resource_arg_unique_id", {})):
        if index in described:
            del described[index]


def _set_shape(attributes: Mapping[str, tf.AttrValue], name: str, index: int, value: Value) -> None:
    if name in attributes and attributes[name].list.shape:
        attributes[name].list.shape[index].CopyFrom(tf.TensorShape(value.shape).as_proto())


def _clear(message: tf.NodeDef, *fields: str) -> None:
    """An older release may not have them."""
    for field in set(fields).intersection(message.DESCRIPTOR.fields_by_name):
        message.ClearField(field)

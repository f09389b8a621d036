"""Graph functions that are written straight from ops' definitions.

That is several times as fast as building each op again, and it copies a Switch/Merge loop, cycles
and all.
"""

from __future__ import annotations

import hashlib
from typing import Any, Callable, Iterable, Iterator, Sequence

from tensorflow.core.framework import function_pb2, types_pb2
from tensorflow.python.framework import function

from mx_rec.compat import tf

Function = Any


def define(
    name: str,
    ops: Iterable[tf.Operation],
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    after: Sequence[tf.Operation] = (),
) -> Function:
    """A function of copies of `ops`, on no device. With `after`, one more output waits for those."""
    inside = dict.fromkeys(ops)
    definition = function_pb2.FunctionDef()
    signature, names = definition.signature, {}
    for index, tensor in enumerate(inputs):
        names[tensor.name] = f"mx_rec_input_{index}"
        signature.input_arg.add(name=names[tensor.name], type=tensor.dtype.as_datatype_enum)
    kinds: dict[str, Any] = {}
    for op in inside:
        kind = kinds.get(op.type) or kinds.setdefault(op.type, op.op_def)
        signature.is_stateful |= kind.is_stateful
        for index, output in enumerate(_output_names(op, kind)):
            names[f"{op.name}:{index}"] = f"{op.name}:{output}"
    for op in inside:
        node = definition.node_def.add()
        node.CopyFrom(op.node_def)
        node.device = ""
        if "_class" in node.attr:
            del node.attr["_class"]
        sources = [names[tensor.name] for tensor in op.inputs]
        if len(node.input) > len(sources):
            sources += [f"^{before.name}" for before in op.control_inputs if before in inside]
        node.input[:] = sources
    results = [(names[tensor.name], tensor.dtype.as_datatype_enum) for tensor in outputs]
    if after:
        node = definition.node_def.add(name="mx_rec_done", op="Const")
        node.input.extend(f"^{op.name}" for op in after)
        node.attr["dtype"].type = types_pb2.DT_BOOL
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(True))
        results.append(("mx_rec_done:output:0", types_pb2.DT_BOOL))
    for index, (source, dtype) in enumerate(results):
        signature.output_arg.add(name=f"mx_rec_output_{index}", type=dtype)
        definition.ret[f"mx_rec_output_{index}"] = source
    digest = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()
    signature.name = f"{name}_{digest[:12]}"
    return function._from_definition(definition)


def _output_names(op: tf.Operation, kind: Any) -> Iterator[str]:
    for output in kind.output_arg:
        count = 1
        if output.number_attr:
            count = op.get_attr(output.number_attr)
        elif output.type_list_attr:
            count = len(op.get_attr(output.type_list_attr))
        yield from (f"{output.name}:{index}" for index in range(count))


def trace(
    name: str,
    build: Callable[[list[tf.Tensor]], Sequence[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
) -> Function:
    """A function of what `build` makes. Any function that it calls joins the default graph."""
    with tf.Graph().as_default() as scratch:
        inputs = [tf.placeholder(spec.dtype, spec.shape) for spec in specs]
        outputs = build(list(inputs))
    for called in scratch._functions.values():
        add_to_graph(called, tf.get_default_graph())
    arguments = {tensor.op for tensor in inputs}
    ops = [op for op in scratch.get_operations() if op not in arguments]
    return define(name, ops, inputs, outputs)


def add_to_graph(called: Function, graph: tf.Graph) -> None:
    if not graph._is_function(called.name):
        graph._add_function(called)


def call(called: Function, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return tf.nest.flatten(called(*inputs))


def attribute(op: tf.Operation, name: str) -> Any:
    """The function that an attribute names, in the form that raw ops take."""
    return tf.NameAttrList(name=op.get_attr(name).name)


def set_attribute(op: tf.Operation, name: str, value: Function) -> None:
    add_to_graph(value, op.graph)
    op._set_attr(name, tf.AttrValue(func=tf.NameAttrList(name=value.name)))


def body(graph: tf.Graph, name: str) -> Sequence[Any] | None:
    """The NodeDefs of the graph's function of that name, if it has one."""
    found = graph._get_function(name)
    if found is None:
        return None
    return (getattr(found, "cached_definition", None) or found.definition).node_def


def op_def(graph: tf.Graph, op_type: str) -> Any:
    lookup = getattr(graph, "op_def_for_type", None) or graph._get_op_def
    return lookup(op_type)


def as_graph_def(called: Function) -> tf.GraphDef:
    """The function's body as a graph, with a placeholder for each input."""
    definition, graph_def = called.definition, tf.GraphDef()
    for argument in definition.signature.input_arg:
        graph_def.node.add(name=argument.name, op="Placeholder").attr["dtype"].type = argument.type
    graph_def.node.extend(definition.node_def)
    for argument in definition.signature.output_arg:
        node = graph_def.node.add(name=argument.name, op="Identity")
        node.input.append(definition.ret[argument.name])
        node.attr["T"].type = argument.type
    graph = tf.get_default_graph()
    flat = {}
    for node in definition.node_def:
        op = graph.get_operation_by_name(node.name) if node.name != "mx_rec_done" else None
        outputs = ["output:0"] if op is None else _output_names(op, op.op_def)
        for index, output in enumerate(outputs):
            flat[f"{node.name}:{output}"] = f"{node.name}:{index}" if index else node.name
    for node in graph_def.node:
        node.input[:] = [flat.get(source, source) for source in node.input]
    return graph_def


def is_op_type(graph: tf.Graph, name: str) -> bool:
    try:
        op_def(graph, name)
    except (tf.errors.OpError, KeyError, RuntimeError):
        return False
    return True

"""Puts stock ops in the place of ours, in the functions of an object-based SavedModel."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Sequence

from mx_rec.compat import tf
from mx_rec.compat.graph_defs import node_of
from mx_rec.compat.saved_models import op_def_registry
from mx_rec.embedding import exports
from mx_rec.saver.freezing import stock
from mx_rec.saver.freezing.body import Body, data_inputs, set_data_inputs
from mx_rec.saver.freezing.search import Searches

_CANNOT_TRAIN = "This function trained an mx_rec table, and the model has since been frozen."


def label_of(body: Body, read: tf.NodeDef) -> str:
    """Of the table that the op reads."""
    node = body.nodes.get(node_of(read.input[0]))
    while node is not None and node.op == "Identity":
        node = body.nodes.get(node_of(node.input[0]))
    if node is None or exports.ATTRIBUTE not in node.attr:
        raise ValueError(
            f"The lookup '{read.name}' does not say which table it reads. Freeze the export before "
            "any other tool edits it."
        )
    return str(node.attr[exports.ATTRIBUTE].s.decode())


def replace_read(
    body: Body,
    read: tf.NodeDef,
    handles: Sequence[str],
    layout: stock.Layout,
    table: str,
    initial_rows: Callable[[tf.Tensor], tf.Tensor] | None,
) -> None:
    def build(*tensors: tf.Tensor) -> list[tf.Tensor]:
        values, found, inverse = stock.read(
            layout.open(table, tensors[:-1]), tensors[-1:], initial_rows
        )
        return [*stock.expand(values, inverse), *stock.expand(found, inverse)]

    inputs = [*((handle, tf.resource) for handle in handles), (read.input[1], tf.int64)]
    results = body.splice("read", build, inputs)
    _forward(body, read, results, [("values", tf.float32, 1), ("found", tf.bool, 1)])


def replace_top_k(
    body: Body,
    node: tf.NodeDef,
    handles: Sequence[str],
    searches: Searches,
    table: str,
    of_strings: Sequence[str],
) -> None:
    """`of_strings` are the handles of the table's strings, if it keeps them."""
    results = searches.splice(body, table, handles, *node.input[1:3])
    outputs = [("scores", tf.float32, 1), ("keys", tf.int64, 1), ("strings", tf.uint8, 1)]
    if of_strings:
        results.append(searches.splice_strings(body, table, of_strings, results[1], as_proto=True))
    else:
        results += body.splice(
            "none", lambda _: [tf.zeros([0], tf.uint8)], [(results[1], tf.int64)]
        )
    _forward(body, node, results, outputs)


def replace_deduplication(body: Body, node: tf.NodeDef) -> None:
    settings, *lookups = data_inputs(node)
    sizes = tf.make_ndarray(body.nodes[node_of(settings)].attr["value"].tensor)[:, 0]

    def build(*keys: tf.Tensor) -> list[tf.Tensor]:
        remaining = iter(keys)
        groups = [_deduplicated(list(itertools.islice(remaining, size))) for size in sizes]
        return [tensor for column in zip(*groups) for tensors in column for tensor in tensors]

    results = body.splice("unique", build, [(keys, tf.int64) for keys in lookups])
    outputs = [("unique", tf.int64, len(sizes)), ("counts", tf.int32, len(sizes))]
    _forward(body, node, results, [*outputs, ("positions", tf.int32, len(lookups))])


def _deduplicated(lookups: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], ...]:
    flat = [tf.reshape(lookup, [-1]) for lookup in lookups]
    unique, inverse, counts = tf.unique_with_counts(tf.concat(flat, 0))
    parts = tf.split(inverse, tf.stack([tf.size(part) for part in flat]), num=len(flat))
    return [unique], [counts], [tf.reshape(p, tf.shape(keys)) for p, keys in zip(parts, lookups)]


def replace_gradient_hook(body: Body, node: tf.NodeDef) -> None:
    """A function that was traced under a tape passes its rows through this op."""
    count = node.attr["N"].i
    _forward(body, node, node.input[3 : 3 + count], [("same_results", tf.float32, count)])


def blank_handle(body: Body, node: tf.NodeDef) -> None:
    """A session restores no handle, and nothing needs one any more."""
    _become(node, "Const", [])
    node.attr["dtype"].type = tf.int64.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0, tf.int64))
    body.rename_references({body.reference(node.name, "value"): body.reference(node.name)})


def replace_with_refusal(body: Body, node: tf.NodeDef) -> None:
    """For an op that trains. The function still loads, and fails if it is called."""
    op_def = op_def_registry.get(node.op)
    outputs = [
        (arg.name, tf.as_dtype(arg.type), node.attr[arg.number_attr].i if arg.number_attr else 1)
        for arg in op_def.output_arg
    ]
    dtypes = [dtype for _, dtype, count in outputs for _ in range(count)] or [tf.bool]

    def build(_: tf.Tensor) -> list[tf.Tensor]:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[_CANNOT_TRAIN])]):
            return [tf.placeholder_with_default(tf.zeros([], dtype), None) for dtype in dtypes]

    first = tf.as_dtype(op_def.input_arg[0].type)
    results = body.splice("refuse", build, [(node.input[0], first)])
    _forward(body, node, results, outputs or [("refused", tf.bool, 1)])


def _forward(
    body: Body, node: tf.NodeDef, results: Sequence[str], outputs: Sequence[tuple[str, Any, int]]
) -> None:
    """The node keeps its name and its outputs' shapes. `outputs` has a name, a type and a length."""
    _become(node, "IdentityN", results)
    flat = [(name, dtype, i) for name, dtype, count in outputs for i in range(count)]
    node.attr["T"].list.type.extend(dtype.as_datatype_enum for _, dtype, _ in flat)
    body.rename_references(
        {
            f"{node.name}:{name}:{i}": f"{node.name}:output:{index}"
            for index, (name, _, i) in enumerate(flat)
        }
    )


def _become(node: tf.NodeDef, op: str, inputs: Sequence[str]) -> None:
    node.op = op
    set_data_inputs(node, inputs)
    for name in set(node.attr) - {"_output_shapes"}:
        del node.attr[name]

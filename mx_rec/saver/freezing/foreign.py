"""Removes the ops that a process without mx_rec cannot run, and those that take data from them."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable, Iterator, Mapping

from mx_rec.compat import tf, walks
from mx_rec.compat.devices import HOST
from mx_rec.compat.graph_defs import functions_used, node_of
from mx_rec.saver.freezing.body import Body, data_inputs, set_data_inputs, tag_of

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def find(
    body: Body, broken_functions: Mapping[str, str], known: Mapping[str, str]
) -> dict[str, str]:
    """The nodes to remove, each with a description of the op that is to blame."""
    blamed = dict(known)
    followers = defaultdict(list)
    for node in body:
        sources = [node_of(reference) for reference in data_inputs(node)]
        for source in sources:
            followers[source].append(node.name)
        if node.op == "MakeIterator":
            followers[node.name].append(sources[1])
        broken = functions_used(node, broken_functions)
        if broken:
            blamed[node.name] = broken_functions[broken[0]]
        elif node.op.startswith("MxRec") or node.op in _PYTHON_OPS:
            blamed[node.name] = f"the {node.op} op '{node.name}'"
        elif node.op == "MutexV2" and node.attr["shared_name"].s.startswith(b"mx_rec/"):
            blamed[node.name] = f"the cache's lock '{node.name}'"
        elif _is_cache_field(node):
            blamed[node.name] = f"the cache variable '{node.name}'"

    def spread(name: str) -> Iterator[str]:
        for follower in followers[name]:
            if follower in blamed or follower not in body.nodes:
                continue
            if body.nodes[follower].op == "OptionalFromValue":
                # A `cond` keeps its intermediate results for its gradient, which is removed too.
                _turn_into(body.nodes[follower], "OptionalNone")
            else:
                blamed[follower] = blamed[name]
                yield follower

    walks.reach(blamed, spread)
    return blamed


def clean_functions(functions: Mapping[str, Body]) -> dict[str, str]:
    """Removes what it can. Gives the functions whose results need such an op, with its description."""
    broken: dict[str, str] = {}
    while True:
        found = {
            name: find(body, broken, {}) for name, body in functions.items() if name not in broken
        }
        newly = {
            name: blamed[source]
            for name, blamed in found.items()
            for source in map(node_of, functions[name].results())
            if source in blamed
        }
        if not newly:
            break
        broken.update(newly)
    for name, blamed in found.items():
        functions[name].remove(set(blamed))
    return broken


def blank_captures(top: Body) -> None:
    """A `cond` or `while` still takes the handle of a table that it used to read, and on an
    accelerator its cache. They become constants, so that it is not removed along with them."""
    for node in top:
        if node.op == "MxRecTable":
            _turn_into_zero(node, tf.int64)
        elif node.op == "StopGradient" and _is_cache_field(top.nodes[node_of(node.input[0])]):
            _turn_into_zero(node, tf.float32)


def leave_accelerator(top: Body, functions: Iterable[Body]) -> None:
    """The device that held the caches need not exist in the server."""
    devices = {node.device for node in top if _is_cache_field(node)} - {HOST}
    for body in (top, *functions):
        for node in body:
            if node.device in devices:
                node.device = ""


def _is_cache_field(node: tf.NodeDef) -> bool:
    return tag_of(node).get("role") == "plane"


def _turn_into_zero(node: tf.NodeDef, dtype: tf.DType) -> None:
    _turn_into(node, "Const")
    node.attr["dtype"].type = dtype.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0, dtype))


def _turn_into(node: tf.NodeDef, op: str) -> None:
    node.op = op
    set_data_inputs(node, [])
    node.ClearField("attr")

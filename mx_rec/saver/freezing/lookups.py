"""Finds each lookup by its node tags, and binds its deferred tensors to stock ops.

Whatever stood between a lookup's keys and those tensors is then unused, be it a read, a swap, an
exchange between ranks, or the op that refuses a training lookup that was never lowered.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.compat.graph_defs import node_of
from mx_rec.saver.freezing import stock
from mx_rec.saver.freezing.body import Body, data_inputs, set_data_inputs, tag_of
from mx_rec.saver.freezing.initial_rows import InitialRows

_REPLACEMENTS: dict[str, tuple[Callable[..., list[tf.Tensor]], str, Sequence[tf.DType]]] = {
    "MxRecWriteOut": (lambda values: [tf.identity(values)], "rows", [tf.float32]),
    "MxRecExpand": (stock.expand, "rows", [tf.float32, tf.int32]),
    "MxRecPool": (stock.pool, "sums", [tf.float32, tf.int32, tf.int32, tf.float32, tf.int32]),
}
_HOOKS_WITH_A_TOKEN = (b"MxRecLookup", b"MxRecUniqueRows", b"MxRecIdle")


class UsedTable(NamedTuple):
    name: str
    dim: int
    is_save: bool


class TaggedGroup(NamedTuple):
    table: UsedTable
    rows: tf.NodeDef
    found: tf.NodeDef | None
    lookups: list[tuple[tf.NodeDef, tf.NodeDef]]  # Each one's keys, and its inverse indices.


def groups_in(body: Body, needed: set[str] | None = None) -> list[TaggedGroup]:
    """With `needed`, only the lookups among those nodes."""
    nodes: dict[tuple[str, str], tf.NodeDef] = {}
    members = defaultdict(list)
    for node in body:
        tag = tag_of(node)
        role = tag.get("role")
        if role == "positions" and (needed is None or node.name in needed):
            members[tag["group"]].append(node)
        elif role in ("keys", "rows", "found"):
            label = tag["lookup" if role == "keys" else "group"]
            if nodes.setdefault((role, label), node) is not node and body.function is None:
                raise ValueError(
                    f"The graph holds two copies of '{label}', as it does when a model is imported "
                    "twice. Export a model that was built with create_table and sparse_lookup."
                )
    groups = []
    for label, inverses in members.items():
        rows = nodes.get(("rows", label))
        keys = [nodes.get(("keys", tag_of(inverse)["lookup"])) for inverse in inverses]
        if rows is None or any(node is None for node in keys):
            raise ValueError(
                f"Part of the lookup '{inverses[0].name}' was removed from the graph. Freeze the "
                "export before any other tool edits it."
            )
        tag = tag_of(rows)
        table = UsedTable(tag["table"], tag["dim"], tag["is_save"])
        found = nodes.get(("found", label))
        groups.append(TaggedGroup(table, rows, found, list(zip(keys, inverses))))
    return groups


def bind(
    body: Body,
    group: TaggedGroup,
    handles: Sequence[str],
    layout: stock.Layout,
    initial: InitialRows | None = None,
) -> None:
    inputs = [(handle, tf.resource) for handle in handles]
    inputs += [(body.reference(keys.name), tf.int64) for keys, _ in group.lookups]

    def build(*tensors: tf.Tensor) -> list[tf.Tensor]:
        table = layout.open(group.table.name, tensors[: len(handles)])
        return stock.read(table, tensors[len(handles) :], initial)

    results = body.splice("read", build, inputs)
    deferred = [group.rows, group.found, *(inverse for _, inverse in group.lookups)]
    for node, result in zip(deferred, results):
        if node is not None:
            if body.function is not None:
                _keep_for_gradient(body, node)
            set_data_inputs(node, [result])


def _keep_for_gradient(body: Body, deferred: tf.NodeDef) -> None:
    """What a loop stores for its gradient is the tensor behind the Identity ops of `deferred`."""
    behind = deferred.input[0]
    while node_of(behind) in body.nodes and body.nodes[node_of(behind)].op == "Identity":
        behind = body.nodes[node_of(behind)].input[0]
    for node in body:
        if node.op == "TensorListPushBack" and node.input[1] == behind:
            node.input[1] = body.reference(deferred.name)


def replace_arithmetic(body: Body) -> None:
    """The ops after the deferred tensors keep their names, which a signature may use."""
    renamed = {}
    for node in body:
        if node.op in _REPLACEMENTS:
            build, output, dtypes = _REPLACEMENTS[node.op]
            inputs = list(zip(data_inputs(node), dtypes))
            set_data_inputs(node, body.splice(output, build, inputs, node.device))
            node.op, node.attr["T"].type = "Identity", tf.float32.as_datatype_enum
            renamed[body.reference(node.name, output)] = body.reference(node.name)
    body.rename_references(renamed)


def cut_gradient_tokens(body: Body) -> None:
    """A training lookup's result waits for a scalar that comes from the cache variable."""
    for node in body:
        gradient = node.attr["_gradient_op_type"].s if "_gradient_op_type" in node.attr else b""
        if gradient in _HOOKS_WITH_A_TOKEN:
            rows = data_inputs(node)[0]
            (zero,) = body.splice("thread", lambda _: [tf.constant(0.0)], [(rows, tf.float32)])
            set_data_inputs(node, [rows, zero])
        if gradient.startswith(b"MxRec"):
            del node.attr["_gradient_op_type"]

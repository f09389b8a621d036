"""The nodes of a graph or of a function, behind one interface."""

from __future__ import annotations

import json
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from mx_rec.compat import tf, walks
from mx_rec.compat.devices import HOST
from mx_rec.compat.graph_defs import node_of
from mx_rec.compat.saved_models import FunctionDef
from mx_rec.v1.model import node_tags


def data_inputs(node: tf.NodeDef) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def set_data_inputs(node: tf.NodeDef, references: Sequence[str]) -> None:
    node.input[:] = [*references, *(name for name in node.input if name.startswith("^"))]


def tag_of(node: tf.NodeDef) -> dict[str, Any]:
    if node_tags.ATTRIBUTE not in node.attr:
        return {}
    tag = json.loads(node.attr[node_tags.ATTRIBUTE].s)
    if not isinstance(tag, dict) or tag.get("version") != node_tags.VERSION:
        raise ValueError(
            f"Node '{node.name}' was exported by another version of mx_rec. Freeze it with that one."
        )
    return tag


def keep_only(repeated: Any, is_kept: Callable[[Any], bool]) -> None:
    """Filters a repeated field in place. Deleting from its middle would take quadratic time."""
    repeated.sort(key=lambda item: not is_kept(item))
    del repeated[sum(map(is_kept, repeated)) :]


class Body:
    """A GraphDef or a FunctionDef, which it edits in place."""

    def __init__(self, proto: tf.GraphDef | FunctionDef, scope: str) -> None:
        self.function = proto if isinstance(proto, FunctionDef) else None
        self._nodes = proto.node if self.function is None else proto.node_def
        self._scope = scope
        self._added = 0
        self.nodes: dict[str, tf.NodeDef] = {node.name: node for node in self._nodes}

    def __iter__(self) -> Iterator[tf.NodeDef]:
        return iter(list(self.nodes.values()))

    def fresh_name(self, label: str) -> str:
        self._added += 1
        return f"{self._scope}/{label}_{self._added}"

    def reference(self, node: str, output: str = "output") -> str:
        """To a node's first output. In a function that takes the output's name."""
        return node if self.function is None else f"{node}:{output}:0"

    def add(self, node: tf.NodeDef) -> tf.NodeDef:
        added = self.nodes[node.name] = self._nodes.add()
        added.CopyFrom(node)
        return added

    def remove(self, names: set[str]) -> None:
        """Control edges and colocation with these nodes go too."""
        keep_only(self._nodes, lambda node: node.name not in names)
        self.nodes = {node.name: node for node in self._nodes}
        for node in self._nodes:
            node.input[:] = [i for i in node.input if not (i.startswith("^") and i[1:] in names)]
            if "_class" in node.attr:
                groups = node.attr["_class"].list.s
                groups[:] = [group for group in groups if group[5:].decode() not in names]
                if not groups:
                    del node.attr["_class"]
        if self.function is not None:
            results, listed = self.function.control_ret, self.function.signature.control_output
            for result in [result for result, node in results.items() if node in names]:
                del results[result]
                listed.remove(result)

    def rename_references(self, renamed: Mapping[str, str]) -> None:
        for node in self._nodes:
            node.input[:] = [renamed.get(reference, reference) for reference in node.input]
        if self.function is not None:
            for result, reference in list(self.function.ret.items()):
                self.function.ret[result] = renamed.get(reference, reference)

    def results(self) -> list[str]:
        return [] if self.function is None else list(self.function.ret.values())

    def ancestors(self, references: Iterable[str]) -> set[str]:
        """These nodes and all that they need."""

        def held(inputs: Iterable[str]) -> list[str]:
            return [name for name in map(node_of, inputs) if name in self.nodes]

        return set(walks.reach(held(references), lambda name: held(self.nodes[name].input)))

    def splice(
        self,
        label: str,
        build: Callable[..., Sequence[tf.Tensor]],
        inputs: Sequence[tuple[str, tf.DType]],
        device: str = HOST,
    ) -> list[str]:
        """Adds the ops that `build` makes from `inputs`, and gives references to its results."""
        prefix = self.fresh_name(label)
        with tf.Graph().as_default() as scratch:
            arguments = [tf.placeholder(dtype) for _, dtype in inputs]
            # Ops with no input of their own wait for this, which puts them in its loop or branch.
            pivot = tf.identity(arguments[-1])
            with tf.control_dependencies([pivot]):
                results = build(*arguments)
        given = {argument.name: reference for argument, (reference, _) in zip(arguments, inputs)}
        names: dict[tf.Operation, str] = {}
        # Equal ops are added once: a server's time to load and optimize a graph goes by its nodes.
        first_of: dict[bytes, str] = {}

        def refer(tensor: tf.Tensor) -> str:
            return given.get(tensor.name) or self._output(names[tensor.op], tensor)

        for op in scratch.get_operations():
            if op.type != "Placeholder":
                node = portable_node(op)
                waits = sorted({f"^{names[before]}" for before in op.control_inputs})
                node.input[:] = [*map(refer, op.inputs), *waits]
                node.name, node.device = op.name if op.op_def.is_stateful else "", device
                content, own = node.SerializeToString(deterministic=True), f"{prefix}/{op.name}"
                node.name = names[op] = first_of.setdefault(content, own)
                if node.name == own:
                    self.add(node)
        return [refer(result) for result in results]

    def _output(self, name: str, tensor: tf.Tensor) -> str:
        index, declared = tensor.value_index, tensor.op.op_def.output_arg
        if self.function is None:
            return f"{name}:{index}" if index else name
        if len(declared) == 1:
            return f"{name}:{declared[0].name}:{index}"
        return f"{name}:{declared[index].name}:0"


def portable_node(op: tf.Operation) -> tf.NodeDef:
    """Without the attributes that have their default, which an older release may not know."""
    node = tf.NodeDef()
    node.CopyFrom(op.node_def)
    for declared in op.op_def.attr:
        is_optional = declared.HasField("default_value") and declared.name in node.attr
        is_type = declared.type == "type"
        if is_optional and not is_type and node.attr[declared.name] == declared.default_value:
            del node.attr[declared.name]
    return node

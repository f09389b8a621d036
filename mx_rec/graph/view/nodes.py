"""A GraphDef as linked nodes. Nothing is imported into TensorFlow, so any op type can be shown."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.compat.graph_defs import library_of
from mx_rec.files import AnyPath
from mx_rec.v1.model import node_tags

IMPLIED = ""  # The output of an edge that is only drawn: the graph does not have it.


class Input(NamedTuple):
    node: Node
    output: str | None  # Which of its outputs. None if it only has to run first.


@dataclass(eq=False, repr=False)
class Node:
    name: str
    type: str
    definition: tf.NodeDef
    inputs: list[Input] = field(default_factory=list)
    consumers: list[Node] = field(default_factory=list)

    def add_input(self, source: Node, output: str | None) -> None:
        self.inputs.append(Input(source, output))
        source.consumers.append(self)


class Graph:
    def __init__(self, path: AnyPath, definition: tf.GraphDef) -> None:
        self.path = path
        self.definition = definition
        self.named = self.link(definition.node, {})
        self.nodes = list(self.named.values())
        self.functions = library_of(definition)

    def link(
        self, definitions: Sequence[tf.NodeDef], given: dict[str, Node | None]
    ) -> dict[str, Node]:
        """Nodes for a graph's ops, or for a function's, whose arguments are `given`."""
        named: dict[str, Node] = {}
        for definition in definitions:
            if definition.name in named:
                raise ValueError(f"{self.path} is damaged: two ops are named {definition.name!r}.")
            named[definition.name] = Node(definition.name, definition.op, definition)
        for node in named.values():
            for text in node.definition.input:
                name, _, output = text.lstrip("^").partition(":")
                if name not in named and name not in given:
                    raise ValueError(
                        f"{self.path} is damaged: op {node.name!r} reads {name!r}, which is not there."
                    )
                source = named.get(name) or given[name]
                if source:
                    node.add_input(source, None if text.startswith("^") else output or "0")
        return named


def tag_of(node: Node) -> dict[str, Any]:
    """Empty unless the op has a tag that this release can read."""
    if node_tags.ATTRIBUTE not in node.definition.attr:
        return {}
    try:
        tag = json.loads(node.definition.attr[node_tags.ATTRIBUTE].s)
    except (ValueError, RecursionError):
        return {}
    return tag if isinstance(tag, dict) and tag.get("version") == node_tags.VERSION else {}


def is_input_op(node: Node) -> bool:
    return "Dataset" in node.type or "Iterator" in node.type


def scope_of(node: Node) -> str:
    return node.name.rpartition("/")[0]


def feeders(node: Node) -> list[Node]:
    """The ops whose values it reads."""
    return [source for source, output in node.inputs if output]

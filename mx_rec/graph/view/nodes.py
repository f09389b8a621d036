"""A GraphDef as linked nodes. Nothing is imported into TensorFlow, so any op type can be shown."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.core.iterators import GET_NEXT

GET_NEXT_TYPES = frozenset(GET_NEXT)
SOURCE_TYPES = GET_NEXT_TYPES | {"Placeholder", "PlaceholderV2"}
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

    def __repr__(self) -> str:
        return f"<{self.type} {self.name!r}>"

    def add_input(self, source: Node, output: str | None) -> None:
        self.inputs.append(Input(source, output))
        source.consumers.append(self)


class Graph:
    def __init__(self, path: Path, definition: tf.GraphDef) -> None:
        self.path = path
        self.definition = definition
        self.named = self.link(definition.node, {})
        self.nodes = list(self.named.values())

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


def feeders(node: Node) -> list[Node]:
    """The ops whose values it reads."""
    return [source for source, output in node.inputs if output]

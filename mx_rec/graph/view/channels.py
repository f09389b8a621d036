"""Draws the channels of a staged step, which a GraphDef has only as names."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Iterator

from mx_rec.backends.channels import QUEUES_ATTRIBUTE
from mx_rec.compat import tf
from mx_rec.graph.view.nodes import IMPLIED, Graph, Node, feeders

PLANNER = "MxRecPlanner"
_READS, _WRITES = True, False
# Where each of our ops has its channels' names among its inputs.
_NAME_INPUTS = {
    "MxRecChannelGet": {1: _READS},
    "MxRecChannelPut": {1: _WRITES},
    "MxRecChannelCall": {1: _WRITES, 2: _READS},
    "MxRecCardGetNext": {0: _READS},
    "MxRecCardOutfeedEnqueue": {0: _WRITES},
}
_PLUGIN_OPS = {"GetNext": _READS, "OutfeedEnqueueOp": _WRITES}
_CARGO = {
    "request": "the step's keys, and word of how far it has come",
    "go": "leave to start the step",
    "ack": "the answer to a swap or an update",
    "lookup": "the cache rows of the batch's keys, planned ahead",
    "noise": "what rounds an update of 16-bit rows",
    "h2d": "the records that enter the cache",
    "d2h": "the records that leave the cache, or on a card those that the step updated",
}
_PREFIX = re.compile(r"^prefix=(.*)$", re.MULTILINE)


@dataclass(eq=False)
class Channel:
    name: str
    is_to_device: bool
    is_shared_memory: bool
    users: list[Node] = field(default_factory=list)  # The step's ops at its end.

    def summary(self) -> str:
        way = "To the device" if self.is_to_device else "To the host"
        way += ", through shared memory" if self.is_shared_memory else ""
        cargo = _CARGO.get(self.name.rpartition("_")[2])
        return f"{way}: {cargo}." if cargo else f"{way}."


def find(graph: Graph) -> list[Channel]:
    """In the order of their first use."""
    found: dict[tuple[str, bool], Channel] = {}
    for node in graph.named.values():
        for name, is_read in _ends_of(node):
            is_shared = QUEUES_ATTRIBUTE in node.definition.attr
            found.setdefault((name, is_read), Channel(name, is_read, is_shared)).users.append(node)
    return list(found.values())


def draw(graph: Graph) -> dict[Node, Channel]:
    """Adds a node for each channel, between its planner and the ops at the step's end."""
    planners = {
        prefix: node
        for node in graph.named.values()
        if node.type == PLANNER
        for prefix in _PREFIX.findall(_text_input(node, -1))
    }
    drawn = {}
    for channel in find(graph):
        prefix = next((each for each in planners if channel.name.startswith(f"{each}_")), None)
        name = f"{prefix}/{channel.name[len(prefix) + 1 :]}" if prefix else channel.name
        kind = "Shared memory" if channel.is_shared_memory else "Channel"
        node = Node(name, kind, tf.NodeDef())
        for user in channel.users:
            if channel.is_to_device:
                user.add_input(node, IMPLIED)
            else:
                node.add_input(user, IMPLIED)
        if channel.is_to_device and prefix:
            node.add_input(planners[prefix], IMPLIED)
        drawn[node] = channel
    graph.nodes += drawn
    return drawn


def _ends_of(node: Node) -> Iterator[tuple[str, bool]]:
    attributes = node.definition.attr
    ends = [(_text_input(node, i), way) for i, way in _NAME_INPUTS.get(node.type, {}).items()]
    if node.type in _PLUGIN_OPS and "channel_name" in attributes:
        ends = [(_decoded(attributes["channel_name"].s), _PLUGIN_OPS[node.type])]
    if QUEUES_ATTRIBUTE in attributes:
        ends = list(zip(_decoded(attributes[QUEUES_ATTRIBUTE].s).split(" "), (_READS, _WRITES)))
    return (end for end in ends if end[0])


def _text_input(node: Node, index: int) -> str:
    """Empty unless that input is a constant of bytes."""
    sources = feeders(node)
    if not -len(sources) <= index < len(sources) or "value" not in sources[index].definition.attr:
        return ""
    return _decoded(sources[index].definition.attr["value"].tensor.tensor_content)


def _decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")

"""Which ops of a run may go to the card."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from mx_rec.compat import tf
from mx_rec.compat.plugin import CARD_OP, STAYS_ON_HOST
from mx_rec.emulator import nodes, supported
from mx_rec.emulator.nodes import Edge, Node
from mx_rec.emulator.settings import Settings

ITERATORS = ("Iterator", "IteratorV2")

_GET_NEXT = "IteratorGetNext"
# A Const goes where its users go, and a Placeholder is a feed.
_NEVER = ("Const", "Placeholder", "StringJoin", nodes.FETCH)


def eligible(graph: Sequence[Node], library: Mapping[str, Any], settings: Settings) -> set[Node]:
    types = {node.op for node in graph}
    starts_iterator = any("MakeIterator" in op for op in types) and not types.isdisjoint(ITERATORS)
    if starts_iterator or not types.isdisjoint(supported.OUTFEED_DEQUEUES):
        return set()
    support = _Support(library, settings)
    chosen, refused = set(), []
    for node in graph:
        if nodes.has_flag(node.definition, CARD_OP) and support.has(node.definition):
            chosen.add(node)
        elif not support.has_functions_of(node.definition):
            continue  # It stays on the host, and the plug-in ties nothing to it.
        elif settings.sends_batches_to_card and node.op in (*ITERATORS, _GET_NEXT):
            if any(map(_is_channel, (*node.inputs, *node.outputs))):
                chosen.add(node)
        elif support.takes(node):
            chosen.add(node)
        else:
            refused.append(node)
    if settings.is_mixed:
        host_loops = {loop for node in refused for loop in node.loops}
        refused += [n for n in chosen if n.loops and n.loops[-1] in host_loops]
        chosen.difference_update(refused)
    _spread(refused, chosen, settings)
    chosen.update(
        [n for n in graph if n.op == "Const" and any(e.target in chosen for e in n.outputs)]
    )
    return chosen


class _Support:
    def __init__(self, library: Mapping[str, Any], settings: Settings) -> None:
        self._library = library
        self._settings = settings
        self._functions: dict[str, bool] = {}

    def takes(self, node: Node) -> bool:
        if node.op == "Const":
            return any(e.is_control and self.has(e.source.definition) for e in node.inputs)
        if self._settings.has_variables_on_host and node.op in ("Variable", *nodes.VARIABLES):
            return False
        return self.has(node.definition) and not (
            self._settings.is_mixed and _has_other_resource(node)
        )

    def has_functions_of(self, definition: tf.NodeDef) -> bool:
        called = [each.func.name for each in definition.attr.values() if each.HasField("func")]
        return all(self._has_function(name) for name in called)

    def has(self, definition: tf.NodeDef) -> bool:
        op, settings = definition.op, self._settings
        if op in _NEVER or nodes.has_flag(definition, STAYS_ON_HOST):
            return False
        if nodes.has_flag(definition, CARD_OP) or op in supported.CHANNEL_OPS:
            return True
        if op in self._library:
            return self._has_function(op)
        if op == "_UnaryOpsComposition":  # Grappler's. The plug-in takes it apart again.
            parts = definition.attr["op_names"].list.s
            return all(settings.card_has(part.decode()) for part in parts)
        is_dataset = op.endswith(("Dataset", "DatasetV2"))
        return not is_dataset and settings.card_has(op)

    def _has_function(self, name: str) -> bool:
        if name not in self._functions:
            self._functions[name] = True  # For a function that calls itself.
            self._functions[name] = name in self._library and all(
                each.op == "Const"
                or (
                    self.has(each)
                    and (nodes.has_flag(each, CARD_OP) or self.has_functions_of(each))
                )
                for each in self._library[name].node_def
            )
        return self._functions[name]


def _is_channel(edge: Edge) -> bool:
    return edge.source.op in ITERATORS and edge.target.op == _GET_NEXT


def _has_other_resource(node: Node) -> bool:
    """Whether its first resource is no variable."""
    for edge in node.inputs:
        if edge.dtype == nodes.RESOURCE:
            return edge.source.op != "VarHandleOp"
    return nodes.RESOURCE in node.output_types and node.op != "VarHandleOp"


def _spread(refused: list[Node], chosen: set[Node], settings: Settings) -> None:
    """Takes out of `chosen` whatever shares a ref, a resource or a variant with a host op."""
    while refused:
        node = refused.pop()
        if settings.is_mixed and _lists_uninitialized(node):
            chosen.add(node)
        tied = [edge.source for edge in node.inputs if _ties(edge, settings)]
        if node.op != "Const":
            tied += [
                e.target for e in node.outputs if _ties(e, settings) and e.target.op != "Assert"
            ]
        refused += chosen.intersection(tied)
        chosen.difference_update(tied)


def _ties(edge: Edge, settings: Settings) -> bool:
    if edge.dtype == nodes.STRING:
        if settings.sends_batches_to_card and edge.source.op == _GET_NEXT:
            return False
        # CANN's list goes by type alone. With no list, a type that is used on strings is not numeric.
        return settings.iterations > 1 or settings.listed_ops is None
    return edge.is_by_reference or edge.dtype == nodes.VARIANT


def _lists_uninitialized(node: Node) -> bool:
    """The `Where` of `report_uninitialized_variables`, which the card takes though it is gray."""
    path = [node]
    while node.op == "Where" and len(path) < 5 and path[-1].inputs:
        path.append(path[-1].inputs[0].source)
    types = [each.op for place, each in enumerate(path) if (place, each.op) != (1, "Reshape")][1:4]
    checks = ("IsVariableInitialized", "VarIsInitializedOp")
    return any(types == ["LogicalNot", "Pack", check] for check in checks)

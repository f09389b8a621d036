"""Draws out what a GraphDef hides: the ops inside the rewrite's `map`, and the way to a GetNext op."""

from __future__ import annotations

from typing import Any, Iterator

from mx_rec.compat import tf
from mx_rec.core.walks import reach
from mx_rec.graph.report import Report
from mx_rec.graph.view.nodes import GET_NEXT_TYPES, IMPLIED, Graph, Node, feeders

_CUT = "mx_rec_cut"  # The start of the name of each function that holds moved ops.


def is_input_op(node: Node) -> bool:
    return "Dataset" in node.type or "Iterator" in node.type


def add_implied_edges(graph: Graph, report: Report) -> None:
    """From an initializer to its GetNext, and from keys to a lookup that does not yet read them."""
    for node in graph.nodes:
        if node.type in GET_NEXT_TYPES:
            for iterator in feeders(node)[:1]:
                for initializer in [n for n in iterator.consumers if n.type == "MakeIterator"]:
                    node.add_input(initializer, IMPLIED)
    for lookup in report.lookups:
        keys, positions = graph.named[lookup.keys], graph.named.get(f"{lookup.name}/positions")
        if positions and any(node.type == "MxRecRefuse" for node in feeders(positions)):
            positions.add_input(keys, IMPLIED)


def unfold_cuts(graph: Graph) -> tuple[list[Node], list[Node], list[Node]]:
    """Adds the moved ops to `graph`.

    Gives them, the ops that take their results to the step, and the ops that were built only to be
    copied into a one-shot iterator's function.
    """
    functions = {
        function.signature.name: function for function in graph.definition.library.function
    }
    reached = {
        node: _functions_reached(node.definition, functions)
        for node in graph.nodes
        if is_input_op(node)
    }
    holders: dict[str, list[Node]] = {}
    for node, names in reached.items():
        for name in names:
            if name.startswith(_CUT):
                holders.setdefault(name, []).append(node)

    moved: list[Node] = []
    scaffolding: list[Node] = []
    for name, own in holders.items():
        if any(node.type == "OneShotIterator" for node in own):
            scaffolding += [node for node in own if node.type != "OneShotIterator"]
            own[:] = [node for node in own if node.type == "OneShotIterator"]
        function, holder = functions[name], own[0]
        # A one-shot iterator has no inputs. Its function calls that of the iterator it replaced.
        replaced = (n for n, names in reached.items() if names and names < reached[holder])
        inputs = feeders(holder) or [node for node in replaced if node.type == holder.type][:1]
        source = inputs[0] if inputs else None
        arguments = [argument.name for argument in function.signature.input_arg]
        captured = inputs[1:][: _captured_count(holder)]
        values = [source] * (len(arguments) - len(captured)) + captured
        body = graph.link(function.node_def, dict(zip(arguments, values)))
        for node in [node for node in body.values() if not node.consumers]:
            for each in own:
                each.add_input(node, "0")
        moved += body.values()
    graph.nodes += moved

    def onwards(node: Node) -> list[Node]:
        if node.type == "MakeIterator":
            return feeders(node)[1:]
        return [] if node.type in GET_NEXT_TYPES else list(filter(is_input_op, node.consumers))

    queue = reach([node for own in holders.values() for node in own], onwards)
    return moved, list(queue), list(reach(scaffolding, onwards))


def _captured_count(holder: Node) -> int:
    attributes = holder.definition.attr
    return len(attributes["Targuments"].list.type) if "Targuments" in attributes else 0


def _functions_reached(start: tf.NodeDef, functions: dict[str, Any]) -> set[str]:
    found: set[str] = set()
    waiting = [start]
    while waiting:
        for name in _names_called(waiting.pop()):
            if name in functions and name not in found:
                found.add(name)
                if not name.startswith(_CUT):
                    waiting += functions[name].node_def
    return found


def _names_called(definition: tf.NodeDef) -> Iterator[str]:
    yield definition.op
    for attribute in definition.attr.values():
        yield attribute.func.name


def bypassed(graph: Graph, report: Report) -> list[Node]:
    """What a rewritten graph keeps that no step runs, apart from the moved ops."""
    outputs = [graph.named[lookup.output] for lookup in report.lookups]
    needed = reach(outputs, feeders)
    stale = [
        n for n in graph.nodes if n.type in ("MxRecPrepare", "MxRecRefuse") and n not in needed
    ]
    unbound = reach(stale, lambda node: [n for n in node.consumers if node in feeders(n)])
    # An old GetNext starts an iterator of its own over the new batch, if a program fetches it.
    replays = [
        node
        for node in graph.nodes
        if node.type in GET_NEXT_TYPES
        and any(source.type == "MakeIterator" and output is None for source, output in node.inputs)
    ]
    replaying = reach(
        replays,
        lambda node: [n for n, _ in node.inputs if is_input_op(n) and n.type not in GET_NEXT_TYPES],
    )
    retired = [node for node in graph.nodes if node.type == "IteratorV2" and not node.consumers]
    return [*unbound, *replaying, *retired] if outputs else []

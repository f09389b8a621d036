"""Finds the rewrite's pipelines in a graph, and the old op behind each value that they give."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Sequence

from mx_rec.compat.graph_defs import functions_used, node_of
from mx_rec.compat.walks import reach
from mx_rec.graph.view.nodes import Graph, Input, Node, feeders, is_input_op, tag_of
from mx_rec.v1.inputs.iterators import GET_NEXT, ONE_SHOT

DONE = "mx_rec_done"  # In a cut's function, it waits for the ops that give the step no value.
_CUT = "mx_rec_cut"  # The start of that function's name.
_SCOPE = re.compile(r"(.*/)?mx_rec/pipeline(_\d+)?/").match
FAILS = ("MxRecFail", "MxRecRefuse")  # A retired iterator waits for one.
_GIVES_BATCH = {*GET_NEXT, "OptionalGetValue"}
# What the rewrite, or TensorFlow as it makes an iterator, puts after a program's dataset.
_IS_ADDED = re.compile(r"(.*/)?mx_rec/").match
_IS_WRAPPER = re.compile(r"(Optimize|Model|Finalize|Options)Dataset").match


@dataclass(eq=False)
class Cut:
    """The graph still holds each op of `function`, though no step runs those that moved."""

    function: Any
    members: list[Node]  # The ops that the rewrite added for it.
    holders: list[Node]  # Those among them that run the function.
    sources: list[Node]  # The datasets that the holders read, or the old one-shot iterators.
    get_next: Node
    new_get_next: Node
    originals: dict[str, Node]  # By their names in the function.
    # For each output of a member that the step can read, the ops that used to give it.
    origins: dict[Input, list[Node]] = field(default_factory=dict)


def find(graph: Graph) -> list[Cut]:
    scopes: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        match = _SCOPE(node.name)
        if match:
            scopes[match.group()].append(node)
    finder = _Finder(graph)
    return list(filter(None, (finder.cut(scope, members) for scope, members in scopes.items())))


def datasets_of(get_next: Node, cuts: Sequence[Cut]) -> list[Node]:
    """The last ops of the program's own datasets. A one-shot iterator holds its dataset itself."""
    own = [cut for cut in cuts if cut.get_next is get_next]
    found = [source for cut in own for source in cut.sources]
    for iterator in [] if own else feeders(get_next)[:1]:
        starts = [node for node in iterator.consumers if node.type == "MakeIterator"]
        found = [dataset for node in starts for dataset in feeders(node)[:1]]
        found += [iterator] if iterator.type == ONE_SHOT else []

    def wrapped(node: Node) -> list[Node]:
        return feeders(node)[:1] if _IS_ADDED(node.name) or _IS_WRAPPER(node.type) else []

    return list(dict.fromkeys(list(reach([node], wrapped))[-1] for node in found))


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._called = {node: self._functions_of(node) for node in filter(is_input_op, graph.nodes)}
        self._batches = [node for node in graph.nodes if tag_of(node).get("role") == "batch"]
        # These have no tag. The rewrite took them in order of name.
        optionals = [node for node in graph.nodes if node.type == "IteratorGetNextAsOptional"]
        optionals.sort(key=lambda node: node.name)
        self._optionals = [node for node in optionals if any(map(is_retired, feeders(node)))]

    def cut(self, scope: str, members: list[Node]) -> Cut | None:
        """None if these ops are no pipeline, or another tool has removed part of it."""
        graph, inside = self._graph, set(members)
        prefix = scope.rpartition("mx_rec/")[0]  # An import's.
        held = {
            node: name
            for node in members
            for name in self._called.get(node, ())
            if name.startswith(_CUT)
        }
        readers = [node for node in members if node.type in GET_NEXT]
        batch = next((node for node in self._batches if inside.intersection(feeders(node))), None)
        if batch:
            old = graph.named.get(prefix + str(tag_of(batch).get("replaces")))
        else:
            old = self._optionals.pop(0) if held and readers and self._optionals else None
        if not (held and old):
            return None
        function = graph.functions[next(iter(held.values()))]
        names = [node.name for node in function.node_def if node.name != DONE]
        if any(prefix + name not in graph.named for name in names):
            return None
        if batch and len(readers) != 1:
            # A string handle is read in a cond, and a profiler's ops may follow that.
            def passed_on(node: Node) -> list[Node]:
                is_probe = node.type == "Identity" and len(node.inputs) > 1
                return feeders(node) if is_probe else []

            readers = list(reach(feeders(batch)[:1], passed_on))[-1:]

        # A one-shot iterator's function has a copy of the ops that were built for it.
        in_use = reach(
            [node for node in members if not inside.issuperset(node.consumers)],
            lambda node: [source for source, _ in node.inputs if source in inside],
        )
        holders = [node for node in held if node in in_use]
        sources = [source for holder in holders for source in self._sources(holder, inside)]
        originals = {name: graph.named[prefix + name] for name in names}
        cut = Cut(function, list(in_use), holders, sources, old, readers[0], originals)
        self._add_origins(cut)
        return cut if holders else None

    def _sources(self, holder: Node, inside: set[Node]) -> list[Node]:
        if holder.type != ONE_SHOT:
            # Its other inputs are captures. A profiler zips the dataset with one of its own.
            chain = reach(feeders(holder)[:1], lambda node: feeders(node) if node in inside else [])
            return [node for node in chain if node not in inside]
        # Its function calls that of the iterator it replaced.
        return [
            node
            for node, names in self._called.items()
            if node.type == ONE_SHOT and is_retired(node) and names < self._called[holder]
        ][:1]

    def _add_origins(self, cut: Cut) -> None:
        function, inside = cut.function, set(cut.members)
        done = [text for node in function.node_def if node.name == DONE for text in node.input]
        awaited = [cut.originals[text[1:]] for text in done if text[1:] in cut.originals]
        results = [
            awaited if name == DONE else [cut.originals.get(name, cut.get_next)]
            for output in function.signature.output_arg
            for name in [node_of(function.ret.get(output.name, ""))]
        ]
        users = {user for node in cut.members for user in node.consumers} - inside
        for read in {read for user in users for read in user.inputs if read.node in inside}:
            if read.output is None:
                cut.origins[read] = [cut.get_next, *awaited]
                continue
            place = self._place(read, set())
            if place is not None and place < len(results):
                cut.origins[read] = results[place]

    def _place(self, read: Input, seen: set[Node]) -> int | None:
        """Which of the new batch's values `read` is."""
        node, digits = read.node, (read.output or "").rpartition(":")[2]
        if node in seen or len(seen) > 100 or not digits.isdecimal():
            return None
        if node.type in _GIVES_BATCH:
            return int(digits)
        reads = [each for each in node.inputs if each.output]
        if node.type in ("If", "StatelessIf"):
            reads = self._results_of(node.definition.attr["then_branch"].func.name)
        if node.type in ("If", "StatelessIf", "IdentityN"):
            reads = reads[int(digits) :][:1]
        elif node.type not in ("Identity", "Merge"):
            return None
        places = (self._place(each, seen | {node}) for each in reads)
        return next((place for place in places if place is not None), None)

    def _results_of(self, name: str) -> list[Input]:
        function = self._graph.functions.get(name)
        if function is None:
            return []
        arguments = dict.fromkeys(argument.name for argument in function.signature.input_arg)
        body = self._graph.link(function.node_def, arguments)
        texts = (function.ret.get(output.name, "") for output in function.signature.output_arg)
        parts = [text.partition(":") for text in texts]
        return [Input(body[name], output) for name, _, output in parts if name in body]

    def _functions_of(self, start: Node) -> set[str]:
        """All that it calls, but for those that only a cut calls."""
        functions = self._graph.functions

        def inner(name: str) -> list[str]:
            body = () if name.startswith(_CUT) else functions[name].node_def
            return [other for node in body for other in functions_used(node, functions)]

        return set(reach(functions_used(start.definition, functions), inner))


def is_retired(node: Node) -> bool:
    """Whether it is an iterator that the rewrite replaced."""
    is_iterator = node.type in ("Iterator", "IteratorV2", ONE_SHOT)
    return is_iterator and any(source.type in FAILS for source, _ in node.inputs)

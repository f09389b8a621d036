"""Draws out what a GraphDef hides: the ops inside the rewrite's `map`, and the way to a GetNext op."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Sequence

from mx_rec.compat.walks import reach
from mx_rec.graph.inputs import TO_HANDLE
from mx_rec.graph.report import Report
from mx_rec.graph.view.cuts import DONE, FAILS, Cut, is_retired
from mx_rec.graph.view.kinds import NodeKinds
from mx_rec.graph.view.nodes import IMPLIED, Graph, Input, Node, feeders, tag_of
from mx_rec.v1.inputs.iterators import FROM_HANDLE, GET_NEXT, ONE_SHOT

_IS_STAGE = re.compile(r"(.*/)?mx_rec/(pipeline|step_cap)(_\d+)?/").match
# An old GetNext starts an iterator of its own over the new batch, if a program fetches it.
_IS_REPLAY = re.compile(r"(.*/)?mx_rec/replay(_\d+)?/").match


@dataclass
class Unfolded:
    """What `unfold` did to a graph."""

    moved: list[Node] = field(default_factory=list)  # New nodes, for the ops in the dataset.
    copies: list[Node] = field(default_factory=list)  # Likewise. The step keeps its own of these.
    queue: list[Node] = field(default_factory=list)  # They take the results to the step.
    unused: list[Node] = field(default_factory=list)
    # For each value that the step reads from a new batch, the moved ops that give it.
    origins: dict[Input, list[Node]] = field(default_factory=dict)


def unfold(graph: Graph, cuts: Sequence[Cut], report: Report) -> Unfolded:
    """Adds to `graph` the ops in its datasets, and the edges that are implied."""
    found = Unfolded(unused=_bypassed(graph))
    listed = {pipeline.new_get_next: pipeline.moved for pipeline in report.pipelines}
    # A report leaves out what an earlier rewrite of the graph moved.
    kinds = NodeKinds(graph, cuts) if any(c.new_get_next.name not in listed for c in cuts) else None
    for cut in cuts:
        names = listed.get(cut.new_get_next.name, ())
        moved = set(kinds.moved_by(cut) if kinds else map(graph.named.get, names))
        drawn = _draw(graph, cut)
        for original, node in drawn.items():
            (found.moved if original in moved else found.copies).append(node)
        found.unused += [cut.get_next, *(original for original in drawn if original in moved)]
        for read, originals in cut.origins.items():
            found.origins[read] = [drawn[node] for node in originals if node in drawn]
        found.queue += [*cut.members, *_join(cut)]
    found.unused += [n for n in set(graph.nodes) - set(found.queue) if _is_scaffolding(n)]
    _add_implied_edges(graph, report)
    return found


def _draw(graph: Graph, cut: Cut) -> dict[Node, Node]:
    """Gives the node in the dataset for each of the cut's originals."""
    function = cut.function
    results = dict.fromkeys(function.ret.values())
    source = cut.sources[0] if cut.sources else None
    given = {argument.name: source for argument in function.signature.input_arg}
    definitions = [node for node in function.node_def if node.name != DONE]
    # The function passes the batch on. Its other arguments are values that it captures.
    for definition in definitions:
        for text, (captured, _) in zip(definition.input, cut.originals[definition.name].inputs):
            if text in given and text not in results:
                given[text] = captured
    body = graph.link(definitions, given)
    for node in body.values():
        for other in cut.sources[1:] if source in feeders(node) else ():
            node.add_input(other, "0")
    awaited = [text for node in function.node_def if node.name == DONE for text in node.input]
    for text in [*sorted(results), *awaited]:
        name, _, output = text.lstrip("^").partition(":")
        for holder in cut.holders if name in body else ():
            holder.add_input(body[name], output or None)
    for name, node in body.items():
        node.name = cut.originals[name].name
    graph.nodes += body.values()
    return {cut.originals[name]: node for name, node in body.items()}


def _join(cut: Cut) -> list[Node]:
    """Gives the ops that start the new iterators, which a string handle hides from their reader."""
    users = (user for node in cut.members for user in node.consumers)
    starts = list(dict.fromkeys(user for user in users if user.type == "MakeIterator"))
    one_shots = [holder for holder in cut.holders if holder.type == ONE_SHOT]
    for holder, source in zip(one_shots, (n for n in cut.sources if n.type == ONE_SHOT)):
        holder.add_input(source, IMPLIED)
    if cut.new_get_next.type not in GET_NEXT:
        for node in cut.members:
            if node.type in GET_NEXT or node.type in ("If", "StatelessIf"):
                for start in [*starts, *one_shots]:
                    node.add_input(start, IMPLIED)
    return starts


def _is_scaffolding(node: Node) -> bool:
    """Whether it was built only to be copied into a one-shot iterator's function."""
    if not _IS_STAGE(node.name):
        return False
    later = reach([node], lambda n: n.consumers if _IS_STAGE(n.name) else [])
    return all(_IS_STAGE(other.name) for other in later)


def _add_implied_edges(graph: Graph, report: Report) -> None:
    """From an initializer to its GetNext, and from keys to a lookup that does not yet read them."""
    for node in graph.nodes:
        if node.type in GET_NEXT:
            for iterator in feeders(node)[:1]:
                for initializer in [n for n in iterator.consumers if n.type == "MakeIterator"]:
                    node.add_input(initializer, IMPLIED)
    for lookup in report.lookups:
        keys, indices = graph.named[lookup.keys], graph.named.get(f"{lookup.name}/positions")
        if indices and any(node.type == "MxRecRefuse" for node in feeders(indices)):
            indices.add_input(keys, IMPLIED)


def _bypassed(graph: Graph) -> list[Node]:
    """What a rewritten graph keeps that no step runs, apart from the moved ops."""
    deferred = [n for n in graph.nodes if tag_of(n).get("role") in ("positions", "rows")]
    needed = reach(deferred, feeders)
    stale = [
        n for n in graph.nodes if n.type in ("MxRecPrepare", "MxRecRefuse") and n not in needed
    ]
    unbound = reach(stale, lambda node: [n for n in node.consumers if node in feeders(n)])
    replaying = [node for node in graph.nodes if _IS_REPLAY(node.name)]
    # A one-shot iterator that was replaced still stands for the program's dataset.
    old = [node for node in graph.nodes if is_retired(node)]
    retired = [node for node in old if node.type != ONE_SHOT]
    retired += [source for node in old for source, _ in node.inputs if source.type in FAILS]
    retired += [user for node in old for user in node.consumers if user.type == TO_HANDLE]
    retired += [node for node in graph.nodes if node.type in FROM_HANDLE and not node.consumers]
    return [*unbound, *replaying, *retired] if deferred else []

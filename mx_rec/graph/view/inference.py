"""Works out a report from a graph alone, by the tags on its lookups and the ops in its pipelines."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Iterator, NamedTuple, Sequence

from mx_rec.compat.sources import is_source
from mx_rec.compat.walks import reach
from mx_rec.graph.describe import ANOTHER_LOOKUP, NOT_REWRITTEN, Tracer, names
from mx_rec.graph.report import LookupReport, PipelineReport, Report
from mx_rec.graph.view import channels
from mx_rec.graph.view.cuts import Cut
from mx_rec.graph.view.kinds import NodeKinds
from mx_rec.graph.view.nodes import Graph, Node, feeders, scope_of, tag_of
from mx_rec.graph.walk import Walk
from mx_rec.v1.inputs.iterators import GET_NEXT

_GIVES_INDICES = {*GET_NEXT, "MxRecPrepare", "MxRecGroupByOwner", "MxRecRefuse"}
_NO_SWAP = {"MxRecRefuse", "MxRecTable", "MxRecBatch", "VariableV2", "VarHandleOp", "Const"}
_RESULT_SCOPE = re.compile(r".*?_result(_\d+)?/").match
_UNEXPLAINED = "stayed for a reason that only report.json holds"


class _Tagged(NamedTuple):
    keys: Node
    indices: Node  # The inverse indices.
    rows: Node
    prepare: Node  # What gives the indices.


def infer(graph: Graph, cuts: Sequence[Cut]) -> Report:
    """It has no rewired edges and no step caps, and does not say why an iterator was left."""
    return _Inference(graph, cuts).report()


class _Inference:
    def __init__(self, graph: Graph, cuts: Sequence[Cut]) -> None:
        self._graph, self._cuts = graph, cuts
        self._kinds = NodeKinds(graph, cuts)
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._moved = {cut: self._kinds.moved_by(cut) for cut in cuts}
        groups = defaultdict(list)
        for lookup in self._lookups():
            groups[tuple(lookup.rows.inputs[:1])].append(lookup)
        self._groups = list(groups.values())
        self._all = [lookup for group in self._groups for lookup in group]
        # Where a walk back from later keys ends, each with the op that stands for it as a source.
        self._deferred = {
            node: lookup.rows
            for lookup in self._all
            for node in (lookup.rows, lookup.indices, *self._beside(lookup.rows))
        }

    def _beside(self, rows: Node) -> list[Node]:
        found = (f"{scope_of(rows)}/{name}" for name in ("found", "cache_rows"))
        return [self._graph.named[name] for name in found if name in self._graph.named]

    def _lookups(self) -> Iterator[_Tagged]:
        labelled: dict[tuple[str, str], list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            tag = tag_of(node)
            role = str(tag.get("role"))
            labelled[role, str(tag.get("group" if role == "rows" else "lookup"))].append(node)

        def earlier(node: Node) -> list[Node]:
            return [] if node.type in _GIVES_INDICES else self._kinds.before(node)

        for (role, label), copies in list(labelled.items()):
            # A graph that was imported twice has each label twice.
            for index, indices in enumerate(copies if role == "positions" else ()):
                rows = labelled["rows", str(tag_of(indices).get("group"))][index:]
                behind = (n for n in reach([indices], earlier) if n.type in _GIVES_INDICES)
                prepare = next(behind, indices)
                # A tool that prunes a graph drops the keys that moved.
                keys = [*labelled["keys", label][index:], prepare]
                if rows:
                    yield _Tagged(keys[0], indices, rows[0], prepare)

    def report(self) -> Report:
        sources = [self._sources(group[0].keys) for group in self._groups]
        fed = {node for nodes in sources for node in nodes}
        left = fed - {cut.get_next for cut in self._cuts}
        left = {node for node in left if node.type in GET_NEXT}
        moved = {node for nodes in self._moved.values() for node in nodes}
        walk = self._walk(left, moved)
        tracer = Tracer(walk, moved, fed)
        on_channels = {node for channel in channels.find(self._graph) for node in channel.users}
        key_ops, lookups = {*walk.before, *moved}, []
        for group, own_sources in zip(self._groups, sources):
            first = group[0]
            is_unbound = first.prepare.type == "MxRecRefuse"
            swap = self._swap_ops(first.rows, key_ops)
            is_staged = any(not on_channels.isdisjoint([op, *feeders(op)]) for op in swap)
            lookups += [
                LookupReport(
                    table=str(tag_of(first.rows).get("table")),
                    is_train=f"{scope_of(first.rows)}/cache_rows" in self._graph.named,
                    output=self._output(lookup.indices).name,
                    sources=tuple(sorted(names(own_sources))),
                    prepare="" if is_unbound else first.prepare.name,
                    is_prepared_ahead=tracer.is_ahead(first.prepare),
                    swap_ops=names(swap),
                    is_staged=is_staged,
                    **tracer.trace(scope_of(lookup.indices), lookup.keys, ()),
                )
                for lookup in group
            ]
        pipelines = [PipelineReport(node.name) for node in left]
        for cut, own in self._moved.items():
            copied = names(node for node in cut.originals.values() if node not in moved)
            old, new = cut.get_next.name, cut.new_get_next.name
            pipelines.append(PipelineReport(old, new, moved=names(own), copied=copied))
        return Report(tuple(lookups), tuple(sorted(pipelines, key=lambda each: each.get_next)))

    def _sources(self, keys: Node) -> set[Node]:
        def earlier(node: Node) -> list[Node]:
            ends = node in self._deferred or is_source(node)
            return (
                [] if ends and node.type != "PlaceholderWithDefault" else self._kinds.before(node)
            )

        found = reach([keys], earlier)
        return {self._deferred.get(n, n) for n in found if n in self._deferred or is_source(n)}

    def _walk(self, left: set[Node], moved: set[Node]) -> Walk:
        ends = {
            **dict.fromkeys(left, NOT_REWRITTEN),
            **dict.fromkeys(self._deferred, ANOTHER_LOOKUP),
        }
        starts = [*(each.prepare for each in self._all), *(each.keys for each in self._all)]
        walk = Walk(starts, [cut.get_next for cut in self._cuts], ends, self._kinds)
        unexplained = walk.reader.keys() - {*walk.cause, *walk.readers, *moved}
        first = (op for op in walk.before if unexplained.isdisjoint(walk.before[op]))
        walk.hold({op: _UNEXPLAINED for op in first if op in unexplained})
        return walk

    def _output(self, indices: Node) -> Node:
        """The last op that the indices lead to in the lookup's scope, or in its result's."""
        scopes = [f"{scope_of(indices)}/"]

        def onwards(node: Node) -> Iterator[Node]:
            for later in sorted(node.consumers, key=self._order.__getitem__):
                match = _RESULT_SCOPE(later.name)
                if match and len(scopes) == 1 and not later.name.startswith(scopes[0]):
                    scopes.append(match.group())
                if later.name.startswith(tuple(scopes)) and tag_of(later).get("role") != "keys":
                    yield later

        return max(reach([indices], onwards), key=self._order.__getitem__)

    def _swap_ops(self, rows: Node, key_ops: set[Node]) -> list[Node]:
        def is_end(node: Node) -> bool:
            return node.type in _NO_SWAP or node in key_ops or is_source(node)

        found = reach(feeders(rows), lambda n: [] if is_end(n) else self._kinds.before(n))
        return [node for node in reversed(list(found)) if not is_end(node)]

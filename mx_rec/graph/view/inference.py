"""Works out a report from a graph alone, by the marks that `sparse_lookup` leaves on its ops."""

from __future__ import annotations

import json
from typing import Any, Iterable

from mx_rec.core import marks
from mx_rec.core.walks import reach
from mx_rec.graph.report import LookupReport, PipelineReport, Report, Stay
from mx_rec.graph.view.nodes import GET_NEXT_TYPES, SOURCE_TYPES, Graph, Node, feeders

_GIVES_POSITIONS = GET_NEXT_TYPES | {"MxRecPrepare", "MxRecRefuse"}
_HOLDS_STATE = frozenset({"MxRecTable", "VariableV2", "VarHandleOp", "Const"})


def mark_of(node: Node) -> dict[str, Any]:
    """Empty unless the op has a mark that this release can read."""
    attributes = node.definition.attr
    try:
        mark = json.loads(attributes[marks.ATTRIBUTE].s) if marks.ATTRIBUTE in attributes else None
    except (ValueError, RecursionError):
        return {}
    return mark if isinstance(mark, dict) and mark.get("version") == marks.VERSION else {}


def infer(graph: Graph) -> Report:
    """A graph does not say why an op stayed or what was rewired, so the report does not either."""
    return _Inference(graph).report()


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)


class _Inference:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._marks = {node: mark for node in graph.nodes for mark in [mark_of(node)] if mark}
        self._keys = self._by("keys", "lookup")
        self._rows = self._by("rows", "group")
        # The program's own GetNext op, by the one that replaced it.
        self._replaced = {
            new: str(mark.get("replaces"))
            for node, mark in self._marks.items()
            if mark.get("role") == "batch"
            for new in feeders(node)
        }
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._listed: set[Node] = set()
        self._moved: dict[tuple[str, str], list[str]] = {}

    def _by(self, role: str, field: str) -> dict[str, Node]:
        marked = self._marks.items()
        return {str(mark.get(field)): node for node, mark in marked if mark.get("role") == role}

    def report(self) -> Report:
        lookups = []
        for label, positions in self._by("positions", "lookup").items():
            rows = self._rows.get(str(self._marks[positions].get("group")))
            if label in self._keys and rows is not None:
                lookups.append(self._lookup(self._keys[label], positions, rows))
        pipelines = [
            PipelineReport(old, new, None, tuple(moved), (), (), None, None)
            for (old, new), moved in self._moved.items()
        ]
        return Report(tuple(lookups), tuple(pipelines))

    def _is_source(self, node: Node) -> bool:
        return node.type in SOURCE_TYPES or self._marks.get(node, {}).get("role") == "rows"

    def _lookup(self, keys: Node, positions: Node, rows: Node) -> LookupReport:
        before = reach([keys], lambda node: [] if self._is_source(node) else feeders(node))
        sources = [node for node in before if self._is_source(node)]
        path = sources[:1] or [keys]
        while path[-1] is not keys:
            path.append(before[path[-1]] or keys)
        own = [n for n in before if n.inputs and not self._is_source(n) and n not in self._listed]
        own.sort(key=self._order.__getitem__)
        self._listed.update(own)

        behind = reach([positions], lambda n: [] if n.type in _GIVES_POSITIONS else feeders(n))
        origin = next((node for node in behind if node.type in _GIVES_POSITIONS), positions)
        is_ahead = origin.type in GET_NEXT_TYPES
        if is_ahead:
            old = self._replaced.get(path[0], path[0].name)
            self._moved.setdefault((old, origin.name), []).extend(_names(own))
        scope, group = (node.name.rpartition("/")[0] for node in (keys, rows))
        return LookupReport(
            name=scope,
            table=str(self._marks[rows].get("table")),
            is_train=f"{group}/cache_rows" in self._graph.named,
            keys=keys.name,
            output=next(iter(positions.consumers), positions).name,
            sources=_names(sources),
            path=_names(path),
            moved=_names(own) if is_ahead else (),
            stayed=()
            if is_ahead
            else tuple(Stay(n.name, n.type, "runs in the step", n.name) for n in own),
            shares_with=(),
            prepare=origin.name if origin.type == "MxRecPrepare" else "",
            is_prepared_ahead=is_ahead,
            swap_ops=_names(_swap_ops(rows)),
        )


def _swap_ops(rows: Node) -> list[Node]:
    ends = _GIVES_POSITIONS | _HOLDS_STATE | SOURCE_TYPES
    found = reach(feeders(rows), lambda node: [] if node.type in ends else feeders(node))
    return [node for node in reversed(list(found)) if node.type not in ends]

"""Grouping the eligible ops into clusters. The result depends on the order of ops and edges."""

from __future__ import annotations

import dataclasses
from typing import Collection, Sequence

from mx_rec.compat.walks import reach
from mx_rec.emulator.nodes import Node


@dataclasses.dataclass(eq=False, repr=False)
class _Group:
    number: int
    members: list[Node]
    before: set[_Group] = dataclasses.field(default_factory=set)
    after: set[_Group] = dataclasses.field(default_factory=set)


def clusters(graph: Sequence[Node], eligible: Collection[Node], is_mixed: bool) -> list[list[Node]]:
    groups = _contracted(graph, eligible)
    groups.sort(key=lambda group: group.number)
    by_size = sorted(groups, key=lambda group: -len(group.members))
    trivial = set()
    if by_size and len(by_size[0].members) == 1:
        trivial = {group for group in groups if group.members[0].op in ("NoOp", "Identity")}
    if len(groups) - len(trivial) <= 1:
        leaders = {group: group for group in groups}
    elif is_mixed:
        leaders = _merge_independent(groups, by_size)
    else:
        leaders = _keep_largest(by_size)
    leader_of = {n: leaders[g] for g in leaders if g not in trivial for n in g.members}
    merged: dict[_Group, list[Node]] = {}
    for node in graph:
        if node in leader_of:
            merged.setdefault(leader_of[node], []).append(node)
    return list(merged.values())


def _contracted(graph: Sequence[Node], eligible: Collection[Node]) -> list[_Group]:
    """Joins the ends of each edge between eligible ops, unless a longer path also joins them."""
    group_of = {node: _Group(number, [node]) for number, node in enumerate(graph)}

    def contract(source: Node, target: Node) -> bool:
        first, second = group_of[source], group_of[target]
        if second not in first.after or _has_detour(first, second):
            return False
        number = first.number
        kept, gone = sorted((first, second), key=lambda group: -len(group.members))
        _absorb(kept, gone)
        kept.number = number
        group_of.update(dict.fromkeys(gone.members, kept))
        return True

    # No path between two ops passes through a later one, so the later ones can be linked later.
    left = []
    for node in graph:
        inputs = [edge for edge in node.inputs if not edge.is_back_edge]
        for edge in inputs:
            group_of[edge.source].after.add(group_of[node])
            group_of[node].before.add(group_of[edge.source])
        for edge in inputs if node in eligible else ():
            if edge.source in eligible and not contract(edge.source, node):
                left.append(edge)
    while True:
        apart = [edge for edge in left if group_of[edge.source] is not group_of[edge.target]]
        left = [edge for edge in apart if not contract(edge.source, edge.target)]
        if len(left) == len(apart):
            return list({group_of[node] for node in eligible})


def _absorb(kept: _Group, gone: _Group) -> None:
    kept.members += gone.members
    for group in gone.before:
        group.after.discard(gone)
        group.after.add(kept)
    for group in gone.after:
        group.before.discard(gone)
        group.before.add(kept)
    kept.before |= gone.before
    kept.after |= gone.after
    kept.before -= {kept, gone}
    kept.after -= {kept, gone}


def _has_detour(first: _Group, second: _Group) -> bool:
    if len(first.after) == 1 or len(second.before) == 1:
        return False
    seen = first.after - {second}
    pending = list(seen)
    while pending:
        following = pending.pop().after
        if second in following:
            return True
        pending += following - seen
        seen |= following
    return False


def _related(groups: Sequence[_Group]) -> dict[_Group, set[_Group]]:
    """For each group, itself and those with a path to or from it."""
    related = {group: {group} for group in groups}
    for group in groups:
        for later in related.keys() & reach(group.after, lambda each: each.after):
            related[group].add(later)
            related[later].add(group)
    return related


def _merge_independent(groups: Sequence[_Group], by_size: Sequence[_Group]) -> dict[_Group, _Group]:
    """Each group picks others with no path among them. Two that pick each other are merged."""
    related = _related(groups)
    picks: dict[_Group, set[_Group]] = {}
    for group in groups:
        picks[group], barred = set(), set(related[group])
        for other in groups:
            if other not in barred:
                picks[group].add(other)
                barred |= related[other]
    leaders: dict[_Group, _Group] = {}
    for group in by_size:
        if group not in leaders:
            leaders[group] = group
            leaders.update({other: group for other in picks[group] if group in picks[other]})
    return leaders


def _keep_largest(by_size: Sequence[_Group]) -> dict[_Group, _Group]:
    related = _related(by_size)
    leaders: dict[_Group, _Group] = {}
    for group in by_size:
        if related[group].isdisjoint(leaders):
            leaders[group] = by_size[0]
    return leaders

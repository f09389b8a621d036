"""Decides which groups share a step's exchanges. All that share one run whenever one of them does."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Hashable, Iterable, Mapping, Sequence, TypeVar

from mx_rec.compat import tf
from mx_rec.v1.lookups.group import Group

if TYPE_CHECKING:
    from mx_rec.embedding.route import GroupGradient

T = TypeVar("T", bound=Hashable)


def call_of(parts: Sequence[GroupGradient]) -> str:
    """The name scope of the `tf.gradients` call that made these terms."""
    name = parts[0][1][0].gradient.op.name
    found = re.match(r"(.*?/)??gradients(_\d+)?/", name)
    return name if found is None else found.group()


def joined(labels: Mapping[T, Iterable[Hashable]]) -> list[list[T]]:
    """Puts together the items that have a label in common, directly or through others."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(node: Hashable) -> Hashable:
        while leaders.setdefault(node, node) != node:
            node = leaders[node]
        return node

    for item, own in labels.items():
        for label in own:
            leaders[leader(item)] = leader(("label", label))
    sets: dict[Hashable, list[T]] = {}
    for item in labels:
        sets.setdefault(leader(item), []).append(item)
    return list(sets.values())


def of_training(groups: Sequence[Group], calls: Mapping[Group, set[str]]) -> list[list[Group]]:
    """Groups with the same inputs, or the same gradient calls and as many lookups before them."""
    depths: dict[tf.Operation, int] = {}
    for group in groups[0].table.state.groups:
        depth = 1 + max((depths.get(source, 0) for source in group.sources), default=0)
        depths.update({lookup.fetched.values.op: depth for lookup in group.lookups})
    labels: dict[Group, list[Hashable]] = {group: [group.sources] for group in groups}
    for group in groups:
        if calls.get(group):
            depth = depths[group.lookups[0].fetched.values.op]
            labels[group].append((depth, frozenset(calls[group])))
    return joined(labels)


def is_fed_by_iterator(groups: Sequence[Group]) -> bool:
    """Whether a run that does not get to these groups may have run out of input."""
    return any(
        not source.type.startswith(("Placeholder", "Identity"))
        for group in groups
        for source in group.sources
    )

"""Decides which groups share their ops. All of a fused group run whenever one of them does."""

from __future__ import annotations

from typing import Hashable, Iterable, Mapping, Sequence, TypeVar

from mx_rec.distributed.gradient_kind import Kind
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.group import Group

T = TypeVar("T", bound=Hashable)


def fused(model: GraphModel, groups: Sequence[Group]) -> list[list[Group]]:
    """Groups with the same inputs, if they are of one table or of tables that may merge.

    On several ranks, training groups of any tables share their exchanges, if they have the same inputs,
    or else the same gradient calls and as many lookups before them.
    """
    depths = model.depths()
    labels: dict[Group, list[Hashable]] = {}
    for group in groups:
        config = group.table.config
        if group.is_train and model.sharding.gradient_kind(config) is not None:
            calls = frozenset(group.gradient_calls)
            labels[group] = [group.sources, *([(depths[group], calls)] if calls else [])]
        else:
            slots = tuple(slot.name for slot in config.layout.slots)
            tables = (config.dim, slots) if config.enable_merge else group.table
            labels[group] = [(tables, group.is_train, group.sources)]
    return [
        alike
        for joined in connected(labels)
        for alike in connected(
            {g: [model.sharding.gradient_kind(g.table.config) is Kind.LOCAL] for g in joined}
        )
    ]


def connected(labels: Mapping[T, Iterable[Hashable]]) -> list[list[T]]:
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

"""Lets lookups whose keys depend on no input be staged, once the rewrite is asked to move those."""

from __future__ import annotations

from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.group import Group, PendingGradient


def adopt(model: GraphModel) -> None:
    """Before lowering. They count as keys of their mode's iterator, if there is just one."""
    stager = model.backend.stager
    if stager is None or stager.options.swap == "in_step":
        return
    groups = [g for g in model.groups if g.lookups and not (g.is_lowered or g.deferred_splits)]
    for orphan in [group for group in groups if not group.sources]:
        fed = [g for g in groups if g.sources and g.is_train == orphan.is_train]
        sources = {source for group in fed for source in group.sources}
        if len(sources) != 1 or not next(iter(sources)).type.startswith("IteratorGetNext"):
            continue
        orphan.sources = frozenset(sources)
        home = next((group for group in fed if group.table is orphan.table), None)
        if home is not None and orphan.is_train:
            groups.remove(orphan)
            _merge(model, orphan, home)


def _merge(model: GraphModel, orphan: Group, home: Group) -> None:
    """A staged table has one swap a step. A gradient that is built reads whichever rows it gives."""
    home.lookups += orphan.lookups
    home.gradient_calls |= orphan.gradient_calls
    orphan.is_open = False
    model.groups.remove(orphan)
    for index, (parts, result) in enumerate(model.pending_gradients):
        joined = [each for group, own in parts if group in (orphan, home) for each in own]
        others = [part for part in parts if part[0] not in (orphan, home)]
        if joined:
            model.pending_gradients[index] = PendingGradient([(home, joined), *others], result)

"""Decides whose swaps are staged ahead of the step. See docs/staged-swaps.md."""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.v1.lookups import manual, updates
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.group import Group

NOT_MOVED = "has keys that are prepared in the step, since nothing is moved into the dataset"


def in_step(
    model: GraphModel, fused: Sequence[Sequence[Group]], held: Mapping[Group, str]
) -> dict[Group, str | None]:
    """The groups that are not staged, each with why, if it is trained on an accelerator.

    `held` has those whose keys the rewrite cannot move into their dataset, with the reason.
    """
    stager, groups = model.backend.stager, [group for together in fused for group in together]
    if stager is None:
        return dict.fromkeys(groups)
    counts = collections.Counter(g.table for g in model.groups if g.is_train and g.lookups)
    reasons: dict[Group, str | None] = {}
    trained = [group for group in groups if group.is_train]
    for group in trained:
        reason = (
            "is asked to, by init(swap='in_step')"
            if stager.options.swap == "in_step"
            else stager.in_step.get(group.table.table_name)
            or _of_keys(group, held)
            or _of_table(model, group, counts[group.table])
        )
        if reason is not None:
            reasons[group] = reason
    if get_rank_size() > 1:
        _all_or_none(model, fused, reasons)
    for group, reason in reasons.items():
        if stager.options.swap == "staged":
            raise ValueError(
                f"init's swap is 'staged', and table '{group.table.table_name}' cannot be: it "
                f"{reason}. With swap='auto' such a table swaps in the step."
            )
        if group.table.table_name in stager.staged:
            stager.keep_in_step(group.table.table_name, str(reason))
    # A read needs the host only briefly. It is worth a channel where the step may have no host op.
    is_whole = model.backend.is_clustered and stager.options.swap != "in_step"
    is_whole = is_whole and not reasons and not stager.in_step
    for group in groups:
        if not group.is_train and (not is_whole or _of_keys(group, held)):
            reasons[group] = None
    return reasons


def _of_keys(group: Group, held: Mapping[Group, str]) -> str | None:
    others = sorted(op.name for op in group.sources if not _reads_iterator(op))
    if others:
        return f"has keys that come from '{others[0]}', and not from a dataset"
    if len(group.sources) != 1:
        return f"has keys from {len(group.sources)} iterators, and not from one"
    return None if manual.is_prepared(group) else held.get(group)


def _of_table(model: GraphModel, group: Group, groups: int) -> str | None:
    config = group.table.config
    if config.keep_strings:
        return "has keep_strings, and the host takes its strings in each step"
    if config.evicts_when_full:
        return "has when_full='evict', and a step that evicts cannot be planned ahead"
    if groups > 1:
        return "has training lookups on several inputs, or both before and after a gradient"
    return model.sharding.obstacle_to_staging(config)


def _all_or_none(
    model: GraphModel, fused: Sequence[Sequence[Group]], reasons: dict[Group, str | None]
) -> None:
    """Ranks could wait for each other at two planners, or at one and at an exchange in the step."""
    trained = [group for group in model.groups if group.is_train and group.lookups]
    if not reasons and any(set(together) == set(trained) for together in fused):
        return
    reason = "is on several ranks, with a table that has other inputs or is not staged"
    for group in trained:
        if not group.is_lowered or any(together[0].is_train for together in fused):
            reasons.setdefault(group, reason)


def apply(model: GraphModel, groups: Sequence[Group], reasons: Mapping[Group, str | None]) -> None:
    stager = model.backend.stager
    for group in groups:
        group.is_staged = group not in reasons
        table, state = group.table, group.table.checkpoint
        if stager is None:
            return
        if not group.is_train:
            for lookup in group.lookups if group.is_staged else ():
                stager.host_reads.pop(lookup.name, None)
            continue
        if not group.is_staged:
            stager.keep_in_step(table.table_name, str(reasons[group]))
            continue
        with table.building(), updates.by_backend([table]):
            for start in stager.adopt(table.table_name):
                graphs.add_control_input(state.opened, start.op)


def note_read(model: GraphModel, group: Group, name: str) -> None:
    """An evaluation lookup is bound at once to a host op, which a rewrite may replace."""
    stager = model.backend.stager
    if stager is not None and any(map(_reads_iterator, group.sources)):
        stager.host_reads[name] = group.table.table_name


def _reads_iterator(op: tf.Operation) -> bool:
    return op.type.startswith("IteratorGetNext")


def offload(model: GraphModel) -> None:
    """Call it after the rewrite's other edits."""
    staged = [group for group in model.groups if group.is_staged]
    stager, probe = model.backend.stager, model.inputs.probe
    if staged and stager is not None:
        if probe is not None and model.backend.is_clustered and not stager.in_step:
            probe.leave_step()  # The card may read its batches itself, with no host op in between.
        ends: list[tf.Operation] = [each.output.op for group in staged for each in group.lookups]
        stager.offload(ends)

"""From the walk's verdicts to one cut for each iterator. Nothing here changes the graph."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Mapping, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.compat.walks import reach
from mx_rec.graph.kinds import VOCABULARY
from mx_rec.graph.walk import Op, Walk

# A larger constant is passed to the dataset, so that the graph does not hold it twice.
_MOST_COPIED_ELEMENTS = 4096


@dataclass(frozen=True, eq=False)
class Cut:
    moved: list[Op]
    copied: list[Op]  # They give the same in every step, so the step keeps its own.
    captures: list[tf.Tensor]
    exports: list[tf.Tensor]  # Values that join the batch.
    awaited: list[Op]  # Moved ops that the step has a control edge from.
    with_effects: list[Op]  # Moved ops that would give something else if they ran again.


def plan(
    walk: Walk, targets: Sequence[tf.Tensor], named: Sequence[Op], adopted: Mapping[Op, Op]
) -> dict[Op, Cut]:
    """The cut of each GetNext op that has something to move.

    `targets` should end up in a batch, and the `named` ops in a dataset. `adopted` gives a GetNext
    op for ops that have none before them.
    """
    needs = _regions(walk, targets, named, adopted)
    uses = Counter(op for op in walk.with_effects for region in needs.values() if op in region)
    shared = [op for op, count in uses.items() if count > 1]
    if shared:
        walk.hold(dict.fromkeys(shared, "is stateful, and feeds the keys of two iterators"))
        needs = _regions(walk, targets, named, adopted)
    wanted: dict[Op, list[tf.Tensor]] = defaultdict(list)
    for tensor in targets:
        wanted[tensor.op].append(tensor)
    varying = {*walk.reader, *walk.after(walk.with_effects)}
    cuts = {}
    for reader, region in needs.items():
        own = {op for op in region if op in varying or adopted.get(op) is reader} - {reader}
        cut = _cut(walk, reader, [op for op in region if op in own], wanted, set(named))
        if cut.moved:
            cuts[reader] = cut
    return cuts


def _regions(
    walk: Walk, targets: Sequence[tf.Tensor], named: Sequence[Op], adopted: Mapping[Op, Op]
) -> dict[Op, dict[Op, Op | None]]:
    """For each GetNext op, the last movable ops before the targets, and all that those need."""
    starts = [tensor.op for tensor in targets] + [op for op in named if op not in walk.cause]
    last: dict[Op, list[Op]] = defaultdict(list)
    for op in reach(starts, lambda op: walk.before[op] if op in walk.cause else ()):
        reader = walk.reader.get(op) or adopted.get(op)
        if op not in walk.cause and reader is not None:
            last[reader].append(op)
    return {reader: reach(ops, walk.needs.__getitem__) for reader, ops in last.items()}


def _cut(
    walk: Walk, reader: Op, own: list[Op], wanted: Mapping[Op, list[tf.Tensor]], named: set[Op]
) -> Cut:
    inside = set(own)
    effects = [op for op in walk.with_effects if op in inside]
    # Old ops can still be fetched. They must then see the pipeline's draw, and not make another.
    once = reach(effects, lambda op: walk.needs[op][len(walk.before[op]) :])
    exports, awaited = [], []
    for op in own:
        if graphs.is_guarded(op):
            continue
        is_wanted = op in wanted
        for tensor in op.outputs:
            if (
                op in once
                or (is_wanted and any(tensor is target for target in wanted[op]))
                or not inside.issuperset(tensor.consumers())
                or (op in named and not tensor.consumers())
            ):
                exports.append(tensor)
        if not inside.issuperset(graphs.control_consumers(op)):
            awaited.append(op)
    # Only what the results need: a function would run even an assert that nothing waits for.
    used = reach([tensor.op for tensor in exports] + awaited, walk.before.__getitem__)
    rest = [op for op in used if op not in inside and op is not reader]
    captured = dict.fromkeys(op for op in rest if _is_captured(op))
    return Cut(
        moved=[op for op in reversed(list(used)) if op in inside],
        copied=[op for op in rest if op not in captured],
        captures=[op.outputs[0] for op in captured],
        exports=exports,
        awaited=awaited,
        with_effects=[op for op in once if op in used],
    )


def _is_captured(op: Op) -> bool:
    if op.type != "Const" or op.control_inputs:
        return op.type == VOCABULARY
    return op.outputs[0].shape.num_elements() > _MOST_COPIED_ELEMENTS

"""Writes a rewrite's report on its lookups."""

from __future__ import annotations

from collections import defaultdict
from typing import AbstractSet, Any, Iterable, Iterator, Sequence

from mx_rec.compat.walks import before, reach
from mx_rec.graph.report import LookupReport, Names, Stay
from mx_rec.graph.walk import Op, Walk
from mx_rec.v1.lookups import lowering

NOT_REWRITTEN = "reads an iterator that was not rewritten"
ANOTHER_LOOKUP = "reads another lookup"


def names(ops: Iterable[Op]) -> Names:
    return tuple(op.name for op in ops)


class Tracer:
    """Follows each lookup's keys back to the `sources`. The graph tool uses it on a file's ops."""

    def __init__(self, walk: Walk, moved: AbstractSet[Op], sources: AbstractSet[Op]) -> None:
        self._walk, self._moved = walk, moved
        self._owners: dict[Op, str] = {}
        after = defaultdict(list)
        for op, earlier in walk.before.items():
            for other in earlier:
                after[other].append(op)
        # Iterators come first, so that a path starts at one wherever it can.
        starts = [op for op in walk.before if op in sources or op in walk.reasons]
        self._came_from = {
            **reach(starts, after.__getitem__),
            **reach([op for op in starts if "GetNext" in op.type], after.__getitem__),
        }

    def is_ahead(self, op: Op) -> bool:
        return op in self._moved or "GetNext" in op.type

    def trace(self, name: str, keys: Op, prepare: Sequence[Op]) -> dict[str, Any]:
        """Those fields of a `LookupReport`. Give `prepare` with the first lookup of its group."""
        ops, shared = self._claim(name, keys)
        # Such an op is no ancestor of the keys, and nothing else would explain it.
        ops += [op for op in dict.fromkeys(prepare) if op in self._walk.reasons]
        return {
            "name": name,
            "keys": keys.name,
            "path": self._path(keys),
            "moved": names(op for op in ops if op in self._moved),
            "stayed": self._stays(ops),
            "shares_with": shared,
        }

    def _claim(self, name: str, keys: Op) -> tuple[list[Op], Names]:
        """The ops before a lookup that no earlier one has, and the lookups that have the rest."""
        walk, owners = self._walk, self._owners
        reached = reach([keys], lambda op: () if op in owners else walk.before[op])
        shared = [
            owners[op]
            for op in reached
            if op in owners and walk.before[op] and (op in walk.reader or op in walk.cause)
        ]
        own = [op for op in reversed(list(reached)) if op not in owners]
        owners.update(dict.fromkeys(own, name))
        return own, tuple(dict.fromkeys(shared))

    def _stays(self, ops: list[Op]) -> tuple[Stay, ...]:
        walk = self._walk
        stays: list[Stay] = []
        for op in ops:
            cause = walk.cause.get(op) or walk.reader.get(op)
            if cause is None or self.is_ahead(op):
                continue
            reason = walk.reasons.get(cause, NOT_REWRITTEN)
            if cause is not op:
                reason = f"needs '{cause.name}', which {reason}"
            stays.append(Stay(op.name, op.type, reason, cause.name))
        return tuple(stays)

    def _path(self, op: Op | None) -> Names:
        path = []
        while op is not None:
            path.append(op)
            op = self._came_from.get(op)
        return names(reversed(path))


def lookups(
    plan: lowering.Plan, added: AbstractSet[Op], walk: Walk, moved: AbstractSet[Op]
) -> Iterator[LookupReport]:
    """Call it before the edges move. `added` are the ops that lowering built."""
    tracer = Tracer(walk, moved, {op for group in plan.groups for op in group.sources})
    swap_ops: dict[Op, Names] = {}
    for group in plan.groups:
        assert group.batch.keys is not None
        prepare, swap = [tensor.op for tensor in group.batch.keys.tensors], plan.swaps[group]
        if swap not in swap_ops:
            found = _added_before(swap, added, set(prepare))
            swap_ops[swap] = names(op for op in found if op not in walk.before)
        # Keys that were prepared by hand come with the batch, wherever their check runs.
        last = group.batch.keys.inverse_indices[-1].op
        is_ahead = tracer.is_ahead(last.inputs[-1].op if last.type == "MxRecGroupByOwner" else last)
        sources = tuple(sorted(names(group.sources)))
        for index, lookup in enumerate(group.lookups):
            yield LookupReport(
                table=group.table.table_name,
                is_train=group.is_train,
                output=lookup.output.op.name,
                sources=sources,
                prepare=prepare[0].name,
                is_prepared_ahead=is_ahead,
                swap_ops=swap_ops[swap],
                is_staged=group not in plan.in_step,
                in_step_because=plan.in_step.get(group),
                **tracer.trace(lookup.name, lookup.keys.op, () if index else prepare),
            )


def _added_before(swap: Op, added: AbstractSet[Op], prepare: AbstractSet[Op]) -> list[Op]:
    found = reach([swap], lambda op: [o for o in before(op) if o in added and o not in prepare])
    return [op for op in reversed(list(found)) if op.type != "Const"]

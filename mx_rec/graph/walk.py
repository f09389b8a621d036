"""Walks back from the lookups, and decides for each op whether it can run ahead of the step.

Every walk is iterative and visits an op once, so the time is linear in the graph's size.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, AbstractSet, Iterable, Mapping

from mx_rec.compat import tf
from mx_rec.compat.walks import reach
from mx_rec.graph.kinds import Kinds

if TYPE_CHECKING:
    from typing_extensions import TypeAlias

Op: TypeAlias = tf.Operation


class Walk:
    """The ops before `targets`, as far back as the `readers` and the `ends`.

    `readers` are the GetNext ops that can be rewritten. `ends` stay, each for the reason given.
    """

    def __init__(
        self, targets: Iterable[Op], readers: Iterable[Op], ends: Mapping[Op, str], kinds: Kinds
    ) -> None:
        self.readers = dict.fromkeys(readers)
        self.before: dict[Op, list[Op]] = {}
        # Also the consumers that an op cannot be parted from. That makes a whole `cond` or
        # `while_loop` one cycle, which moves or stays as one.
        self.needs: dict[Op, list[Op]] = {}
        self.reasons: dict[Op, str] = {}
        self.with_effects: list[Op] = []
        self._ends, self._kinds = ends, kinds
        self._needed_by: dict[Op, list[Op]] = defaultdict(list)
        reach(targets, self._visit)

        self.cause: dict[Op, Op] = {}  # For each op that stays: the one that holds it back.
        self.reader: dict[Op, Op] = {}  # For each op that depends on a batch.
        self.hold(self.reasons)
        self.hold(self._follow_readers())

    def hold(self, reasons: Mapping[Op, str]) -> None:
        """Keeps these ops in the step, and all that need them."""
        self.reasons.update(reasons)
        starts = [op for op in reasons if op not in self.cause]
        self.cause.update({op: op for op in starts})
        for op, parent in reach(starts, self._movable_after).items():
            if parent is not None:
                self.cause[op] = self.cause[parent]

    def after(self, starts: Iterable[Op]) -> AbstractSet[Op]:
        """These, and the movable ops that need them."""
        return reach(starts, self._movable_after).keys()

    def _movable_after(self, op: Op) -> list[Op]:
        return [later for later in self._needed_by[op] if later not in self.cause]

    def _visit(self, op: Op) -> list[Op]:
        if op in self._ends:
            self.reasons[op] = self._ends[op]
        if op in self._ends or op in self.readers:
            self.before[op] = self.needs[op] = []
            return []
        kind = self._kinds.of(op)
        needs = self.before[op] = self._kinds.before(op)
        if kind.stays_because:
            self.reasons[op] = kind.stays_because
        else:
            needs = needs + self._kinds.bound_to(op)
            if kind.has_effects:
                self.with_effects.append(op)
        self.needs[op] = needs
        for other in needs:
            self._needed_by[other].append(op)
        return needs

    def _follow_readers(self) -> dict[Op, str]:
        """Gives the ops where two iterators meet."""

        def onwards(op: Op) -> list[Op]:
            return [] if op in self.reader else self._movable_after(op)

        mixed = {}
        for reader in self.readers:
            for op in reach([reader], onwards):
                if self.reader.setdefault(op, reader) is not reader:
                    mixed[op] = "mixes the batches of two iterators"
        return mixed

"""Finds what a tensor is fed by: iterators, queues, placeholders and earlier lookups."""

from __future__ import annotations

from typing import Callable, Collection, FrozenSet

from mx_rec.compat import tf
from mx_rec.compat.walks import before, reach

Sources = FrozenSet[tf.Operation]

_CONSUMING = ("GetNext", "Dequeue", "Unstage", "ReaderRead")


def is_source(op: tf.Operation) -> bool:
    kind = op.type
    if kind.startswith("Placeholder") or any(word in kind for word in _CONSUMING):
        return True
    return kind.endswith("PyFunc") and not op.inputs


class SourceFinder:
    """Remembers its answers, so all the lookups of a graph cost one walk over it."""

    def __init__(
        self,
        is_source: Callable[[tf.Operation], bool] = is_source,
        see_past: Collection[str] = ("PlaceholderWithDefault",),
    ) -> None:
        """The walk stops at each source, unless its type is in `see_past`."""
        self._is_source, self._see_past = is_source, see_past
        self._known: dict[tf.Operation, Sources] = {}

    def declare(self, op: tf.Operation, source: tf.Operation) -> None:
        """Says that `op` is fed by `source` alone, whatever its inputs are."""
        self._known[op] = frozenset([source])

    def of(self, tensor: tf.Tensor) -> Sources:
        """`tensor` is outside every Switch/Merge loop."""
        known, stack = self._known, [tensor.op]
        while stack:
            op = stack.pop()
            if op in known:
                continue
            own = frozenset([op] if self._is_source(op) else [])
            if not own and op.type in ("Exit", "RefExit"):
                known[op] = self._through_loop(op)
                continue
            inputs = [] if own and op.type not in self._see_past else before(op)
            waiting = [other for other in inputs if other not in known]
            if waiting:
                stack += [op, *waiting]
                continue
            for other in inputs:
                if not known[other] <= own:
                    own = own | known[other] if own else known[other]
            known[op] = own
        return known[tensor.op]

    def _through_loop(self, exit_op: tf.Operation) -> Sources:
        known = self._known
        found: set[tf.Operation] = set()
        for op in reach([exit_op], lambda op: () if op in known else before(op)):
            if op in known:
                found.update(known[op])
            elif self._is_source(op):
                found.add(op)
        return frozenset(found)

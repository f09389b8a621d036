"""Finding the deadlocks that clusters make of TensorFlow's mutexes, before they happen.

A cluster waits for all its inputs. So a critical section that has an op in a cluster cannot end
until every other section with an op there has its lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from typing import Callable, Iterable, Iterator, Sequence, TypeVar

from mx_rec.compat import tf
from mx_rec.compat.walks import reach
from mx_rec.emulator.nodes import VARIANT, Node
from mx_rec.emulator.partitioning import Cluster, Partition

_T = TypeVar("_T")
_REMEDY = "Add a control dependency from the end of one section to the other's MutexLock."


@dataclasses.dataclass(eq=False, repr=False)
class _Section:
    lock: Node
    mutex: str
    # What is done, of the locks and their releases, when this lock is asked for and let go.
    before_lock: frozenset[Node]
    before_end: frozenset[Node]
    ends: list[Node]

    def can_overlap(self, other: _Section) -> bool:
        is_ordered = not (
            self.before_lock.isdisjoint(other.ends) and other.before_lock.isdisjoint(self.ends)
        )
        is_exclusive = any(
            (key, 1 - side) in other.lock.branches for key, side in self.lock.branches
        )
        return other is not self and not is_ordered and not is_exclusive


@dataclasses.dataclass(frozen=True)
class Wait:
    """While `holder` has its mutex, its section cannot end until `waiter` gets another."""

    holder: str
    held: str
    waiter: str
    wanted: str


def waits_of(partition: Partition) -> list[Wait]:
    """Raises if the run can deadlock by itself."""
    sections = _sections(partition)

    def needed_by(section: _Section) -> list[_Section]:
        taken_within = section.before_end - section.before_lock
        return [
            each for each in sections if each.lock in taken_within and section.can_overlap(each)
        ]

    needs = {section: needed_by(section) for section in sections}

    def blockers(section: _Section) -> Iterator[_Section]:
        for needed in needs[section]:
            for other in sections:
                if (
                    other.mutex == needed.mutex
                    and other.can_overlap(needed)
                    and needed.lock not in other.before_lock
                    and (other is section or other.can_overlap(section))
                ):
                    yield other

    waits = {
        one: [Wait(one.lock.name, one.mutex, other.lock.name, other.mutex) for other in needed]
        for one, needed in needs.items()
    }
    stuck = _on_cycles(sections, blockers)
    if stuck:
        wanted = {section.mutex for section in stuck}
        found = [wait for section in stuck for wait in waits[section] if wait.wanted in wanted]
        raise _deadlock("This run", found)
    return [wait for section in sections for wait in waits[section]]


class Overlaps:
    """The runs that are under way in one session, on all its threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: list[Sequence[Wait]] = []

    @contextlib.contextmanager
    def admitted(self, waits: Sequence[Wait]) -> Iterator[None]:
        with self._lock:
            if waits and any(self._runs):
                self._check([*self._runs, waits])
            self._runs.append(waits)
        try:
            yield
        finally:
            with self._lock:
                self._runs.remove(waits)

    def _check(self, runs: Sequence[Sequence[Wait]]) -> None:
        waits = [(number, wait) for number, run in enumerate(runs) for wait in run]
        stuck = _on_cycles(
            waits, lambda one: (w for w in waits if w[0] != one[0] and w[1].held == one[1].wanted)
        )
        if stuck:
            raise _deadlock("This run and one on another thread", [wait for _, wait in stuck])


def _sections(partition: Partition) -> list[_Section]:
    ends = {node: _releases(node) for node in partition.graph if node.op == "MutexLock"}
    if len(ends) < 2:
        return []
    events = {*ends, *(end for each in ends.values() for end in each)}
    done: dict[Node | Cluster, frozenset[Node]] = {}
    for unit, earlier in partition.waits.items():
        members = unit.members if isinstance(unit, Cluster) else [unit]
        done[unit] = frozenset(events.intersection(members)).union(*(done[e] for e in earlier))

    def done_by(found: Iterable[Node]) -> frozenset[Node]:
        return frozenset().union(*(done[partition.unit_of(node)] for node in found))

    return [
        _Section(lock, _mutex_of(lock), done_by([lock]), done_by(releases), releases)
        for lock, releases in ends.items()
    ]


def _releases(lock: Node) -> list[Node]:
    holders = reach([lock], lambda node: [e.target for e in node.outputs if e.dtype == VARIANT])
    return [node for node in holders if node.op == "ConsumeMutexLock"]


def _mutex_of(lock: Node) -> str:
    node = lock
    while node.inputs and not node.inputs[0].is_control:
        node = node.inputs[0].source
    return node.text("shared_name").decode() or node.name


def _on_cycles(items: Sequence[_T], following: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """Those from which one can follow for ever."""
    left = {item: set(following(item)) for item in items}
    while True:
        kept = {item: after for item, after in left.items() if not after.isdisjoint(left)}
        if len(kept) == len(left):
            return list(kept)
        left = kept


def _deadlock(who: str, waits: Sequence[Wait]) -> Exception:
    lines = [
        f"  '{wait.holder}' holds the mutex '{wait.held}' until '{wait.waiter}' has '{wait.wanted}'."
        for wait in dict.fromkeys(waits)
    ]
    cause = (
        f"{who} can deadlock on the card. Critical sections share a cluster, which starts only "
        f"when all its inputs exist:"
    )
    return tf.errors.FailedPreconditionError(None, None, "\n".join([cause, *lines[:4], _REMEDY]))

"""Gives an order to the lookups of one step whose results depend on which of them runs first."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Sequence

from mx_rec.backends.base import Fetched
from mx_rec.compat import graphs, tf
from mx_rec.config.table import OFF
from mx_rec.native.ops import Deduplicated
from mx_rec.v1.lookups.group import Group

_COUNTING_TOGETHER = "the tables that count together"


class Order:
    """Groups that count the same keys take turns, and so do the reads that their gradient needs.

    The first to be built goes first, unless another has fewer lookups before its keys. A turn is a
    lock on a mutex that is taken after the turn before it. So a group waits for those that are in
    its run, and adds none to it: TensorFlow frees at once a lock that no op of the run consumes.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        queues: dict[object, list[Group]] = {}
        for group in groups:
            table = group.table
            is_shared = table.config.combines_counts and table.config.access_threshold != OFF
            queues.setdefault(_COUNTING_TOGETHER if is_shared else table, []).append(group)
        self._queues = {
            group: name for name, members in queues.items() for group in _racing(members)
        }
        self._last_locks: dict[object, tf.Tensor] = {}
        self._last_results: dict[object, list[tf.Tensor]] = {}

    def arranged(self, bundles: Sequence[Sequence[Group]]) -> list[list[Group]]:
        """With each turn as a bundle of its own, and the turns in their order."""
        free = [[group for group in bundle if group not in self._queues] for bundle in bundles]
        turns: dict[object, list[Group]] = {}
        for group in _by_depth(list(self._queues)):
            turns.setdefault(_turn_of(group), []).append(group)
        return [*filter(None, free), *turns.values()]

    def in_turn(
        self,
        bundle: Sequence[Group],
        prepared: Sequence[Deduplicated],
        fetch: Callable[[Sequence[Deduplicated]], list[Fetched]],
    ) -> list[Fetched]:
        """`fetch(prepared)`. Call it for the bundles in the order of `arranged`."""
        queue, backend = self._queues.get(bundle[0]), bundle[0].table.backend
        if queue is None:
            return fetch(prepared)
        if backend.name == "ascend":
            # Its partitioner does not see a mutex, and could put both turns into one launch.
            with backend.host_scope():
                prepared = _waiting(prepared, self._last_results.get(queue, []))
            fetched = fetch(prepared)
            self._last_results[queue] = [each.found for each in fetched]
            return fetched
        with backend.host_scope():
            before = self._last_locks.get(queue)
            mutex = tf.raw_ops.MutexV2() if before is None else before.op.inputs[0]
            with tf.control_dependencies([] if before is None else [before]):
                lock = self._last_locks[queue] = tf.raw_ops.MutexLock(mutex=mutex)
            prepared = _waiting(prepared, [lock])
        fetched = fetch(prepared)
        with backend.host_scope(), tf.control_dependencies([each.values for each in fetched]):
            done = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with backend.device_scope(), tf.control_dependencies([done]):
            return [
                Fetched(*(t if t is None else tf.identity(t) for t in (f.values, f.found, f.rows)))
                for f in fetched
            ]


def _waiting(prepared: Sequence[Deduplicated], events: Sequence[tf.Tensor]) -> list[Deduplicated]:
    with tf.control_dependencies(events):
        return [replace(keys, unique=tf.identity(keys.unique)) for keys in prepared]


def _turn_of(group: Group) -> object:
    return group.table, group.is_train, group.sources


def _racing(groups: Sequence[Group]) -> list[Group]:
    trained = [group for group in groups if group.is_train]
    reads = [group for group in groups if trained and not group.is_train and _is_trained_on(group)]
    is_counted = any(group.table.config.keeps_history for group in trained)
    if not reads and not (is_counted and len(set(map(_turn_of, trained))) > 1):
        return []
    return trained + reads


def _is_trained_on(read: Group) -> bool:
    anchors = {lookup.fetched.values.op for lookup in read.lookups}
    gradients = filter(graphs.is_at_top_level, read.table.applied_gradients)
    return any(read.table.state.sources.of(gradient) & anchors for gradient in gradients)


def _by_depth(groups: Sequence[Group]) -> list[Group]:
    """No group's keys can wait for one that comes later."""
    depths: dict[tf.Operation, int] = {}
    places = {}
    for place, group in enumerate(groups[0].table.state.groups if groups else ()):
        depth = 1 + max((depths.get(source, 0) for source in group.sources), default=0)
        depths.update({lookup.fetched.values.op: depth for lookup in group.lookups})
        places[group] = (depth, place)
    return sorted(groups, key=places.__getitem__)

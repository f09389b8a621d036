"""Gives an order to the lookups of one step whose results depend on which of them runs first."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.config.table import OFF
from mx_rec.v1.model.graph_model import GraphModel
from mx_rec.v1.model.group import Group

_COUNTING_TOGETHER = "the tables that count together"


class Order:
    """Groups that count the same keys run one at a time, and so do the reads that their gradient needs.

    The first to be built goes first, unless another has fewer lookups before its keys. Each locks a
    mutex after the one before it has. So a group waits for those that are in its run, and adds none to
    it: TensorFlow frees at once a lock that no op of the run consumes.
    """

    def __init__(self, model: GraphModel, groups: Sequence[Group]) -> None:
        self._model = model
        queues: dict[object, list[Group]] = {}
        for group in groups:
            table = group.table
            is_shared = table.config.combines_counts and table.config.access_threshold != OFF
            queues.setdefault(_COUNTING_TOGETHER if is_shared else table, []).append(group)
        self._queues = {
            group: name for name, members in queues.items() for group in _racing(model, members)
        }
        self._last: dict[object, list[tf.Tensor]] = {}  # What each queue's next fetch waits for.

    def arranged(self, fused: Sequence[Sequence[Group]]) -> list[list[Group]]:
        """With the groups that race taken out of the others, and put last, in their order."""
        free = [[group for group in groups if group not in self._queues] for groups in fused]
        depths = self._model.depths()  # No group's keys can wait for one that is deeper.
        racing: dict[object, list[Group]] = {}
        for group in sorted(filter(self._queues.__contains__, depths), key=depths.__getitem__):
            racing.setdefault(_kind_of(group), []).append(group)
        return [*filter(None, free), *racing.values()]

    def fetch(self, groups: Sequence[Group], build: Callable[[], None]) -> None:
        """`build` fetches the groups' batches. Call this in the order of `arranged`."""
        queue, backend = self._queues.get(groups[0]), self._model.backend
        batches = [group.batch for group in groups]
        if queue is None:
            return build()
        with backend.host_scope():
            # Where a mutex is not seen, two fetches could end up in one launch.
            events = self._last.get(queue, [])
            if not backend.is_clustered:
                mutex = events[0].op.inputs[0] if events else tf.raw_ops.MutexV2()
                with tf.control_dependencies(events):
                    events = [tf.raw_ops.MutexLock(mutex=mutex)]
            keys = [batch.keys for batch in batches]
            with tf.control_dependencies(events):
                for batch in batches:
                    batch.keys = replace(batch.keys, unique=tf.identity(batch.keys.unique))
        build()
        for batch, own in zip(batches, keys):
            batch.keys = own  # Those that wait cannot move ahead of the step.
        if backend.is_clustered:
            self._last[queue] = [batch.fetched.found for batch in batches]
            return
        self._last[queue] = events
        with backend.host_scope(), tf.control_dependencies([b.fetched.values for b in batches]):
            done = tf.raw_ops.ConsumeMutexLock(mutex_lock=events[0])
        with backend.device_scope():
            for batch in batches:
                batch.fetched = batch.fetched.after([done])


def _kind_of(group: Group) -> object:
    return group.table, group.is_train, group.sources


def _racing(model: GraphModel, groups: Sequence[Group]) -> list[Group]:
    trained = [group for group in groups if group.is_train]
    reads = [
        group for group in groups if trained and not group.is_train and _is_trained_on(model, group)
    ]
    is_counted = any(group.table.config.keeps_history for group in trained)
    if not reads and not (is_counted and len(set(map(_kind_of, trained))) > 1):
        return []
    return trained + reads


def _is_trained_on(model: GraphModel, read: Group) -> bool:
    rows = {lookup.fetched.values.op for lookup in read.lookups}
    gradients = filter(graphs.is_at_top_level, read.table.applied_gradients)
    return any(model.sources.of(gradient) & rows for gradient in gradients)

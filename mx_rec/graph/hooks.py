"""Hooks that ask the rewrite to move more. List them before GraphModifierHook."""

from __future__ import annotations

import abc
from typing import Iterable

from mx_rec.compat import functions, tf
from mx_rec.graph import rewrite
from mx_rec.log import logger
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.input_state import SlicerRequest

__all__ = ["LookupSubgraphSlicerHook", "OrphanLookupKeySlicerHook"]


class _SlicerHook(tf.train.SessionRunHook, metaclass=abc.ABCMeta):
    def begin(self) -> None:
        graph = tf.get_default_graph()
        inputs = graph_model.of(graph).inputs
        asked, inputs.request = inputs.request, self._ask(inputs.request)
        # A second session on one graph begins its hooks again, and asks for nothing new.
        if graph in rewrite.reports and asked != inputs.request:
            raise RuntimeError(
                f"{type(self).__name__} began after the graph was rewritten. List it before "
                "GraphModifierHook."
            )

    @abc.abstractmethod
    def _ask(self, request: SlicerRequest) -> SlicerRequest:
        """Adds what this hook wants of the rewrite."""


class LookupSubgraphSlicerHook(_SlicerHook):
    """Moves ops of these types into the dataset, even if they are stateful or feed no lookup.

    List it before `GraphModifierHook`. With a plain `Session`, call `begin()` before the rewrite.

    Args:
        op_types: TensorFlow's names for them, such as `["PyFunc"]`.

    Raises:
        TypeError: `op_types` is not a list of names.
        RuntimeError: From `begin`, if the graph is already rewritten.

    Example:
        >>> batch = tf.data.make_one_shot_iterator(tf.data.Dataset.range(6).batch(3)).get_next()
        >>> table, loss, train = small_model()
        >>> rows = sparse_lookup(table, tf.random_shuffle(batch), is_train=False)
        >>> hooks = [LookupSubgraphSlicerHook(["RandomShuffle"]), GraphModifierHook()]
        >>> tf.train.MonitoredTrainingSession(hooks=hooks).close()
        >>> "RandomShuffle" in hooks[1].report.lookups[1].moved
        True
    """

    def __init__(self, op_types: Iterable[str]) -> None:
        is_list = isinstance(op_types, Iterable) and not isinstance(op_types, str)
        self._op_types = list(op_types) if is_list else []
        if not self._op_types or not all(isinstance(name, str) for name in self._op_types):
            raise TypeError(f"op_types must be a list such as ['PyFunc'], not {op_types!r}.")

    def _ask(self, request: SlicerRequest) -> SlicerRequest:
        for name in self._op_types:
            if not functions.is_op_type(tf.get_default_graph(), name):
                logger.warning("LookupSubgraphSlicerHook names %r, which is no op type.", name)
        return request._replace(op_types=request.op_types.union(self._op_types))


class OrphanLookupKeySlicerHook(_SlicerHook):
    """Moves keys that come from no dataset into the dataset of the other lookups of their mode.

    Fetching such a lookup then consumes a batch. Use it as `LookupSubgraphSlicerHook` is used.

    Example:
        >>> table, loss, train = small_model()
        >>> rows = sparse_lookup(table, tf.range(4, dtype=tf.int64), is_grad=False)
        >>> hooks = [OrphanLookupKeySlicerHook(), GraphModifierHook()]
        >>> tf.train.MonitoredTrainingSession(hooks=hooks).close()
        >>> hooks[1].report.lookups[1].is_prepared_ahead
        True
    """

    def _ask(self, request: SlicerRequest) -> SlicerRequest:
        return request._replace(adopts_orphans=True)

"""What the monitoring hooks share."""

from __future__ import annotations

import abc
import os
import weakref
from typing import Any, Callable

from mx_rec.compat import tf
from mx_rec.distributed import ranks


class MonitorHook(tf.train.SessionRunHook, metaclass=abc.ABCMeta):
    """Sets itself up once in each graph, and knows the step.

    A hook outlives its graph under Estimator, so it holds the names of tensors and never a tensor.
    """

    def __init__(self) -> None:
        self._graph: Callable[[], tf.Graph | None] = lambda: None
        self._global_step: str | None = None
        self._runs = 0

    def begin(self) -> None:
        graph = tf.get_default_graph()
        if graph is self._graph():
            return
        global_step = tf.train.get_global_step(graph)
        self._install(graph)
        self._global_step = None if global_step is None else readable_name(global_step)
        self._graph = weakref.ref(graph)

    @abc.abstractmethod
    def _install(self, graph: tf.Graph) -> None:
        """Builds the hook's ops."""

    def _step(self, session: tf.Session) -> int:
        """The global step, or without one the runs so far. Call it between runs."""
        return self._runs if self._global_step is None else int(session.run(self._global_step))


def readable_name(value: tf.Tensor | tf.Variable) -> str:
    """The name by which a session fetches `value`. A resource variable's own is its handle's."""
    return value.graph.as_graph_element(value).name


def directory(what: str, path: Any) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
        raise TypeError(f"{what} must be the path of a directory, not {path!r}.")
    return os.path.expanduser(os.fsdecode(path))


def summary_writer(output_dir: str) -> tf.summary.FileWriter:
    """The one that TensorFlow's hooks use too: TensorBoard follows one file in each directory."""
    rank = ranks.get_rank_id()
    folder = os.path.join(output_dir, f"rank-{rank}") if rank else output_dir
    return tf.summary.FileWriterCache.get(folder)

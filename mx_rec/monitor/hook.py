"""What the monitoring hooks share."""

from __future__ import annotations

import abc
import weakref
from typing import Any, Callable, Mapping

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.embedding.statistics import folder_of_rank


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


class PeriodicHook(MonitorHook):
    """Reports after every so many steps, and at the end."""

    def __init__(self, every_n_steps: int, output_dir: Any) -> None:
        super().__init__()
        self._interval = arguments.integer("every_n_steps", every_n_steps, 1)
        self._output_dir = (
            None if output_dir is None else arguments.directory("output_dir", output_dir)
        )
        self._writer: Any = None
        self._unreported_steps = 0

    def _install(self, graph: tf.Graph) -> None:
        if self._output_dir is not None:
            folder = folder_of_rank(self._output_dir)
            # The one that TensorFlow's hooks use too: TensorBoard follows one file in each directory.
            self._writer = tf.summary.FileWriterCache.get(folder)

    def end(self, session: tf.Session) -> None:
        if self._unreported_steps:
            self._report(session)
        if self._writer is not None:
            self._writer.flush()

    def _count_step(self, session: tf.Session) -> None:
        self._unreported_steps += 1
        if self._unreported_steps == self._interval:
            self._report(session)

    def _report(self, session: tf.Session) -> None:
        self._unreported_steps, step = 0, self._step(session)
        figures = self._log(session.graph, step)
        if self._writer is not None:
            values = [tf.Summary.Value(tag=tag, simple_value=v) for tag, v in figures.items()]
            self._writer.add_summary(tf.Summary(value=values), step)

    @abc.abstractmethod
    def _log(self, graph: tf.Graph, step: int) -> Mapping[str, float]:
        """Logs what happened since the last report. Gives the figures for TensorBoard, by tag."""


def readable_name(value: tf.Tensor | tf.Variable) -> str:
    """The name by which a session fetches `value`. A resource variable's own is its handle's."""
    return value.graph.as_graph_element(value).name

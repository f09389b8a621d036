"""The hook that logs the tables' figures, and writes them for TensorBoard."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import tf
from mx_rec.embedding.statistics import StatisticsReporter
from mx_rec.log import logger
from mx_rec.monitor.hook import PeriodicHook
from mx_rec.v1.model import graph_model


class StatisticsHook(PeriodicHook):
    """Logs a line for each table: its size, and its hit rates and counts since the last line.

    Args:
        every_n_steps: The steps between two reports. A session's end brings one more.
        output_dir: Where to write each figure of `table.stats()` and each tier's hit rate for
            TensorBoard, as `mx_rec/<table>/<figure>`. Ranks above 0 write to `rank-<n>` in it.

    Example:
        >>> table, loss, train = small_model()
        >>> hooks = [StatisticsHook(10, "logs"), GraphModifierHook()]
        >>> with tf.train.MonitoredSession(hooks=hooks) as session:
        ...     session.run(train)  # Step 1, table 'items': 3 keys; cache 3 ...
    """

    def __init__(self, every_n_steps: int = 100, output_dir: Any = None) -> None:
        super().__init__(every_n_steps, output_dir)
        self._reporter = StatisticsReporter()

    def _install(self, graph: tf.Graph) -> None:
        if not graph_model.of(graph).tables:
            logger.warning("StatisticsHook has nothing to report: this graph has no table.")
        super()._install(graph)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._reporter, self._unreported_steps = StatisticsReporter(), 0

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        self._runs += 1
        self._count_step(run_context.session)

    def _log(self, graph: tf.Graph, step: int) -> dict[str, float]:
        tables = graph_model.of(graph).tables
        return self._reporter.report(step, {name: table.stats() for name, table in tables.items()})

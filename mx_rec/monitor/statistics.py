"""The hook that logs the tables' figures, and writes them for TensorBoard."""

from __future__ import annotations

from typing import Any, Mapping

from mx_rec.compat import tf
from mx_rec.log import logger
from mx_rec.monitor.hook import PeriodicHook
from mx_rec.v1.model import graph_model

_TIERS = {"cache": "cache", "ddr": "DDR", "ssd": "SSD"}
_OUTCOMES = ("cache_hits", "ddr_hits", "ssd_hits", "admitted", "rejected")
_COUNTERS = ("steps", *_OUTCOMES, "swapped_out", "evicted", "skipped_updates")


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
        self._before: dict[str, dict[str, int]] = {}

    def _install(self, graph: tf.Graph) -> None:
        if not graph_model.of(graph).tables:
            logger.warning("StatisticsHook has nothing to report: this graph has no table.")
        super()._install(graph)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._before, self._unreported_steps = {}, 0

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        self._runs += 1
        self._count_step(run_context.session)

    def _log(self, graph: tf.Graph, step: int) -> dict[str, float]:
        figures = {}
        for name, table in graph_model.of(graph).tables.items():
            stats = table.stats()
            recent = _since(self._before.get(name, {}), stats)
            self._before[name] = stats
            rates = _hit_rates(recent)
            logger.info("Step %d, table '%s': %s", step, name, _described(stats, recent, rates))
            figures.update({f"mx_rec/{name}/{what}": v for what, v in {**stats, **rates}.items()})
        return figures


def _since(before: Mapping[str, int], stats: Mapping[str, int]) -> dict[str, int]:
    if any(stats.get(name, 0) < before.get(name, 0) for name in _COUNTERS):
        before = {}  # The table was initialized or restored meanwhile.
    return {name: stats.get(name, 0) - before.get(name, 0) for name in _COUNTERS}


def _hit_rates(counts: Mapping[str, int]) -> dict[str, float]:
    keys = sum(counts[name] for name in _OUTCOMES)
    return {f"{tier}_hit_rate": counts[f"{tier}_hits"] / keys for tier in _TIERS if keys}


def _described(
    stats: Mapping[str, int], recent: Mapping[str, int], rates: Mapping[str, float]
) -> str:
    parts = [f"{stats['keys']:,} keys"]
    for tier, label in _TIERS.items():
        if stats.get(f"{tier}_keys") or recent[f"{tier}_hits"]:
            size = stats.get(f"{tier}_bytes", 0) / 2**20
            hits = f", {rates[f'{tier}_hit_rate']:.1%} hits" if rates else ""
            parts.append(f"{label} {stats[f'{tier}_keys']:,} ({size:,.1f} MiB{hits})")
    if recent["steps"]:
        changes = ["admitted", "rejected", "swapped_out", "evicted"]
        changes += ["skipped_updates"] if recent["skipped_updates"] else []
        listed = ", ".join(f"{recent[name]:,} {name.replace('_', ' ')}" for name in changes)
        parts.append(f"in {recent['steps']:,} steps {listed}")
    return "; ".join(parts) + "."

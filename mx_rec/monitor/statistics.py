"""The hook that logs the tables' figures, and writes them for TensorBoard."""

from __future__ import annotations

from typing import Any, Mapping

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.log import logger
from mx_rec.monitor.hook import MonitorHook, directory, summary_writer
from mx_rec.v1 import graph_model

_TIERS = {"cache": "cache", "ddr": "DDR", "ssd": "SSD"}
_OUTCOMES = ("cache_hits", "ddr_hits", "ssd_hits", "admitted", "rejected")
_COUNTERS = ("steps", *_OUTCOMES, "swapped_out", "evicted", "skipped_updates")


class StatisticsHook(MonitorHook):
    """Logs a line for each table every `every_n_steps`. With `output_dir`, writes summaries too."""

    def __init__(self, every_n_steps: int = 100, output_dir: Any = None) -> None:
        super().__init__()
        self._interval = arguments.integer("every_n_steps", every_n_steps, 1)
        self._output_dir = None if output_dir is None else directory("output_dir", output_dir)
        self._writer: Any = None
        self._before: dict[str, dict[str, int]] = {}
        self._unreported_runs = 0

    def _install(self, graph: tf.Graph) -> None:
        if not graph_model.of(graph).tables:
            logger.warning("StatisticsHook has nothing to report: this graph has no table.")
        if self._output_dir is not None:
            self._writer = summary_writer(self._output_dir)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._before, self._unreported_runs = {}, 0

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        self._runs += 1
        self._unreported_runs += 1
        if self._unreported_runs == self._interval:
            self._report(run_context.session)

    def end(self, session: tf.Session) -> None:
        if self._unreported_runs:
            self._report(session)
        if self._writer is not None:
            self._writer.flush()

    def _report(self, session: tf.Session) -> None:
        self._unreported_runs = 0
        step, summary = self._step(session), tf.Summary()
        for name, table in graph_model.of(session.graph).tables.items():
            stats = table.stats()
            recent = _since(self._before.get(name, {}), stats)
            self._before[name] = stats
            rates = _hit_rates(recent)
            logger.info("Step %d, table '%s': %s", step, name, _described(stats, recent, rates))
            if self._writer is not None:
                for figure, value in {**stats, **rates}.items():
                    summary.value.add(tag=f"mx_rec/{name}/{figure}", simple_value=value)
        if self._writer is not None:
            self._writer.add_summary(summary, step)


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

"""The hook that times the stages of a step."""

from __future__ import annotations

import json
import time
from typing import Any

import numpy as np

from mx_rec.compat import tf
from mx_rec.config import arguments, settings
from mx_rec.distributed import ranks
from mx_rec.files import atomic_write, path_of
from mx_rec.log import logger
from mx_rec.monitor import profile
from mx_rec.monitor.hook import PeriodicHook
from mx_rec.monitor.timing_ops import TimingOps
from mx_rec.native import engine
from mx_rec.v1.model import graph_model

_STEPS_SUMMED_AT_ONCE = 64


class ProfilerHook(PeriodicHook):
    """Logs where a step's time goes, and names the bottleneck. List it before `GraphModifierHook`.

    Args:
        every_n_steps: The steps between two reports. A session's end brings one more.
        output_dir: Where to write summaries for TensorBoard, under `mx_rec_profile/`, and the
            Chrome trace `trace.rank-<n>.json`.
        skip_steps: How many of each session's first steps to leave out.
        trace_steps: How many steps the trace holds.

    Example:
        >>> (table, loss, train), hook = small_model(), ProfilerHook(skip_steps=0)
        >>> with tf.train.MonitoredSession(hooks=[hook, GraphModifierHook()]) as session:
        ...     session.run(train)
        >>> print(hook.profile().bottleneck_line())
        Bottleneck: ... of the step. ...
    """

    def __init__(
        self,
        every_n_steps: int = 100,
        output_dir: Any = None,
        *,
        skip_steps: int = 3,
        trace_steps: int = 50,
    ) -> None:
        super().__init__(every_n_steps, output_dir)
        self._skip_steps = arguments.integer("skip_steps", skip_steps, 0)
        self._trace_steps = arguments.integer("trace_steps", trace_steps, 0)
        self._reader: Any = None
        self._prepare_threads = 1
        self._whole, self._recent = profile.Totals(), profile.Totals()
        self._steps_to_skip = self._started = self._last_end = self._between = 0
        self._unsummed: list[tuple[np.ndarray, int, int]] = []  # A step's spans, start and end.
        self._traced: list[tuple[np.ndarray, int, int]] = []

    def profile(self) -> profile.Profile:
        """The `Profile` of all the steps so far, but for the skipped ones."""
        self._sum()
        return self._whole.profile(self._prepare_threads)

    def _install(self, graph: tf.Graph) -> None:
        self._prepare_threads = settings.current().prepare_threads
        inputs = graph_model.of(graph).inputs
        if inputs.probe is None and inputs.rewritten:
            logger.warning(
                "ProfilerHook came after the rewrite, so waiting for input will count as 'model'. "
                "List it before GraphModifierHook, or call its begin() before "
                "modify_graph_and_start_emb_cache."
            )
        if inputs.probe is None:  # Profilers share one, or each would count every batch twice.
            inputs.probe = TimingOps()
        if self._output_dir is not None:
            path_of(self._output_dir).mkdir(parents=True, exist_ok=True)
        super()._install(graph)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._reader = engine.SpanReader()
        self._steps_to_skip, self._last_end = self._skip_steps, 0

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._started = time.monotonic_ns()

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        step = (self._reader.take(), self._started, time.monotonic_ns())
        self._runs += 1
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return
        self._between += self._started - self._last_end if self._last_end else 0
        self._unsummed.append(step)
        if self._output_dir is not None and len(self._traced) < self._trace_steps:
            self._traced.append(step)
            if len(self._traced) == self._trace_steps:
                self._write_trace(self._output_dir)
        self._count_step(run_context.session)
        if len(self._unsummed) == _STEPS_SUMMED_AT_ONCE:
            self._sum()
        self._last_end = time.monotonic_ns()

    def end(self, session: tf.Session) -> None:
        self._reader = None
        super().end(session)
        if self._output_dir is not None and 0 < len(self._traced) < self._trace_steps:
            self._write_trace(self._output_dir)

    def _sum(self) -> None:
        if self._unsummed:
            spans, runs = _joined(self._unsummed)
            for totals in (self._whole, self._recent):
                totals.add(spans, runs, self._between)
            self._unsummed, self._between = [], 0

    def _log(self, graph: tf.Graph, step: int) -> dict[str, float]:
        self._sum()
        recent, self._recent = self._recent.profile(self._prepare_threads), profile.Totals()
        logger.info("Step %d: %s", step, recent)
        figures = {}
        for when, stages in (("in_step", recent.in_step), ("ahead", recent.ahead)):
            figures.update({f"{when}/{name}_ms": 1e3 * seconds for name, seconds in stages.items()})
        if recent.queue_depth is not None:
            figures["queue_depth"] = recent.queue_depth
        if recent.planned_late is not None:
            figures["planned_late"] = recent.planned_late
        return {f"mx_rec_profile/{name}": value for name, value in figures.items()}

    def _write_trace(self, folder: str) -> None:
        rank = ranks.get_rank_id()
        path = path_of(folder) / f"trace.rank-{rank}.json"
        with atomic_write(path) as file:
            file.write(json.dumps(profile.chrome_trace(*_joined(self._traced), rank)).encode())
        logger.info("Wrote a trace of %d steps to %s.", len(self._traced), path)


def _joined(steps: list[tuple[np.ndarray, int, int]]) -> tuple[np.ndarray, np.ndarray]:
    spans = np.concatenate([spans for spans, _, _ in steps])
    return spans, np.array([(start, end) for _, start, end in steps], np.int64)

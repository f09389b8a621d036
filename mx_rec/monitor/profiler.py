"""The hook that times the stages of a step."""

from __future__ import annotations

import json
import os
import time
from typing import Any

import numpy as np

from mx_rec.compat import tf
from mx_rec.config import arguments, settings
from mx_rec.distributed import ranks
from mx_rec.graph import probes
from mx_rec.log import logger
from mx_rec.monitor import profile
from mx_rec.monitor.hook import MonitorHook, directory, summary_writer
from mx_rec.monitor.marks import Marks
from mx_rec.native import engine
from mx_rec.v1 import graph_model

_STEPS_SUMMED_AT_ONCE = 64


class ProfilerHook(MonitorHook):
    """Logs where the time goes, and names the bottleneck. List it before `GraphModifierHook`.

    With `output_dir` it also writes a Chrome trace of `trace_steps` steps, and TensorBoard summaries.
    """

    def __init__(
        self,
        every_n_steps: int = 100,
        output_dir: Any = None,
        *,
        skip_steps: int = 3,
        trace_steps: int = 50,
    ) -> None:
        super().__init__()
        self._interval = arguments.integer("every_n_steps", every_n_steps, 1)
        self._output_dir = None if output_dir is None else directory("output_dir", output_dir)
        self._skip_steps = arguments.integer("skip_steps", skip_steps, 0)
        self._trace_steps = arguments.integer("trace_steps", trace_steps, 0)
        self._writer: Any = None
        self._reader: Any = None
        self._prepare_threads = 1
        self._whole, self._recent = profile.Totals(), profile.Totals()
        self._unreported_steps = self._steps_to_skip = 0
        self._started = self._last_end = self._between = 0
        self._unsummed: list[tuple[np.ndarray, int, int]] = []  # A step's spans, start and end.
        self._traced: list[tuple[np.ndarray, int, int]] = []

    def profile(self) -> profile.Profile:
        """Of all the steps so far."""
        self._sum()
        return self._whole.profile(self._prepare_threads)

    def _install(self, graph: tf.Graph) -> None:
        self._prepare_threads = settings.current().prepare_threads
        timed = graph_model.of(graph).attached(_Timed)
        if not timed.has_marks:
            timed.has_marks = probes.add(graph, Marks())
        if not timed.has_marks:
            logger.warning(
                "ProfilerHook came after the rewrite, so waiting for input will count as 'model'. "
                "List it before GraphModifierHook, or call its begin() before "
                "modify_graph_and_start_emb_cache."
            )
        if self._output_dir is not None:
            os.makedirs(self._output_dir, exist_ok=True)
            self._writer = summary_writer(self._output_dir)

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
        self._unreported_steps += 1
        if self._output_dir is not None and len(self._traced) < self._trace_steps:
            self._traced.append(step)
            if len(self._traced) == self._trace_steps:
                self._write_trace(self._output_dir)
        if self._unreported_steps == self._interval:
            self._report(run_context.session)
        elif len(self._unsummed) == _STEPS_SUMMED_AT_ONCE:
            self._sum()
        self._last_end = time.monotonic_ns()

    def end(self, session: tf.Session) -> None:
        self._reader = None
        if self._unreported_steps:
            self._report(session)
        if self._output_dir is not None:
            self._writer.flush()
            if 0 < len(self._traced) < self._trace_steps:
                self._write_trace(self._output_dir)

    def _sum(self) -> None:
        if self._unsummed:
            spans, runs = _joined(self._unsummed)
            for totals in (self._whole, self._recent):
                totals.add(spans, runs, self._between)
            self._unsummed, self._between = [], 0

    def _report(self, session: tf.Session) -> None:
        self._sum()
        recent, step = self._recent.profile(self._prepare_threads), self._step(session)
        self._recent, self._unreported_steps = profile.Totals(), 0
        logger.info("Step %d: %s", step, recent)
        if self._writer is None:
            return
        figures = {f"in_step/{name}_ms": 1e3 * seconds for name, seconds in recent.in_step.items()}
        figures.update(
            {f"ahead/{name}_ms": 1e3 * seconds for name, seconds in recent.ahead.items()}
        )
        if recent.queue_depth is not None:
            figures["queue_depth"] = recent.queue_depth
        summary = tf.Summary()
        for name, value in figures.items():
            summary.value.add(tag=f"mx_rec_profile/{name}", simple_value=value)
        self._writer.add_summary(summary, step)

    def _write_trace(self, folder: str) -> None:
        rank = ranks.get_rank_id()
        path = os.path.join(folder, f"trace.rank-{rank}.json")
        with open(path, "w") as file:
            json.dump(profile.chrome_trace(*_joined(self._traced), rank), file)
        logger.info("Wrote a trace of %d steps to %s.", len(self._traced), path)


class _Timed:
    """Profilers of one graph share its marks, or each would count every batch twice."""

    has_marks = False


def _joined(steps: list[tuple[np.ndarray, int, int]]) -> tuple[np.ndarray, np.ndarray]:
    spans = np.concatenate([spans for spans, _, _ in steps])
    return spans, np.array([(start, end) for _, start, end in steps], np.int64)

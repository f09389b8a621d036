"""From the engine's spans to the time of each stage, and the bottleneck."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from mx_rec.native import engine

STAGE, THREAD, START, END, DETAIL = range(5)  # The columns of an array of spans.
_CODES = {name: code for code, name in enumerate(engine.STAGE_NAMES)}

_ADVICE = {
    "read": "Speed up the dataset, with parallel reads and maps or a cache.",
    "cut": "Raise init's prepare_threads, or simplify the keys' preprocessing.",
    "prepare": "Raise init's prepare_threads, and see that the rewrite moves this lookup.",
    "wait": "Raise init's prefetch_batches, or give the pipeline more CPUs.",
    "planner": "If many steps are planned late, raise init's prefetch_batches. Otherwise raise "
    "device_vocabulary_size or, with an SSD tier, host_vocabulary_size.",
    "acquire": "It grows with a step's distinct keys. Tables acquire theirs in parallel.",
    "swap": "Raise device_vocabulary_size or, with an SSD tier, host_vocabulary_size.",
    "exchange": "Look for a slow rank or link, or choose another sync_mode.",
    "evaluate": "It grows with the keys that evaluation reads from the SSD tier.",
    "model": "That is TensorFlow's own work, and any input that the rewrite did not see.",
    "between": "That is the training loop's own code, and its hooks.",
    **dict.fromkeys(
        ("gather", "expand", "sum", "update"),
        "It grows with the keys and their dim. Raise init's engine_threads if cores are idle.",
    ),
}


@dataclass(frozen=True)
class Profile:
    """Where a step's time goes, on average. docs/monitoring.md#the-profiler lists the stages.

    Attributes:
        steps, step_seconds: How many steps were profiled, and the mean time of one.
        in_step, ahead: Each stage's seconds a step, in the step and ahead of it.
        queue_depth: The batches that were ready when a step asked. None with no rewritten pipeline.
        bottleneck: The longest stage or, if that is `wait`, the slowest ahead. None before any step.
        planned_late: The share of staged steps whose swap was not planned ahead. None with none.
    """

    steps: int
    step_seconds: float
    in_step: Mapping[str, float]
    ahead: Mapping[str, float]
    queue_depth: float | None
    bottleneck: str | None
    planned_late: float | None = None

    def bottleneck_line(self) -> str:
        """The bottleneck, its share of the step, and what to do about it."""
        if self.bottleneck is None:
            return "No step has been profiled."
        slowest = max(self.in_step, key=self.in_step.__getitem__)
        share = f"{self.in_step[slowest] / self.step_seconds:.0%} of the step"
        what = "It" if slowest == self.bottleneck else "Waiting for it"
        return f"Bottleneck: {self.bottleneck}. {what} takes {share}. {_ADVICE[self.bottleneck]}"

    def __str__(self) -> str:
        if self.bottleneck is None:
            return self.bottleneck_line()
        lines = [f"{self.steps} steps of {1e3 * self.step_seconds:.2f} ms"]
        for title, stages in (("in the step", self.in_step), ("ahead of it", self.ahead)):
            times = [f"{name} {1e3 * seconds:.2f}" for name, seconds in stages.items() if seconds]
            lines += [f"  {title} (ms): {', '.join(times)}"] if times else []
        if self.queue_depth is not None:
            lines.append(f"  batches ready: {self.queue_depth:.1f}")
        if self.planned_late is not None:
            lines.append(
                f"  waited for the planner: {1e3 * self.in_step['planner']:.2f} ms, with "
                f"{self.planned_late:.0%} of the swaps planned late"
            )
        return "\n".join([*lines, self.bottleneck_line()])


class Totals:
    """Nanoseconds, summed over steps."""

    def __init__(self) -> None:
        self._steps = self._wall = self._waits = self._depths = self._staged = self._late = 0
        self._in_step: collections.Counter[str] = collections.Counter()
        self._ahead: collections.Counter[str] = collections.Counter()

    def add(self, spans: np.ndarray, runs: np.ndarray, between: int) -> None:
        """`runs` are the start and end of each step, and `between` the time before them."""
        is_ahead = runs_ahead(spans)
        ahead, in_step = spans[is_ahead], _during(spans[~is_ahead], runs)
        running = int((runs[:, 1] - runs[:, 0]).sum())
        for name, code in _CODES.items():
            if name not in ("read", "cut", "plan"):
                self._in_step[name] += _covered(in_step[in_step[:, STAGE] == code])
        for name in ("read", "cut", "prepare", "plan"):
            of_stage = ahead[ahead[:, STAGE] == _CODES[name]]
            self._ahead[name] += int((of_stage[:, END] - of_stage[:, START]).sum())
        self._in_step["model"] += running - _covered(in_step)
        self._in_step["between"] += between
        depths = in_step[in_step[:, STAGE] == _CODES["wait"], DETAIL]
        self._waits += len(depths)
        self._depths += int(depths.sum())
        are_late = in_step[in_step[:, STAGE] == _CODES["planner"], DETAIL]
        self._staged += len(are_late)
        self._late += int(are_late.sum())
        self._steps += len(runs)
        self._wall += running + between

    def profile(self, prepare_threads: int) -> Profile:
        if not self._steps:
            return Profile(0, 0.0, {}, {}, None, None)
        unit = 1e9 * self._steps
        in_step = {name: total / unit for name, total in self._in_step.items()}
        ahead = {name: total / unit for name, total in self._ahead.items()}
        ahead["cut"] = max(ahead["cut"] - ahead["prepare"], 0.0)  # Its span holds prepare's.
        bottleneck = max(in_step, key=in_step.__getitem__)
        if bottleneck == "wait" and any(ahead[name] for name in ("read", "cut", "prepare")):
            shared = (ahead["cut"] + ahead["prepare"]) / prepare_threads
            slower_half = max(("cut", "prepare"), key=ahead.__getitem__)
            bottleneck = "read" if ahead["read"] >= shared else slower_half
        depth = self._depths / self._waits if self._waits else None
        late = self._late / self._staged if self._staged else None
        return Profile(self._steps, self._wall / unit, in_step, ahead, depth, bottleneck, late)


def runs_ahead(spans: np.ndarray) -> np.ndarray:
    """Which spans are the pipeline's or the planner's."""
    stages = spans[:, STAGE]
    is_prepared_ahead = (stages == _CODES["prepare"]) & (spans[:, DETAIL] == 1)
    return is_prepared_ahead | np.isin(stages, [_CODES[name] for name in ("read", "cut", "plan")])


def _during(spans: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """The spans that ended in a step, cut to it. The others belong to saves and other sessions."""
    run = runs[np.maximum(np.searchsorted(runs[:, 0], spans[:, END]) - 1, 0)]
    spans = spans.copy()
    spans[:, START] = np.maximum(spans[:, START], run[:, 0])
    return spans[(run[:, 0] <= spans[:, END]) & (spans[:, END] <= run[:, 1])]


def _covered(spans: np.ndarray) -> int:
    """The time in which any of them ran. Tables work side by side, so a sum would be too much."""
    if not len(spans):
        return 0
    spans = spans[np.argsort(spans[:, START])]
    reached = np.maximum.accumulate(spans[:, END])
    starts = np.maximum(spans[:, START], np.concatenate([spans[:1, START], reached[:-1]]))
    return int((reached - starts).sum())


def chrome_trace(spans: np.ndarray, runs: np.ndarray, rank: int) -> dict[str, Any]:
    """In the Trace Event format, which Perfetto and chrome://tracing open."""

    def event(name: str, thread: int, start: int, **fields: Any) -> dict[str, Any]:
        return {"name": name, "pid": rank, "tid": thread, "ts": start / 1e3, **fields}

    events = [
        event("process_name", 0, 0, ph="M", args={"name": f"mx_rec rank {rank}"}),
        event("thread_name", 0, 0, ph="M", args={"name": "steps"}),
    ]
    for start, end in runs.tolist():
        events.append(event("step", 0, start, ph="X", cat="step", dur=(end - start) / 1e3))
    for number, (span, is_ahead) in enumerate(zip(spans.tolist(), runs_ahead(spans))):
        code, thread, start, end, detail = span
        name, category = engine.STAGE_NAMES[code], "ahead" if is_ahead else "step"
        if name in ("read", "cut", "wait"):
            # These begin on one thread and end on another, so they have tracks of their own.
            for phase, time in (("b", start), ("e", end)):
                events.append(event(name, 0, time, ph=phase, cat=category, id=number))
        else:
            events.append(event(name, thread, start, ph="X", cat=category, dur=(end - start) / 1e3))
        if name == "wait":
            events.append(event("queue", 0, start, ph="C", args={"batches": detail}))
    return {"traceEvents": events, "otherData": {"format": "mx_rec trace", "version": 1}}

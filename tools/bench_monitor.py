"""What the monitoring hooks add to a DLRM step: python -m tools.bench_monitor

One graph and session train one model. Each step has the guard on or off, the statistics on or off,
and one of two identical copies of the update. A round runs all eight combinations in a random,
balanced order, so every step counts towards every figure and the machine's drift cancels. A cost is
the total time of the steps with the hook over that of the steps without, less 1. Nothing is trimmed,
so work that comes once in a hundred steps counts.

TensorFlow schedules identical copies a little differently. So the run has eight parts, each with
copies of its own, and the 95% interval comes from the spread between the parts.

`control` is the second copy of the update against the first. Its true cost is 0, or --control-ms.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import logging
import os
import tempfile
import time
from typing import Any, Callable, Dict, Sequence, Tuple

import numpy as np
from tqdm import tqdm

from examples.dlrm.model import dlrm
from mx_rec.compat import tf, walks
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.log import logger
from mx_rec.monitor import ProfilerHook, SilentFaultHook, StatisticsHook
from mx_rec.optimizers import adagrad
from tools import workload

Combination = Tuple[bool, ...]  # Two hooks and the control, each on or off.
Steps = Dict[Combination, Callable[[], Any]]

COMBINATIONS = list(itertools.product((False, True), repeat=3))
# In each half, each of the three is on twice and off twice.
HALVES = [[c for c in COMBINATIONS if sum(c) % 2 == parity] for parity in (0, 1)]
PARTS = 8
STUDENTS_T = 2.365  # For 95% and PARTS - 1 degrees of freedom.


class Model:
    """DLRM, as far as its gradients."""

    def __init__(self, keys: np.ndarray, dim: int, table_count: int) -> None:
        random = np.random.RandomState(0)
        numbers = random.normal(size=(*keys.shape[:2], 13)).astype(np.float32)
        labels = (numbers[..., 0] + random.normal(size=keys.shape[:2]) > 0).astype(np.float32)
        dataset = tf.data.Dataset.from_tensor_slices((numbers, keys, labels)).repeat()
        batch = tf.data.make_one_shot_iterator(dataset).get_next()
        start = tf.random_normal_initializer(stddev=0.01, seed=0)

        def lookup(ids: tf.Tensor) -> tf.Tensor:
            parts = []
            for i, own in enumerate(np.array_split(np.arange(keys.shape[2]), table_count)):
                rows = len(np.unique(keys[..., own]))
                table = create_table(tf.int64, dim, f"table_{i}", start, rows)
                parts.append(sparse_lookup(table, ids[:, own[0] : own[-1] + 1]))
            return tf.concat(parts, 1)

        loss = tf.losses.sigmoid_cross_entropy(batch[2], dlrm(batch[0], batch[1], lookup))
        self._dense, self._sparse = tf.train.AdamOptimizer(), adagrad.create_hash_optimizer(0.01)
        self._of_dense = self._dense.compute_gradients(loss)
        self._of_tables = self._sparse.compute_gradients(loss)

    def new_update(self) -> tf.Operation:
        """Copies share the gradients, the variables and the slots."""
        dense = self._dense.apply_gradients(self._of_dense, tf.train.get_or_create_global_step())
        return tf.group(dense, self._sparse.apply_gradients(self._of_tables))


class Switch(tf.train.SessionRunHook):
    """Shows `hook` only the runs in which it is on."""

    def __init__(self, hook: tf.train.SessionRunHook) -> None:
        self.is_on = True
        self._hook = hook

    def begin(self) -> None:
        self._hook.begin()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._hook.after_create_session(session, coord)

    def before_run(self, run_context: Any) -> Any:
        return self._hook.before_run(run_context) if self.is_on else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self.is_on:
            self._hook.after_run(run_context, run_values)

    def end(self, session: tf.Session) -> None:
        self._hook.end(session)


class WrittenStatistics(StatisticsHook):
    """Waits for its summaries, or the writer's thread would be charged to the next step."""

    def _report(self, session: tf.Session) -> None:
        super()._report(session)
        self._writer.flush()


def in_one_graph(
    make: Callable[[], Model], folder: str, stack: contextlib.ExitStack
) -> list[Steps]:
    """The guard and the statistics."""
    with tf.Graph().as_default():
        model = make()
        guard, statistics = (
            Switch(SilentFaultHook("stop")),
            Switch(WrittenStatistics(output_dir=folder)),
        )
        watched = [model.new_update() for _ in range(2 * PARTS)]
        guard.begin()  # It watches the updates that exist by now.
        plain = [model.new_update() for _ in range(2 * PARTS)]
        session = tf.train.MonitoredSession(hooks=[guard, statistics, GraphModifierHook()])
    stack.enter_context(session)
    if not all(map(runs_the_guard, watched)) or any(map(runs_the_guard, plain)):
        raise RuntimeError("The guard's ops must be in the watched updates, and in no other.")

    def step(part: int, has_guard: bool, has_statistics: bool, is_second: bool) -> None:
        guard.is_on, statistics.is_on = has_guard, has_statistics
        session.run((watched if has_guard else plain)[2 * part + is_second])

    return [{c: functools.partial(step, part, *c) for c in COMBINATIONS} for part in range(PARTS)]


def in_separate_graphs(make: Callable[[], Model], stack: contextlib.ExitStack) -> list[Steps]:
    """The profiler and idle checksums. They edit the pipeline and the model, so cannot be switched."""
    steps: Steps = {}
    for combination in COMBINATIONS:
        has_profiler, has_checksums, _ = combination
        hooks = [SilentFaultHook("stop", checksums=has_checksums), GraphModifierHook()]
        with tf.Graph().as_default():
            update = make().new_update()
            session = tf.train.MonitoredSession(hooks=[ProfilerHook()] * has_profiler + hooks)
        steps[combination] = functools.partial(stack.enter_context(session).run, update)
    return [steps] * PARTS


def runs_the_guard(update: tf.Operation) -> bool:
    return any(op.type == "MxRecWatchGradient" for op in walks.ancestors(update))


def measure(steps: Steps, seconds: float, control_seconds: float) -> np.ndarray:
    """[round, combination]: the seconds of each step."""
    for step in steps.values():  # The first run of an update compiles it.
        step()
    random = np.random.RandomState()
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while not rounds or time.monotonic() < deadline:
        times = {}
        for combination in [half[i] for half in HALVES for i in random.permutation(len(half))]:
            began = time.perf_counter()
            while combination[2] and time.perf_counter() - began < control_seconds:
                pass
            steps[combination]()
            times[combination] = time.perf_counter() - began
        rounds.append([times[combination] for combination in COMBINATIONS])
    return np.array(rounds)


def cost(parts: Sequence[np.ndarray], is_on: np.ndarray) -> dict[str, float]:
    on, off = (np.array([part[:, mask].mean() for part in parts]) for mask in (is_on, ~is_on))
    percents = 100 * (on / off - 1)
    margin = STUDENTS_T * percents.std(ddof=1) / np.sqrt(PARTS)
    figures = {"percent": percents.mean(), "margin": margin, "ms": 1e3 * (on - off).mean()}
    return {name: round(float(value), 2) for name, value in figures.items()}


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch-size", type=int, default=workload.SHAPE[0])
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--tables", type=int, default=26, choices=range(1, 27), metavar="1..26")
    parser.add_argument("--batches", type=int, default=11, help="distinct batches")
    parser.add_argument("--seconds", type=float, default=120, help="of timed steps")
    parser.add_argument("--control-ms", type=float, default=0, help="a known cost for the control")
    parser.add_argument(
        "--separate-graphs",
        action="store_true",
        help="time the profiler and idle checksums instead, with a graph for each combination. "
        "Identical graphs can differ in speed, and the interval does not allow for that",
    )
    return parser.parse_args()


def report(options: argparse.Namespace, names: Sequence[str], seconds: list[np.ndarray]) -> None:
    costs = {
        name: cost(seconds, is_on)
        for name, is_on in zip((*names, "control"), np.transpose(COMBINATIONS))
    }
    setting = {"hardware": workload.hardware(), "tensorflow": tf.VERSION, **vars(options)}
    whole = np.concatenate(seconds)
    results = {"steps": whole.size, "step_ms": round(1e3 * whole.mean(), 2), "cost": costs}
    print(json.dumps({**setting, **results}, indent=1), flush=True)


def main() -> None:
    options = parsed_options()
    keys = workload.batches(options.batches, (options.batch_size, workload.SHAPE[1]))
    make = functools.partial(Model, keys, options.dim, options.tables)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # The hooks' lines are part of their cost, so they are written, but out of sight.
        logger.handlers = [logging.FileHandler(os.path.join(folder, "log"))]
        if options.separate_graphs:
            names, parts = ("profiler", "idle_checksums"), in_separate_graphs(make, stack)
        else:
            names, parts = ("guard", "statistics"), in_one_graph(make, folder, stack)
        # Until every graph has met every key.
        for step in list(parts[0].values())[: None if options.separate_graphs else 1]:
            for _ in keys:
                step()
        seconds = [
            measure(steps, options.seconds / PARTS, options.control_ms / 1e3)
            for steps in tqdm(parts, unit="part", disable=None)
        ]
        # Before the sessions close: that can wait a minute for tf.data's autotuning thread.
        report(options, names, seconds)


if __name__ == "__main__":
    main()

"""What each monitoring hook adds to a DLRM step: python -m tools.bench_monitor

Every variant has its own graph and session, and they take turns on the same batches. `none_again` is
a second copy of the baseline, so its ratio shows the noise.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import statistics
import tempfile
import time
from typing import Callable

import numpy as np
from tqdm import trange

from examples.dlrm.model import dlrm
from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.log import logger
from mx_rec.monitor import ProfilerHook, SilentFaultHook, StatisticsHook
from mx_rec.optimizers import adagrad
from tools import workload

HOOKS: dict[str, Callable[[str], list]] = {
    "none": lambda folder: [],
    "none_again": lambda folder: [],
    "guard": lambda folder: [SilentFaultHook("stop")],
    "guard_with_idle_checksums": lambda folder: [SilentFaultHook("stop", checksums=True)],
    "statistics": lambda folder: [StatisticsHook(output_dir=folder)],
    "profiler": lambda folder: [ProfilerHook()],
}


def train_op(keys: np.ndarray, dim: int, table_count: int) -> tf.Operation:
    random = np.random.RandomState(0)
    numbers = random.normal(size=(*keys.shape[:2], 13)).astype(np.float32)
    labels = (numbers[..., 0] + random.normal(size=keys.shape[:2]) > 0).astype(np.float32)
    dataset = tf.data.Dataset.from_tensor_slices((numbers, keys, labels)).repeat()
    batch = tf.data.make_one_shot_iterator(dataset).get_next()
    fields = np.array_split(np.arange(keys.shape[2]), table_count)
    start = tf.random_normal_initializer(stddev=0.01, seed=0)

    def lookup(ids: tf.Tensor) -> tf.Tensor:
        parts = []
        for i, own in enumerate(fields):
            table = create_table(tf.int64, dim, f"table_{i}", start, len(np.unique(keys[..., own])))
            parts.append(sparse_lookup(table, ids[:, own[0] : own[-1] + 1]))
        return tf.concat(parts, 1)

    loss = tf.losses.sigmoid_cross_entropy(batch[2], dlrm(batch[0], batch[1], lookup))
    dense = tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
    return tf.group(dense, adagrad.create_hash_optimizer(0.01).minimize(loss))


def measure(options: argparse.Namespace) -> dict[str, list[float]]:
    """For each variant, the seconds of a step in each round."""
    keys = workload.batches(options.batches, (options.batch_size, workload.SHAPE[1]))
    seconds: dict[str, list[float]] = {name: [] for name in HOOKS}
    with contextlib.ExitStack() as stack:
        folder, runs = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for name, hooks in HOOKS.items():
            with tf.Graph().as_default():
                step = train_op(keys, options.dim, options.tables)
                session = tf.train.MonitoredSession(hooks=[*hooks(folder), GraphModifierHook()])
            runs[name] = stack.enter_context(session), step
            for _ in keys:
                session.run(step)
        random = np.random.RandomState(0)
        for _ in trange(options.rounds, disable=None):
            for name in random.permutation(list(runs)):
                session, step = runs[name]
                began = time.perf_counter()
                for _ in range(options.steps):
                    session.run(step)
                seconds[name].append((time.perf_counter() - began) / options.steps)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=workload.SHAPE[0])
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--tables", type=int, default=26, choices=range(1, 27), metavar="1..26")
    parser.add_argument("--batches", type=int, default=10, help="distinct batches")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--steps", type=int, default=5, help="in one variant's turn")
    options = parser.parse_args()
    logger.setLevel(logging.WARNING)
    seconds = measure(options)
    results = {
        name: {
            "step_ms": 1e3 * statistics.median(times),
            "ratio": workload.ratio(times, seconds["none"]),
            # The median hides what a hook does once in a hundred steps.
            "ratio_of_totals": sum(times) / sum(seconds["none"]),
        }
        for name, times in seconds.items()
    }
    setting = {"hardware": workload.hardware(), "tensorflow": tf.VERSION, **vars(options)}
    print(json.dumps({**setting, "results": results}, indent=1))


if __name__ == "__main__":
    main()

"""Trains for a long time with SSD, eviction, incremental saves and evaluation rounds.

It fails unless memory, threads, open files and disk use stay flat once the table has filled.
Run it as `python -m tools.soak`.
"""

from __future__ import annotations

import argparse
import gc
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Dict, Generator, Sequence

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.graph import GraphModifierHook
from mx_rec.optimizers import lazy_adam
from mx_rec.util.initialize import init
from tools import usage

Sample = Dict[str, float]
# How much the peak of the last third may pass that of the middle third: a factor, and a constant.
SLACK = {"memory MiB": (1.03, 8), "threads": (1, 2), "open files": (1.1, 2), "disk MiB": (1.15, 1)}


def sample(directory: Path) -> Sample:
    gc.collect()
    return {
        "memory MiB": usage.resident_bytes() / 2**20,
        "threads": len(os.listdir("/proc/self/task")),
        "open files": len(os.listdir("/proc/self/fd")),
        "disk MiB": usage.bytes_under(directory) / 2**20,
    }


def growth(samples: Sequence[Sample]) -> dict[str, tuple[float, float]]:
    """Each figure's peak in the middle third of the run, and in the last."""
    third = len(samples) // 3
    parts = samples[third : 2 * third], samples[2 * third :]
    return {
        name: (max(s[name] for s in parts[0]), max(s[name] for s in parts[1])) for name in SLACK
    }


def not_flat(samples: Sequence[Sample]) -> list[str]:
    return [
        f"{name} grew from {middle:.0f} to {last:.0f}"
        for name, (middle, last) in growth(samples).items()
        if last > middle * SLACK[name][0] + SLACK[name][1]
    ]


class Job:
    """Keys drift with time, so old ones are evicted as fast as new ones come."""

    def __init__(self, directory: Path, batch: int, steps: int) -> None:
        self.directory, self._batch, self._steps = directory, batch, steps
        self.step = 0

    def _rows(self, is_train: bool) -> tf.Tensor:
        def make_batch(step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            window = 2 * self._steps * self._batch
            draws = tf.random.stateless_uniform([self._batch], tf.stack([step, 1])) ** 3
            return step * (self._batch // 8) - tf.cast(draws * window, tf.int64), step

        dataset = tf.data.Dataset.range(self.step, 2**60).map(make_batch)
        keys, step = tf.data.make_one_shot_iterator(dataset).get_next()
        tf.add_to_collection(ASCEND_TIMESTAMP, step)
        initializer = tf.random_normal_initializer(seed=1)
        sizes = (2 * self._batch, 8 * self._batch, 2**30, str(self.directory / "ssd"))
        self.table = create_table(tf.int64, 16, "items", initializer, *sizes)
        config = {"access_threshold": 2, "eviction_threshold": 4 * self._steps}
        return sparse_lookup(self.table, keys, is_train=is_train, access_and_evict_config=config)

    def rounds(self, rounds_a_session: int) -> Generator[Sample, None, None]:
        """Trains, saves and evaluates without end, and restarts from its checkpoint now and then."""
        while True:
            with tf.Graph().as_default():
                loss = tf.nn.l2_loss(self._rows(is_train=True) - 1)
                table = self.table
                global_step = tf.train.get_or_create_global_step()
                train = lazy_adam.create_hash_optimizer(0.05).minimize(loss, global_step)
                session = tf.train.MonitoredTrainingSession(
                    checkpoint_dir=str(self.directory / "model"),
                    hooks=[GraphModifierHook(), EvictHook(True, evict_step_interval=self._steps)],
                    scaffold=tf.train.Scaffold(saver=_saver(self.directory / "model")),
                    save_checkpoint_steps=self._steps,
                    save_summaries_steps=None,
                    log_step_count_steps=None,
                )
            with session:
                for _ in range(rounds_a_session):
                    for _ in range(self._steps):
                        session.run(train)
                    self.step += self._steps
                    self._evaluate()
                    self.stats = table.stats()
                    yield sample(self.directory)

    def _evaluate(self) -> None:
        with tf.Graph().as_default():
            mean = tf.reduce_mean(self._rows(is_train=False))
            creator = tf.train.ChiefSessionCreator(checkpoint_dir=str(self.directory / "model"))
            with tf.train.MonitoredSession(creator, [GraphModifierHook()]) as session:
                if not np.isfinite(session.run(mean)) or self.table.size() == 0:
                    raise RuntimeError(f"The checkpoint of step {self.step} has lost its rows.")
        # Each session that saves leaves a copy of its graph for TensorBoard.
        for events in (self.directory / "model").glob("events.*"):
            events.unlink()


def _saver(directory: Path) -> tf.train.Saver:
    """One that goes on deleting the checkpoints of the sessions before it."""
    saver, state = tf.train.Saver(max_to_keep=2), tf.train.get_checkpoint_state(str(directory))
    saver.recover_last_checkpoints(state.all_model_checkpoint_paths if state else [])
    return saver


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--directory", help="where to put the SSD tier and the checkpoints")
    arguments = parser.parse_args()
    tf.logging.set_verbosity(tf.logging.ERROR)
    logging.getLogger("mx_rec").setLevel(logging.WARNING)
    tf.disable_eager_execution()
    init(incremental_saves=3)
    samples, end = [], time.monotonic() + 60 * arguments.minutes
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        job = Job(Path(directory), batch=8192, steps=100)
        rounds = job.rounds(rounds_a_session=12)
        for figures in rounds:
            samples.append(figures)
            shown = {
                **figures,
                **{name: job.stats[name] for name in ("keys", "ssd_keys", "evicted")},
            }
            print(
                f"step {job.step}:", ", ".join(f"{v:.0f} {k}" for k, v in shown.items()), flush=True
            )
            if time.monotonic() > end and len(samples) >= 3:
                break
        rounds.close()
    for name, (middle, last) in growth(samples).items():
        print(f"{name}: at most {middle:.0f} in the middle third, and {last:.0f} in the last")
    print("; ".join(not_flat(samples)) or f"Flat over {len(samples)} rounds.")
    return 1 if not_flat(samples) else 0


if __name__ == "__main__":
    sys.exit(main())

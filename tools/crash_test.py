"""Kills a training job with SIGKILL at random moments, and checks its latest checkpoint each time.

Each round resumes from the last round's checkpoint. A checkpoint is whole if the next job restores
it, with exactly the rows, optimizer slots and dense weights that its step number implies: those of a
formula, and bit for bit those of a job that is never killed, which runs at the end.
"""

from __future__ import annotations

import argparse
import functools
import glob
import hashlib
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np

from mx_rec import mode, runner
from mx_rec.backends import ascend
from mx_rec.compat import tf
from mx_rec.config.table import VALUE_DTYPES
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.log import logger
from mx_rec.optimizers import adagrad, rowwise_adagrad, rowwise_adam
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util.initialize import init

KEYS, BATCH, DIM, STEPS_PER_SAVE, KEPT = 20_000, 1000, 16, 3, 2
TIERS: dict[str, dict[str, Any]] = {
    "ddr": {"host_vocabulary_size": KEYS},
    "ssd": {"host_vocabulary_size": 2 * BATCH, "ssd_vocabulary_size": KEYS},
}
SWAPS: dict[str, dict[str, Any]] = {
    "host": {"backend": "cpu"},
    "process": {"device": "CPU:1", "swap": "staged"},
    "shared-memory": {"device": "CPU:1", "swap": "staged", "use_shm_swap": True},
    "card": {"backend": "ascend", "swap": "staged"},
}
OPTIMIZERS: dict[str, Callable[[], Any]] = {
    "adagrad": lambda: adagrad.create_hash_optimizer(1.0, initial_accumulator_value=1.0),
    "rowwise_adagrad": lambda: rowwise_adagrad.create_hash_optimizer(1.0, 1.0),
    "rowwise_adam": lambda: rowwise_adam.create_hash_optimizer(0.01),
}
RECORDS = [f"{dtype}-{optimizer}" for dtype in VALUE_DTYPES for optimizer in OPTIMIZERS]
USUAL_RECORDS = [
    "float32-adagrad",
    "bfloat16-rowwise_adagrad",
    "float16-rowwise_adam",
    "bfloat16-adagrad",
    "float32-rowwise_adagrad",
]
# A tier, the increments between full saves, and whether the Saver is sharded.
PLACEMENTS = [("ddr", 3, False), ("ssd", 3, True), ("ddr", 0, True)]
SAVING, TRAINING, CHECKED = b"s", b"t", b"c"


class Job:
    """Step s gives a gradient of 1 to the next BATCH keys, round and round."""

    def __init__(
        self, directory: str, records: str, swap: str, tier: str, increments: int, sharded: bool
    ) -> None:
        self.directory, self.log = directory, Path(directory, "restored.txt")
        self.dtype, self.optimizer = records.split("-")
        if swap == "card":
            os.environ[mode.EMULATE_VARIABLE] = "1"
            runner.activate()
        init(incremental_saves=increments, **SWAPS[swap])
        self.config = tf.ConfigProto(device_count={"CPU": 2})
        if swap == "card":
            self.config = ascend.session_config()
        with tf.Graph().as_default() as self.graph:
            tf.set_random_seed(1)  # Rounding derives from it.
            self.step = tf.train.get_or_create_global_step()
            self.keys, self.first = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int64, [])
            steps = tf.data.Dataset.range(self.first, 2**40)
            batches = steps.map(lambda step: (step * BATCH + np.arange(BATCH)) % KEYS)
            self.iterator = tf.data.make_initializable_iterator(batches)
            scratch = os.path.join(directory, "ssd")
            table = create_table(
                tf.int64,
                DIM,
                "t",
                tf.zeros_initializer(),
                BATCH,
                ssd_data_path=scratch,
                value_dtype=tf.as_dtype(self.dtype),
                **TIERS[tier],
            )
            loss = tf.reduce_sum(sparse_lookup(table, self.iterator.get_next()))
            optimizer = OPTIMIZERS[self.optimizer]()
            self.train_op = optimizer.minimize(loss, self.step, [table.variable])
            self.rows = sparse_lookup(table, self.keys, is_train=False)
            modify_graph_and_start_emb_cache()
            self.saver = tf.train.Saver(max_to_keep=KEPT, sharded=sharded)
            self.initializer = tf.global_variables_initializer()

    def resume(self) -> tf.Session:
        session = tf.Session(graph=self.graph, config=self.config)
        state = tf.train.get_checkpoint_state(self.directory)
        if state is None:
            session.run(self.initializer)
            return session
        self.saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        self.saver.restore(session, state.model_checkpoint_path)
        line = self.check(session, state.model_checkpoint_path)
        with self.log.open("a") as log:
            log.write(line + "\n")
        return session

    def check(self, session: tf.Session, prefix: str) -> str:
        """Gives the step, and a digest of all that the table has saved."""
        keys = np.arange(KEYS)
        steps, rows = session.run([self.step, self.rows], {self.keys: keys})
        np.testing.assert_equal(steps, int(prefix.rpartition("-")[2]))
        updates = (steps * BATCH - keys + KEYS - 1) // KEYS
        table = open_checkpoint(prefix).table("t")
        saved, found = table.index().lookup(keys)
        assert table.value_dtype == self.dtype and np.array_equal(found, updates > 0)
        assert np.array_equal(saved.rows, rows)
        if self.optimizer.endswith("adagrad"):
            (sums,) = saved.slots.values()
            assert (sums == ((1 + updates) * found)[:, None]).all()
            after = np.append(0, -np.cumsum((2.0 + np.arange(updates.max())) ** -0.5))
            assert self.dtype != "float32" or np.allclose(rows, after[updates, None], 1e-4, 0)
        digest = hashlib.sha256(repr((table.seed, table.counters, table.state)).encode())
        for values in (rows, *saved.slots.values()):
            digest.update(values.tobytes())
        return f"{steps} {digest.hexdigest()}"

    def replay(self) -> None:
        """Checks what the last kill left, and then every restore against one unbroken run."""
        self.resume().close()
        session, step = tf.Session(graph=self.graph, config=self.config), 0
        session.run(self.initializer)
        session.run(self.iterator.initializer, {self.first: 0})
        for line in self.log.read_text().splitlines():
            for _ in range(int(line.split()[0]) - step):
                session.run(self.train_op)
                step += 1
            prefix = os.path.join(self.directory, "unbroken", "model")
            prefix = self.saver.save(session, prefix, step, write_meta_graph=False)
            assert self.check(session, prefix) == line, f"Other bits were restored at step {step}."

    def run_forever(self, report: int) -> None:
        session = self.resume()
        os.write(report, CHECKED)
        step = session.run(self.step)
        session.run(self.iterator.initializer, {self.first: step})
        while True:
            os.write(report, TRAINING)
            for _ in range(STEPS_PER_SAVE):
                session.run(self.train_op)
                step += 1
            os.write(report, SAVING)
            prefix = os.path.join(self.directory, "model")
            self.saver.save(session, prefix, int(step), write_meta_graph=False)


def fork(work: Callable[[], None], seconds: int) -> int:
    """Gives the child's id. One that hangs ends after `seconds`.

    Forking spares each round the import of TensorFlow. The child builds the graph too: that can start
    TensorFlow's thread pools, as a sharded Saver does, and a child would wait for ever on the threads
    of its parent.
    """
    child = os.fork()
    if child != 0:
        return child
    try:
        signal.alarm(seconds)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def run_and_kill(make_job: Callable[[], Job], phases: int, fraction: float) -> bytes | None:
    """Kills the job about `fraction` of a cycle after `phases` phases, which are at least 4.

    Gives the phase that it was in, or None if it failed by itself.
    """
    reader, writer = os.pipe()
    child = fork(lambda: make_job().run_forever(writer), 300)
    os.close(writer)
    with os.fdopen(reader, "rb", buffering=0) as reports:
        try:
            seen, times = b"", []
            for _ in range(phases):
                seen += reports.read(1)
                times.append(time.monotonic())
            time.sleep(fraction * min(times[-1] - times[-3], 0.2))
        finally:
            os.kill(child, signal.SIGKILL)
            _, status = os.waitpid(child, 0)
        seen += reports.read()
    was_killed = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL
    return seen[-1:] if was_killed and len(seen) >= phases else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument(
        "--swaps", nargs="+", choices=SWAPS, default=["host"], help="all but host are staged"
    )
    parser.add_argument(
        "--records", nargs="+", choices=RECORDS, default=USUAL_RECORDS, help="they take turns"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="where to make a temporary directory")
    arguments = parser.parse_args()
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    logger.setLevel(logging.WARNING)
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory(dir=arguments.directory) as made:
        # Another backend may round otherwise, so each has checkpoints of its own.
        series = [
            (os.path.join(os.path.abspath(made), f"{records}-{swap}"), records, swap)
            for records, swap in itertools.product(arguments.records, arguments.swaps)
        ]
        series = list(dict.fromkeys(series))[: arguments.rounds]
        while_saving = orphans = 0
        for number, one in zip(range(arguments.rounds), itertools.cycle(series)):
            job = functools.partial(Job, *one, *chance.choice(PLACEMENTS))
            phase = run_and_kill(job, chance.randint(4, 9), chance.random())
            if phase is None:
                print(f"FAILED after {number} kills, on {one[1]}, with --seed {arguments.seed}.")
                return 1
            while_saving += phase == SAVING
            if number % 20 == 19:
                print(f"{number + 1} kills", flush=True)
        for one in series:
            folders = glob.glob(os.path.join(glob.escape(one[0]), "*.sparse"))
            left = sum(not os.path.exists(path[: -len("sparse")] + "index") for path in folders)
            orphans = max(orphans, left)
            child = fork(lambda: Job(*one, "ddr", 0, False).replay(), 300 + arguments.rounds)  # noqa: B023
            if os.waitpid(child, 0)[1] != 0:
                print(
                    f"FAILED against the unbroken run, on {one[1]}, with --seed {arguments.seed}."
                )
                return 1
    print(
        f"The latest checkpoint was whole after {arguments.rounds} of {arguments.rounds} rounds. "
        f"{while_saving} kills came during a save. Folders with no checkpoint, at most: {orphans}."
    )
    return int(orphans > 2)


if __name__ == "__main__":
    sys.exit(main())

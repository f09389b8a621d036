"""Kills a training job with SIGKILL at random moments, and checks its latest checkpoint each time.

Each round resumes from the last round's checkpoint. A checkpoint is whole if the next job restores
it, with exactly the rows, optimizer slots and dense weights that its step number implies.
"""

from __future__ import annotations

import argparse
import functools
import glob
import logging
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from typing import Any, Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np

from mx_rec import mode, runner
from mx_rec.backends import ascend
from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.log import logger
from mx_rec.optimizers import adagrad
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
SAVING, TRAINING, CHECKED = b"s", b"t", b"c"


class Job:
    """Step s gives a gradient of 1 to the next BATCH keys, round and round."""

    def __init__(
        self, directory: str, swap: str, tier: str, increments: int, sharded: bool
    ) -> None:
        self.directory = directory
        if swap == "card":
            os.environ[mode.EMULATE_VARIABLE] = "1"
            runner.activate()
        init(incremental_saves=increments, **SWAPS[swap])
        self.config = tf.ConfigProto(device_count={"CPU": 2})
        if swap == "card":
            self.config = ascend.session_config()
        with tf.Graph().as_default() as self.graph:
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
                **TIERS[tier],
            )
            loss = tf.reduce_sum(sparse_lookup(table, self.iterator.get_next()))
            optimizer = adagrad.create_hash_optimizer(1.0, initial_accumulator_value=1.0)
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
        self.check(session, state.model_checkpoint_path)
        return session

    def check(self, session: tf.Session, prefix: str) -> None:
        steps = session.run(self.step)
        np.testing.assert_equal(steps, int(prefix.rpartition("-")[2]))
        keys = np.arange(KEYS)
        updates = (steps * BATCH - keys + KEYS - 1) // KEYS
        after = np.append(0, -np.cumsum((2.0 + np.arange(updates.max())) ** -0.5))
        rows = session.run(self.rows, {self.keys: keys})
        np.testing.assert_allclose(rows, np.tile(after[updates, None], DIM), rtol=1e-4)
        saved, found = open_checkpoint(prefix).table("t").index().lookup(keys)
        np.testing.assert_array_equal(found, updates > 0)
        sums = saved.slots["Adagrad_accumulator"]
        np.testing.assert_array_equal(sums, np.tile(((1 + updates) * found)[:, None], DIM))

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


def run_and_kill(make_job: Callable[[], Job], phases: int, fraction: float) -> bytes | None:
    """Kills the job about `fraction` of a cycle after `phases` phases, which are at least 4.

    Gives the phase that it was in, or None if it failed by itself. Forking spares each round the
    import of TensorFlow. The child builds the graph too: that can start TensorFlow's thread pools, as
    a sharded Saver does, and a child would wait for ever on the threads of its parent.
    """
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(reader)
            signal.alarm(300)  # A job that hangs fails its round.
            make_job().run_forever(writer)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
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
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="where to make a temporary directory")
    arguments = parser.parse_args()
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    logger.setLevel(logging.WARNING)
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory(dir=arguments.directory) as made:
        directory = os.path.abspath(made)
        jobs = [
            functools.partial(Job, directory, swap, *kind)
            for swap in arguments.swaps
            for kind in [("ddr", 3, False), ("ssd", 3, True), ("ddr", 0, True)]
        ]
        while_saving = 0
        # The last job is there to check what the one before it left.
        for number in range(arguments.rounds + 1):
            phase = run_and_kill(chance.choice(jobs), chance.randint(4, 9), chance.random())
            if phase is None:
                print(f"FAILED after {number} kills, with --seed {arguments.seed}.")
                return 1
            while_saving += phase == SAVING and number < arguments.rounds
            if number % 20 == 19:
                print(f"{number + 1} kills", flush=True)
        folders = glob.glob(os.path.join(glob.escape(directory), "*.sparse"))
        orphans = sum(not os.path.exists(path[: -len("sparse")] + "index") for path in folders)
    print(
        f"The latest checkpoint was whole after {arguments.rounds} of {arguments.rounds} rounds. "
        f"{while_saving} kills came during a save. Folders with no checkpoint at the end: {orphans}."
    )
    return int(orphans > 2)


if __name__ == "__main__":
    sys.exit(main())

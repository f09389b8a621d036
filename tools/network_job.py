"""One rank of the job that `tools.network_test` runs. It trains and saves, twice.

Its arguments are a directory, the moment at which the link will be cut or "never", the sync mode, and
the timeout. The directory gets the checkpoints, and each rank's process id, log and bytes sent.
"""

from __future__ import annotations

import atexit
import fcntl
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from tools import workload

STEPS_PER_SAVE, SHAPE, UNIVERSE, DIM = 5, (512, 26), 100_000, 16
MOMENTS = ("exchange", "save", "idle", "exit", "finalize")


def main(directory: Path, moment: str, mode: str, timeout: float) -> None:
    from mx_rec.distributed.ranks import get_rank_id, get_rank_size

    rank, last = get_rank_id(), get_rank_size() - 1
    # The launcher's own connection is cut too, and a rank's output with it.
    os.dup2(os.open(directory / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    alive = os.open(directory / f"{rank}.pid", os.O_WRONLY | os.O_CREAT)
    fcntl.flock(alive, fcntl.LOCK_EX)  # Until the process ends.
    os.write(alive, b"%d" % os.getpid())

    def reach(name: str, waits: bool = True) -> None:
        if name == moment:
            (directory / f"{rank}.ready").touch()
            while waits and not (directory / "cut").exists():
                time.sleep(0.01)

    atexit.register(reach, "finalize")  # It runs after mx_rec's, and before MPI's.
    from mx_rec import distributed
    from mx_rec.compat import tf
    from mx_rec.core.asc.manager import start_asc_pipeline
    from mx_rec.core.embedding import create_table, sparse_lookup
    from mx_rec.native import engine
    from mx_rec.optimizers.adagrad import create_hash_optimizer
    from mx_rec.util.initialize import init

    tf.logging.set_verbosity(tf.logging.ERROR)
    tf.disable_eager_execution()
    init(backend="cpu", sync_mode=mode)
    keys = tf.placeholder(tf.int64, SHAPE)
    table = create_table(tf.int64, DIM, "items", tf.random_normal_initializer(seed=1), UNIVERSE)
    step = create_hash_optimizer(0.1).minimize(tf.nn.l2_loss(sparse_lookup(table, keys) - 1))
    saver = tf.train.Saver()
    start_asc_pipeline()
    batches = workload.batches(2 * STEPS_PER_SAVE, SHAPE, UNIVERSE, seed=rank)

    def train_and_save(first: int) -> None:
        for batch in batches[first : first + STEPS_PER_SAVE]:
            session.run(step, {keys: batch})
        if first and rank != last:
            reach("save", waits=False)
        if rank == 0:
            path = str(directory / "model")
            saver.save(session, path, first + STEPS_PER_SAVE, write_meta_graph=False)
        distributed.barrier()

    def write_shard(*arguments: Any, write: Any = engine.write_shard) -> bytes:
        reach("save")
        return write(*arguments)

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        train_and_save(0)
        init(backend="cpu", sync_mode=mode, peer_timeout_seconds=timeout)
        if rank == last:
            engine.write_shard = write_shard
        reach("idle")
        reach("exchange", waits=False)
        train_and_save(STEPS_PER_SAVE)
    (directory / f"{rank}.sent").write_text(str(distributed.traffic()["bytes_sent"]))
    reach("exit")


def saved(directory: Path) -> dict[int, bytes]:
    """By step, all the keys, rows and slots of each checkpoint that the job has committed."""
    from mx_rec.compat import tf
    from mx_rec.saver.checkpoint import open_checkpoint

    contents = {}
    for prefix in tf.train.get_checkpoint_state(str(directory)).all_model_checkpoint_paths:
        table = open_checkpoint(prefix).table("items")
        found = table.index().lookup(workload.scramble(np.arange(1, UNIVERSE + 1)))[0]
        columns = [np.int64(table.size), found.rows, *found.slots.values()]
        contents[int(prefix.rpartition("-")[2])] = b"".join(each.tobytes() for each in columns)
    return contents


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4]))

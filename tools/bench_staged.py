"""Times a step with a tenth of the keys cached against one with all cached, staged and in the step.

The keys are the standard benchmark's. A second CPU device plays the accelerator, and a fixed wait
between the lookup and its gradient plays the dense model, which leaves the CPU to the planner.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import time

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.log import logger
from mx_rec.optimizers import adagrad
from mx_rec.util.initialize import init
from tools import workload

DIM = 16


class Trainer:
    def __init__(self, keys: np.ndarray, swap: str, sizes: dict, wait_seconds: float) -> None:
        def wait(number: np.ndarray) -> np.float32:
            time.sleep(wait_seconds)
            return np.float32(1)

        init(backend="gpu", device="CPU:1", swap=swap)
        self._keys = keys
        with tf.Graph().as_default():
            self._fed = tf.placeholder(tf.int64, keys.shape)
            dataset = tf.data.Dataset.from_tensor_slices(self._fed)
            self._iterator = tf.data.make_initializable_iterator(dataset)
            start = tf.random_normal_initializer(stddev=0.01, seed=0)
            self.table = create_table(tf.int64, DIM, "t", start, **sizes)
            rows = sparse_lookup(self.table, self._iterator.get_next())
            scale = tf.numpy_function(wait, [tf.stop_gradient(rows[0, 0, 0])], tf.float32)
            loss = tf.reduce_sum(rows) * tf.stop_gradient(tf.reshape(scale, []))
            train = adagrad.create_hash_optimizer(0.01).minimize(loss)
            self._sample = sparse_lookup(self.table, keys[0, :64], is_train=False)
            modify_graph_and_start_emb_cache()
            self._session = tf.Session(config=tf.ConfigProto(device_count={"CPU": 2}))
            self._session.run(tf.global_variables_initializer())
            self._step = self._session.make_callable(train)

    def milliseconds(self) -> float:
        """The mean step of one pass, which starts with an empty pipeline."""
        self._session.run(self._iterator.initializer, {self._fed: self._keys})
        start = time.perf_counter()
        for _ in self._keys:
            self._step()
        return 1000 * (time.perf_counter() - start) / len(self._keys)

    def finish(self) -> bytes:
        """Closes the session, and gives the bits of some rows."""
        with self._session:
            return self._session.run(self._sample).tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait-ms", type=float, default=20, help="the device's time for the model")
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", help="where to put the SSD tier")
    options = parser.parse_args()
    tf.disable_eager_execution()
    logger.setLevel(logging.WARNING)
    keys = workload.batches(options.batches)
    total = len(np.unique(keys))
    tenth = {"device_vocabulary_size": max(total // 10, max(len(np.unique(k)) for k in keys))}
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        tiers = {
            "all cached": {"device_vocabulary_size": total},
            "DDR": {**tenth, "host_vocabulary_size": total},
            "SSD": {
                **tenth,
                "host_vocabulary_size": total // 10,
                "ssd_vocabulary_size": total,
                "ssd_data_path": directory,
            },
        }
        trainers = {
            (swap, tier): Trainer(keys, swap, sizes, options.wait_ms / 1000)
            for swap in ("staged", "in_step")
            for tier, sizes in tiers.items()
        }
        rounds = [
            {case: trainer.milliseconds() for case, trainer in trainers.items()}
            for _ in range(1 + options.rounds)
        ][1:]
        print(f"{total} keys, a wait of {options.wait_ms:g} ms, {workload.hardware()}")
        for (swap, tier), trainer in trainers.items():
            own, cached = ([each[swap, name] for each in rounds] for name in (tier, "all cached"))
            ratio, stats = workload.ratio(own, cached), trainer.table.stats()
            misses = [stats[name] // stats["steps"] for name in ("ddr_hits", "ssd_hits")]
            print(
                f"{swap:8} {tier:10} {statistics.median(own):6.1f} ms  {ratio['median']:.2f}x "
                f"({ratio['low']:.2f} to {ratio['high']:.2f})  from DDR and SSD a step: {misses}"
            )
        if len({trainer.finish() for trainer in trainers.values()}) != 1:
            raise SystemExit("The cases did not train to the same bits.")


if __name__ == "__main__":
    main()

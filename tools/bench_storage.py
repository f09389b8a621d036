"""Measures the DDR and SSD tiers: memory, file sizes, misses, saving and restoring.

Run it as `python -m tools.bench_storage`. It needs disk space for four times the table.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers import adagrad
from mx_rec.util.initialize import init
from tools import disk_rates, usage, workload

MB = 1e6
FIELDS = 2  # The row, and Adagrad's accumulator.
STEPS_OF_MISSES = 60


@dataclass(frozen=True)
class Figure:
    name: str
    value: float

    def line(self) -> str:
        value = f"{self.value:,.0f}" if self.value >= 1000 else f"{self.value:.3g}"
        return f"{self.name:<64}{value:>12}"


class Trainer:
    """One table in a graph of its own, trained through the rewritten pipeline."""

    def __init__(
        self,
        dim: int,
        keys: int,
        make_optimizer: Callable[[], Any] = lambda: adagrad.create_hash_optimizer(0.1),
        **options: Any,
    ) -> None:
        self.keys, self.batch, self.record_bytes = keys, _batch_for(keys), 4 * dim * FIELDS
        self._batches: Iterable[np.ndarray] = ()
        self.graph = tf.Graph()
        with self.graph.as_default():
            initializer = tf.random_normal_initializer(seed=1)
            self.table = create_table(tf.int64, dim, "items", initializer, **options)
            dataset = tf.data.Dataset.from_generator(lambda: self._batches, tf.int64, [None])
            self._iterator = tf.data.make_initializable_iterator(dataset)
            loss = tf.nn.l2_loss(sparse_lookup(self.table, self._iterator.get_next()))
            self._step = make_optimizer().minimize(loss, var_list=[self.table.variable])
            sample = np.arange(0, keys, keys // 1000, dtype=np.int64)
            self.sample = sparse_lookup(self.table, sample, is_train=False)
            self.saver = tf.train.Saver()
            report = modify_graph_and_start_emb_cache()
            if not any(lookup.is_prepared_ahead for lookup in report.lookups):
                raise RuntimeError(f"Nothing would be read ahead: {report}")
            self.session = tf.Session()
            self.session.run(tf.global_variables_initializer())

    def train(self, batches: Iterable[np.ndarray], after_step: Callable[[], Any] = int) -> None:
        self._batches = batches
        self.session.run(self._iterator.initializer)
        try:
            while True:
                self.session.run(self._step)
                after_step()
        except tf.errors.OutOfRangeError:
            pass

    def in_order(self, start: int, stop: int, stride: int = 1) -> Iterator[np.ndarray]:
        for first in range(start, stop, self.batch * stride):
            yield np.arange(first, min(first + self.batch * stride, stop), stride)

    def at_random(self, count: int, seed: int) -> Iterator[np.ndarray]:
        random = np.random.RandomState(seed)
        for first in range(0, count, self.batch):
            yield random.randint(self.keys, size=min(self.batch, count - first))

    def bytes_beyond_records(self) -> int:
        """The process's resident memory, less the rows and slots that are in RAM."""
        stats = self.table.stats()
        return (
            usage.resident_bytes() - (stats["cache_keys"] + stats["ddr_keys"]) * self.record_bytes
        )

    def fill(self) -> float:
        """Adds every key. Gives the RAM that a key takes once the fixed buffers are in place."""
        self.train(self.in_order(0, self.keys // 4))
        before = self.bytes_beyond_records()
        self.train(self.in_order(self.keys // 4, self.keys))
        return (self.bytes_beyond_records() - before) / (self.keys - self.keys // 4)


def _batch_for(keys: int) -> int:
    return min(20_000, keys // 200)


def _drop_from_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_from_disk() -> int:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"])


def ddr_memory(keys: int) -> Iterator[Figure]:
    trainer = Trainer(16, keys, device_vocabulary_size=keys // 10, host_vocabulary_size=keys)
    with trainer.session:
        yield Figure("DDR, dim 16: RAM bytes a key beyond rows and slots", trainer.fill())


def misses(trainer: Trainer, disk: dict[str, float]) -> Iterator[Figure]:
    trainer.train(trainer.at_random(5 * trainer.batch, seed=1))
    before, read_before = trainer.table.stats(), _bytes_from_disk()
    batches = trainer.at_random(STEPS_OF_MISSES * trainer.batch, seed=2)
    seconds = workload.seconds(trainer.train, batches)
    change = {name: value - before[name] for name, value in trainer.table.stats().items()}
    served = change["ssd_hits"]
    yield Figure("Misses a second, in whole training steps", served / seconds)
    yield Figure("  against the disk's random reads", served / seconds / disk["random"])
    yield Figure("  reads for each miss", change["ssd_reads"] / served)
    yield Figure("  bytes from the disk for each miss", (_bytes_from_disk() - read_before) / served)
    yield Figure("  share that was read ahead", change["ssd_read_ahead_hits"] / served)


def file_sizes(trainer: Trainer, directory: Path) -> Iterator[Figure]:
    ratios = []

    def note() -> None:
        live = trainer.table.stats()["ssd_keys"] * trainer.record_bytes
        ratios.append(usage.bytes_under(directory) / live)

    # Every second key leaves every segment half dead, so that none can just be dropped.
    trainer.train(trainer.in_order(0, trainer.keys, stride=2), note)
    yield Figure("SSD files against their live rows and slots, at most", max(ratios))
    yield Figure("  records that compaction moved", trainer.table.stats()["ssd_compacted"])


def checkpoints(trainer: Trainer, directory: Path, disk: dict[str, float]) -> Iterator[Figure]:
    def save(step: int) -> str:
        prefix = str(directory / "model")
        return str(trainer.saver.save(trainer.session, prefix, step, write_meta_graph=False))

    directory.mkdir()
    seconds = workload.seconds(save, 1)
    full = usage.bytes_under(directory)
    yield Figure("Save, MB/s", full / seconds / MB)
    yield Figure("  against the disk's sequential writes", full / seconds / disk["write"])
    yield Figure("  against its copying", full / seconds / disk["copy"])

    trainer.train(trainer.at_random(trainer.keys // 100, seed=3))
    latest = save(2)
    increment = usage.bytes_under(directory) - full
    yield Figure("Incremental save after 1% changed, against a full one", increment / full)

    expected = trainer.session.run(trainer.sample)
    trainer.session.close()
    _drop_from_page_cache(directory)
    with tf.Session(graph=trainer.graph) as session:
        rate = (full + increment) / workload.seconds(trainer.saver.restore, session, latest)
        np.testing.assert_array_equal(session.run(trainer.sample), expected)
        np.testing.assert_equal(trainer.table.size(), trainer.keys)
    yield Figure("Restore, MB/s", rate / MB)
    # Nine tenths of what it reads must be written again, so the slower direction is its limit.
    limit = min(disk["read"], disk["write"])
    yield Figure("  against the slower of the disk's reads and writes", rate / limit)
    yield Figure("  against its reads", rate / disk["read"])
    yield Figure("  against its copying", rate / disk["copy"])


def figures(table_bytes: int, dim: int, directory: Path) -> Iterator[Figure]:
    keys = table_bytes // (4 * dim * FIELDS)
    yield from ddr_memory(keys)

    disk = disk_rates.measure(str(directory), table_bytes // 4, min(keys // 10, 200_000))
    labels = {"write": "sequential writes", "read": "sequential reads", "copy": "copying"}
    for name, what in labels.items():
        yield Figure(f"Disk: {what}, MB/s", disk[name] / MB)
    yield Figure("Disk: random 4 KiB reads a second, many in flight", disk["random"])

    init(incremental_saves=1)
    cache = max(keys // 100, _batch_for(keys))
    trainer = Trainer(
        dim,
        keys,
        device_vocabulary_size=cache,
        host_vocabulary_size=keys // 10 - cache,
        ssd_vocabulary_size=keys,
        ssd_data_path=directory / "ssd",
    )
    start = trainer.bytes_beyond_records()
    yield Figure(f"SSD, dim {dim}, a tenth in RAM: MB of rows and slots", table_bytes / MB)
    yield Figure("RAM bytes a key beyond the tiers and fixed buffers", trainer.fill())
    yield from misses(trainer, disk)
    yield from file_sizes(trainer, directory / "ssd")
    taken = trainer.bytes_beyond_records() - start
    yield Figure("RAM bytes a key with every buffer, TensorFlow's included", taken / keys)
    yield from checkpoints(trainer, directory / "checkpoints", disk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8.2, help="the table's rows and slots")
    parser.add_argument("--small", action="store_true", help="a 50 MB table, to see that it runs")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--directory", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    table_bytes = int(1e9 * (0.05 if arguments.small else arguments.gigabytes))
    if arguments.dim < 1 or table_bytes < 10_000 * 4 * arguments.dim * FIELDS:
        parser.error("--gigabytes and --dim must give a table of 10,000 keys or more")
    if not arguments.directory.is_dir():
        parser.error(f"{arguments.directory} is not a directory")

    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    results = []
    with tempfile.TemporaryDirectory(prefix="bench_storage-", dir=arguments.directory) as directory:
        for figure in figures(table_bytes, arguments.dim, Path(directory).resolve()):
            print(figure.line(), flush=True)
            results.append(asdict(figure))
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "figures": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()

"""The cases of the standard benchmark. Each yields comparisons from interleaved rounds."""

from __future__ import annotations

import gc
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from examples.dlrm.model import dlrm
from mx_rec.compat import tf
from mx_rec.config.table import TableConfig
from mx_rec.core.embedding import sparse_lookup
from mx_rec.native import engine
from tools import contenders, keras_contenders, workload
from tools.contenders import Dense, Embedding, Model, Ours, Tfra, Trainer

ROOT = Path(__file__).resolve().parents[1]
Makers = Mapping[str, Callable[[], Trainer]]
Times = Mapping[str, list]


@dataclass(frozen=True)
class Comparison:
    """Seconds a step in each round. The ratio is `other` over `ours`, or with `is_cost` the reverse."""

    case: str
    against: str
    ours: list[float]
    other: list[float]
    is_cost: bool = False


class Cases:
    def __init__(self, keys: np.ndarray, rounds: int) -> None:
        self._keys, self._rounds = keys, rounds
        self._distinct = np.unique(keys).size

    def dim16(self) -> Iterator[Comparison]:
        """Adagrad: first pass, warm, a tenth cached, and 26 lookups."""
        few = max(self._distinct // 10, self._keys[0].size)
        size, standard = self._distinct + 1, self._standard(16, "adagrad")
        # Those that are compared take their turns close together.
        makers = {
            "lookups": self._maker(lambda: Ours(16, size), _by_column(16)),
            "ours": standard["ours"],
            "tables": self._maker(
                lambda: Ours(16, self._keys[..., 0].size // 2 + 4097, tables=26), _by_column(16)
            ),
            "presized": self._maker(lambda: Ours(16, size, preallocate=True), _weighted_sum(16)),
            "tfra": standard["tfra"],
            "ddr": self._maker(lambda: Ours(16, few, size), _weighted_sum(16)),
            "dense": standard["dense"],
        }
        first: dict[str, list[float]] = {name: [] for name in makers}
        warm: dict[str, list[float]] = {name: [] for name in makers}
        for turn in range(self._rounds):
            trainers = self._started(makers, self._keys)
            for times in (first, warm):
                for name, trainer in trainers.items():
                    times[name].append(trainer.run(self._keys).mean())
            for name in ("ours", "presized", "ddr", "lookups") if turn == 0 else ():
                _check_rows(trainers[name], self._keys, 2, "adagrad")
            del trainers
        yield from _against_peers("dim 16, Adagrad, warm", warm, "ours")
        yield from _against_peers("first pass, preallocated", first, "presized")
        yield from _against_peers("first pass, RAM taken as it fills", first, "ours")
        yield from _against_peers("dim 16, DDR, a tenth cached", warm, "ddr")
        for name, case in (("lookups", "one table, 26 lookups"), ("tables", "26 tables")):
            yield Comparison(case, "one lookup", warm[name], warm["ours"], is_cost=True)

    def adam(self) -> Iterator[Comparison]:
        times = self._warm(self._standard(16, "adam"), self._keys, check="adam")
        yield from _against_peers("dim 16, LazyAdam, warm", times, "ours")

    def dim64(self) -> Iterator[Comparison]:
        times = self._warm(self._standard(64, "adagrad"), self._keys, check="adagrad")
        yield from _against_peers("dim 64, Adagrad, warm", times, "ours")

    def pooled(self) -> Iterator[Comparison]:
        keys = workload.batches(len(self._keys) // 2, (4096, 50))
        indices = np.argwhere(np.ones(keys.shape[1:]))

        def model(embedding: Embedding, batch: tf.Tensor) -> tf.Tensor:
            bags = tf.SparseTensor(indices, tf.reshape(batch, [-1]), keys.shape[1:])
            return tf.reduce_sum(embedding.pooled(bags) * _direction(16))

        distinct = np.unique(keys).size
        makers = {
            "ours": lambda: Trainer(
                lambda: Ours(16, distinct + 1), model, "adagrad", keys.shape[1:]
            ),
            "dense": lambda: Trainer(lambda: Dense(16), model, "adagrad", keys.shape[1:]),
        }
        times = self._warm(makers, keys, check="adagrad")
        yield Comparison(
            "pooled, 50 keys a bag", "embedding_lookup_sparse", times["ours"], times["dense"]
        )

    def engine(self) -> Iterator[Comparison]:
        build = ROOT / "build" / "native"
        command = ["cmake", "--build", str(build), "--target", "bench_engine"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with tempfile.NamedTemporaryFile() as file:
            self._keys.tofile(file.name)
            for dim in (16, 64):
                numbers = map(str, (len(self._keys), dim, 2 * self._rounds + 1))
                output = subprocess.check_output([str(build / "bench_engine"), file.name, *numbers])
                ours, bare = np.array(output.split(), float).reshape(-1, 2).T.tolist()
                yield Comparison(f"engine alone, dim {dim}", "bare loop", ours, bare, is_cost=True)

    def scale(self) -> Iterator[Comparison]:
        """The standard batches, in a table that ten times the keys entered in the same way."""
        parts = range(1, 10)

        def grown() -> Trainer:
            # Each part is the standard batches under another bijection, and shares no key with them.
            trainer = self._maker(lambda: Ours(16, 10 * self._distinct + 1), _weighted_sum(16))()
            trainer.warm_up(self._keys)
            steps.extend(trainer.run(self._keys))
            for part in parts:
                steps.extend(trainer.run(workload.scramble(self._keys + part)))
            return trainer

        steps: list[float] = []
        times = self._warm(
            {"small": self._standard(16, "adagrad")["ours"], "large": grown}, self._keys
        )
        yield Comparison(
            "10x the keys, warm", "1x the keys", times["large"], times["small"], is_cost=True
        )
        yield Comparison(
            "slowest step as the index grows",
            "median step",
            [max(steps)],
            [statistics.median(steps)],
            is_cost=True,
        )

    def dlrm(self) -> Iterator[Comparison]:
        def model(embedding: Embedding, batch: tf.Tensor) -> tf.Tensor:
            numbers = tf.cast(batch[:, :13] % 100, tf.float32) / 100
            labels = tf.cast(batch[:, 0] % 2, tf.float32)
            logits = dlrm(numbers, batch, embedding.lookup)
            loss = tf.reduce_mean(
                tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)
            )
            weights = [v for v in tf.trainable_variables() if not embedding.owns(v)]
            update = tf.train.GradientDescentOptimizer(0.01).minimize(loss, var_list=weights)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
            return loss

        times = self._warm(self._standard(16, "adagrad", model), self._keys[: len(self._keys) // 5])
        yield from _against_peers("a whole DLRM step", times, "ours")

    def keras(self) -> Iterator[Comparison]:
        """The first case's step under `fit`, on Keras 2."""
        yield from self._fit("Keras's fit, warm", 1)
        yield from self._fit("the same, 20 steps an execution", 20)

    def _fit(self, case: str, steps: int) -> Iterator[Comparison]:
        size, direction = self._distinct + 1, _direction(16)
        ours, layer = keras_contenders.ours(size, direction)
        makers: dict[str, Callable[[], Any]] = {
            "ours": lambda: ours.compile(steps),
            "graph": self._standard(16, "adagrad")["ours"],
            "dense": lambda: keras_contenders.dense(direction, is_legacy=False).compile(steps),
            "legacy": lambda: keras_contenders.dense(direction, is_legacy=True).compile(steps),
            "tfra": lambda: keras_contenders.tfra(size, direction).compile(steps),
        }
        times = self._warm(makers, self._keys)
        _check(layer.table.config, layer.table.read, self._keys, 1 + self._rounds, "adagrad")
        dense = min(times["dense"], times["legacy"], key=statistics.median)
        yield Comparison(case, "TFRA's layer", times["ours"], times["tfra"])
        yield Comparison(case, "keras.layers.Embedding", times["ours"], dense)
        yield Comparison(case, "our graph mode", times["ours"], times["graph"], is_cost=True)

    def _maker(
        self, make: Callable[[], Embedding], model: Model, optimizer: str = "adagrad"
    ) -> Callable[[], Trainer]:
        return lambda: Trainer(make, model, optimizer, self._keys.shape[1:])

    def _standard(
        self, dim: int, optimizer: str, model: Model | None = None
    ) -> dict[str, Callable[[], Trainer]]:
        embeddings: dict[str, Callable[[], Embedding]] = {
            "ours": lambda: Ours(dim, self._distinct + 1),
            "dense": lambda: Dense(dim),
            "tfra": lambda: Tfra(dim, self._distinct),
        }
        return {
            name: self._maker(make, model or _weighted_sum(dim), optimizer)
            for name, make in embeddings.items()
        }

    def _started(self, makers: Makers, keys: np.ndarray) -> dict[str, Trainer]:
        gc.collect()
        trainers = {name: make() for name, make in makers.items()}
        for trainer in trainers.values():
            trainer.warm_up(keys)
        return trainers

    def _warm(self, makers: Makers, keys: np.ndarray, check: str | None = None) -> Times:
        trainers = self._started(makers, keys)
        times: dict[str, list[float]] = {name: [] for name in makers}
        for _ in range(1 + self._rounds):
            for name, trainer in trainers.items():
                times[name].append(trainer.run(keys).mean())
        if check is not None:
            _check_rows(trainers["ours"], keys, 1 + self._rounds, check)
        return {name: rounds[1:] for name, rounds in times.items()}


def _against_peers(case: str, times: Times, ours: str) -> Iterator[Comparison]:
    yield Comparison(case, "TFRA", times[ours], times["tfra"])
    yield Comparison(case, "dense variable", times[ours], times["dense"])


def _direction(dim: int) -> np.ndarray:
    return np.linspace(-1, 1, dim, dtype=np.float32)


def _weighted_sum(dim: int) -> Model:
    return lambda embedding, keys: tf.reduce_sum(embedding.lookup(keys) * _direction(dim))


def _by_column(dim: int) -> Model:
    whole = _weighted_sum(dim)
    return lambda embedding, keys: tf.add_n([whole(embedding, k) for k in tf.unstack(keys, axis=1)])


def _check_rows(trainer: Trainer, keys: np.ndarray, passes: int, optimizer: str) -> None:
    assert isinstance(trainer.embedding, Ours)
    table = trainer.embedding.tables[0]

    def read(sample: np.ndarray) -> np.ndarray:
        with trainer.graph.as_default():
            return trainer.session.run(sparse_lookup(table, sample, is_train=False))

    _check(table.config, read, keys, passes, optimizer)


def _check(
    table: TableConfig,
    read: Callable[[np.ndarray], Any],
    keys: np.ndarray,
    passes: int,
    optimizer: str,
) -> None:
    """Trains a sample of the keys in NumPy, and raises unless the table has the same rows."""
    sample = np.unique(keys[::7, ::97])
    counts = workload.occurrences(sample, keys)
    rows = engine.initial_rows(table.text(), sample).astype(np.float64)
    m = np.zeros_like(rows)
    v = np.full_like(rows, contenders.ACCUMULATOR * (optimizer == "adagrad"))
    # The warm-up was step 1.
    for t, count in enumerate(np.tile(counts, (passes, 1)), 2):
        on = count > 0
        g = count[on, None].astype(np.float64) * _direction(table.dim)
        if optimizer == "adagrad":
            v[on] += g * g
            rows[on] -= contenders.LEARNING_RATE * g / np.sqrt(v[on])
        else:
            m[on], v[on] = 0.9 * m[on] + 0.1 * g, 0.999 * v[on] + 0.001 * g * g
            rate = contenders.LEARNING_RATE * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            rows[on] -= rate * m[on] / (np.sqrt(v[on]) + 1e-8)
    got = read(sample)
    np.testing.assert_allclose(got, rows, rtol=1e-3, atol=1e-5)

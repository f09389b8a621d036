"""The cases of the standard benchmark. Each yields comparisons from interleaved rounds."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Mapping

import numpy as np

from examples.dlrm.model import dlrm
from mx_rec.compat import tf
from mx_rec.config.table import TableConfig
from mx_rec.native import engine
from tools import (
    bench_memory,
    bench_reference,
    bench_staged,
    contenders,
    fbgemm_contender,
    workload,
)
from tools.bench_reference import direction
from tools.contenders import Dense, Device, Embedding, Model, Ours, Tfra, Trainer

ROOT = Path(__file__).resolve().parents[1]
TFRA, DENSE, FBGEMM = PEERS = ("TFRA", "dense variable", "FBGEMM")
HALF_FBGEMM = "FBGEMM, float16"
TRIAL_STEPS = 10
# After its first pass, a peer with so slow a step goes through the batches in parts, one a round.
SLOW_SECONDS, LEAST_PART = 0.02, 64
# By name. That of one of a peer's several configurations is "peer: configuration".
Makers = Mapping[str, Callable[[], Any]]
Times = Mapping[str, list]


@dataclass(frozen=True)
class Comparison:
    """Seconds a step in each round. The ratio is `other` over `ours`, or with `is_cost` the reverse."""

    case: str
    against: str
    ours: list[float]
    other: list[float]
    is_cost: bool = False
    configuration: str = ""  # The fastest of the other's, if it has several.


class Cases:
    """`peers` are those that take part. With FBGEMM among them, `worker` runs it."""

    def __init__(
        self,
        keys: np.ndarray,
        rounds: int,
        peers: Collection[str],
        worker: fbgemm_contender.Worker | None,
    ) -> None:
        self._keys, self._rounds, self._peers, self._worker = keys, rounds, peers, worker
        self._distinct = np.unique(keys).size

    def dim16(self) -> Iterator[Comparison]:
        """Adagrad: first pass, warm, a tenth cached, and 26 lookups."""
        few = max(self._distinct // 10, self._keys[0].size)
        size, standard = self._distinct + 1, self._standard(16, "adagrad")
        # Those that are compared take their turns close together.
        makers = {
            "lookups": self._maker(lambda: Ours(16, size), _by_column(16)),
            "tables": self._maker(
                lambda: Ours(16, self._keys[..., 0].size // 2 + 4097, tables=26), _by_column(16)
            ),
            "ours": standard["ours"],
            **self._fbgemm(16),
            "ddr": self._maker(lambda: Ours(16, few, size), _weighted_sum(16)),
            DENSE: standard[DENSE],
            "presized": self._maker(lambda: Ours(16, size, preallocate=True), _weighted_sum(16)),
            TFRA: standard[TFRA],
        }
        first: dict[str, list[float]] = {}
        warm: dict[str, list[float]] = {}
        for turn in range(self._rounds):
            with self._started(makers, self._keys) as trainers:
                makers = {name: makers[name] for name in trainers}
                for times in (first, warm):
                    for name, trainer in trainers.items():
                        times.setdefault(name, []).append(trainer.run(self._keys).mean())
                for name in ("ours", "presized", "ddr", "lookups") if turn == 0 else ():
                    _check_rows(trainers[name], self._keys, 2, "adagrad")
        yield from _against_peers("dim 16, Adagrad, warm", warm, "ours")
        yield from _against_peers("first pass, preallocated", first, "presized")
        yield from _against_peers("first pass, RAM taken as it fills", first, "ours")
        yield from _against_peers("dim 16, DDR, a tenth cached", warm, "ddr")
        for name, case in (("lookups", "one table, 26 lookups"), ("tables", "26 tables")):
            yield Comparison(case, "one lookup", warm[name], warm["ours"], is_cost=True)

    def adam(self) -> Iterator[Comparison]:
        """FBGEMM has no Adam on a CPU."""
        times = self._warm(self._standard(16, "adam"), self._keys, check="adam")
        yield from _against_peers("dim 16, LazyAdam, warm", times, "ours")

    def dim64(self) -> Iterator[Comparison]:
        makers = {**self._fbgemm(64), **self._standard(64, "adagrad")}
        times = self._warm(makers, self._keys, check="adagrad")
        yield from _against_peers("dim 64, Adagrad, warm", times, "ours")

    def bags(self) -> Iterator[Comparison]:
        """TFRA has no row-wise optimizer. The dense variable gets either Adagrad."""
        makers = {**self._fbgemm(64, is_pooled=True), "ours": self._our_bags(64, "float32")}
        for way in Dense.WAYS:
            for optimizer, label in (("rowwise_adagrad", "row-wise "), ("adagrad", "")):
                makers[f"{DENSE}: {way}, {label}Adagrad"] = self._maker(
                    lambda: Dense(64), _sum_of_bags(64, way), optimizer
                )
        for way in Tfra.WAYS:
            makers[f"{TFRA}: {way}, Adagrad"] = self._maker(
                lambda: Tfra(64, self._distinct), _sum_of_bags(64, way)
            )
        times = self._warm(makers, self._keys, check="rowwise_adagrad")
        yield from _against_peers("dim 64, bags of 26, row-wise Adagrad", times, "ours")

    def half(self) -> Iterator[Comparison]:
        """FBGEMM has no bfloat16 rows. Its float32 rows take part too, since they are its faster."""
        dtypes = ("float16", "bfloat16")
        makers = {f"ours, {dtype}": self._our_bags(128, dtype) for dtype in dtypes}
        makers.update(self._fbgemm(128, is_pooled=True, half_apart=True))
        times = self._warm(makers, self._keys, check="rowwise_adagrad")
        for dtype in dtypes:
            case = f"dim 128, bags of 26, {dtype} rows"
            yield from _against_peers(case, times, f"ours, {dtype}", (HALF_FBGEMM, FBGEMM))

    def fbgemm(self) -> Iterator[Comparison]:
        """Every configuration of FBGEMM, on a tenth of the batches."""
        keys = self._keys[: max(len(self._keys) // 10, 5)]
        for case, dim, is_pooled in (("dim 16", 16, False), ("dim 64, bags of 26", 64, True)):
            every = self._fbgemm(dim, is_pooled, every=True)
            ours = self._our_bags(dim, "float32") if is_pooled else self._standard(dim)["ours"]
            # A name with no colon is not put on trial.
            makers = {"ours": ours, **{name.replace(":", ","): every[name] for name in every}}
            times = dict(self._warm(makers, keys))
            own = times.pop("ours")
            yield from (Comparison(case, name, own, other) for name, other in times.items())

    def on_device(self, device: Device) -> Iterator[Comparison]:
        """The first case's step, with the cache and the dense variable on that device."""
        model, shape = _weighted_sum(16), self._keys.shape[1:]
        cases = bench_staged.makers(device, self._keys, 16, model)
        makers = {f"ours, {swap}, {tier}": make for (swap, tier), make in cases.items()}
        makers[DENSE] = lambda: Trainer(lambda: Dense(16), model, "adagrad", shape, device)
        times = self._warm(makers, self._keys, check="adagrad")
        for swap, tier in cases:
            case = f"{device.name}, {tier}, {bench_staged.SWAPS[swap]}"
            yield from _against_peers(case, times, f"ours, {swap}, {tier}")
        for tier in (tier for swap, tier in cases if swap == "staged"):
            staged, in_step = times[f"ours, staged, {tier}"], times[f"ours, in_step, {tier}"]
            yield Comparison(f"{device.name}, {tier}, staged", "in the step", staged, in_step)

    def memory(self) -> Iterator[bench_memory.Footprint]:
        return bench_memory.footprints()

    def pooled(self) -> Iterator[Comparison]:
        keys = workload.batches(len(self._keys) // 2, (4096, 50))
        indices = np.argwhere(np.ones(keys.shape[1:]))

        def model(embedding: Embedding, batch: tf.Tensor) -> tf.Tensor:
            bags = tf.SparseTensor(indices, tf.reshape(batch, [-1]), keys.shape[1:])
            return tf.reduce_sum(embedding.pooled(bags) * direction(16))

        distinct = np.unique(keys).size
        makers = {
            "ours": lambda: Trainer(
                lambda: Ours(16, distinct + 1), model, "adagrad", keys.shape[1:]
            ),
            "stock": lambda: Trainer(lambda: Dense(16), model, "adagrad", keys.shape[1:]),
        }
        times = self._warm(makers, keys, check="adagrad")
        yield Comparison(
            "pooled, 50 keys a bag", "embedding_lookup_sparse", times["ours"], times["stock"]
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
        from tools import keras_contenders  # The releases of Ascend's plug-in cannot import it.

        size, constant = self._distinct + 1, direction(16)
        ours, layer = keras_contenders.ours(size, constant)
        makers: dict[str, Callable[[], Any]] = {
            "ours": lambda: ours.compile(steps),
            "graph": self._standard(16)["ours"],
            f"{DENSE}: Adagrad": lambda: keras_contenders.dense(constant, False).compile(steps),
            f"{DENSE}: legacy Adagrad": lambda: keras_contenders.dense(constant, True).compile(
                steps
            ),
            TFRA: lambda: keras_contenders.tfra(size, constant).compile(steps),
        }
        times = self._warm(makers, self._keys)
        _check(layer.table.config, layer.table.read, self._keys, 1 + self._rounds, "adagrad")
        layers = {TFRA: "TFRA's layer", DENSE: "keras.layers.Embedding"}
        for comparison in _against_peers(case, times, "ours"):
            yield replace(comparison, against=layers[comparison.against])
        yield Comparison(case, "our graph mode", times["ours"], times["graph"], is_cost=True)

    def _maker(
        self, make: Callable[[], Embedding], model: Model, optimizer: str = "adagrad"
    ) -> Callable[[], Trainer]:
        return lambda: Trainer(make, model, optimizer, self._keys.shape[1:])

    def _standard(
        self, dim: int, optimizer: str = "adagrad", model: Model | None = None
    ) -> dict[str, Callable[[], Trainer]]:
        embeddings: dict[str, Callable[[], Embedding]] = {
            "ours": lambda: Ours(dim, self._distinct + 1),
            DENSE: lambda: Dense(dim),
            TFRA: lambda: Tfra(dim, self._distinct),
        }
        return {
            name: self._maker(make, model or _weighted_sum(dim), optimizer)
            for name, make in embeddings.items()
        }

    def _our_bags(self, dim: int, dtype: str) -> Callable[[], Trainer]:
        make = functools.partial(Ours, dim, self._distinct + 1, dtype=dtype)
        return self._maker(make, _sum_of_bags(dim, ""), "rowwise_adagrad")

    def _fbgemm(
        self, dim: int, is_pooled: bool = False, half_apart: bool = False, every: bool = False
    ) -> dict[str, Callable[[], Any]]:
        if self._worker is None:
            return {}
        bag = self._keys.shape[-1] if is_pooled else 1
        make = functools.partial(fbgemm_contender.Fbgemm, self._worker, dim, bag)
        makers: dict[str, Callable[[], Any]] = {}
        for setup in fbgemm_contender.setups(bag, every):
            peer = HALF_FBGEMM if half_apart and setup.half else FBGEMM
            makers[f"{peer}: {setup}"] = functools.partial(make, setup)
        return makers

    @contextlib.contextmanager
    def _started(self, makers: Makers, keys: np.ndarray) -> Iterator[dict[str, Any]]:
        """The contenders. Of a peer's configurations, a short trial leaves the best one or two."""
        gc.collect()
        trainers = {}
        for name, make in makers.items():
            peer = name.partition(": ")[0]
            if peer in self._peers or peer not in PEERS:
                trainers[name] = make()
                trainers[name].warm_up(keys)
        for peer in (*PEERS, HALF_FBGEMM):
            for name in _losers(_of_peer(peer, trainers), keys):
                trainers.pop(name).close()
        yield trainers
        while trainers:
            trainers.popitem()[1].close()

    def _warm(self, makers: Makers, keys: np.ndarray, check: str | None = None) -> Times:
        """`check` is the optimizer of those whose names start with "ours"."""
        with self._started(makers, keys) as trainers:
            times = {name: [trainer.run(keys).mean()] for name, trainer in trainers.items()}
            parts = np.array_split(keys, max(1, len(keys) // LEAST_PART))
            for turn in range(self._rounds):
                for name, trainer in trainers.items():
                    is_slow = times[name][0] > SLOW_SECONDS and not name.startswith("ours")
                    batches = parts[turn % len(parts)] if is_slow else keys
                    times[name].append(trainer.run(batches).mean())
            for name, trainer in trainers.items():
                if check is not None and name.startswith("ours"):
                    _check_rows(trainer, keys, 1 + self._rounds, check)
        return {name: rounds[1:] for name, rounds in times.items()}


def _of_peer(peer: str, by_name: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in by_name.items() if name.partition(": ")[0] == peer}


def _losers(trainers: Mapping[str, Any], keys: np.ndarray) -> list[str]:
    """All but the fastest, and the next if it is not slow and within a fifth of that."""
    if len(trainers) < 2:
        return []
    best = dict.fromkeys(trainers, np.inf)
    for _ in range(3):
        for name, trainer in trainers.items():
            best[name] = min(best[name], np.median(trainer.run(keys[:TRIAL_STEPS])))
    first, second, *others = sorted(best, key=best.__getitem__)
    return others if best[second] < min(1.2 * best[first], SLOW_SECONDS) else [second, *others]


def _against_peers(
    case: str, times: Times, ours: str, peers: Collection[str] = PEERS
) -> Iterator[Comparison]:
    for peer in peers:
        medians = {name: statistics.median(each) for name, each in _of_peer(peer, times).items()}
        if medians:
            name = min(medians, key=medians.__getitem__)
            configuration = name.partition(": ")[2]
            yield Comparison(case, peer, times[ours], times[name], configuration=configuration)


def _weighted_sum(dim: int) -> Model:
    return lambda embedding, keys: tf.reduce_sum(embedding.lookup(keys) * direction(dim))


def _sum_of_bags(dim: int, way: str) -> Model:
    return lambda embedding, keys: tf.reduce_sum(embedding.bags(keys, way) * direction(dim))


def _by_column(dim: int) -> Model:
    whole = _weighted_sum(dim)
    return lambda embedding, keys: tf.add_n([whole(embedding, k) for k in tf.unstack(keys, axis=1)])


def _check_rows(trainer: Trainer, keys: np.ndarray, passes: int, optimizer: str) -> None:
    assert isinstance(trainer.embedding, Ours)
    ours = trainer.embedding
    _check(ours.tables[0].config, trainer.read, keys, passes, optimizer, ours.dtype)


def _check(
    table: TableConfig,
    read: Callable[[np.ndarray], Any],
    keys: np.ndarray,
    passes: int,
    optimizer: str,
    dtype: str = "float32",
) -> None:
    sample = bench_reference.sample_of(keys)
    expected = bench_reference.Rows(
        engine.initial_rows(table.text(), sample),
        optimizer,
        dtype,
        accumulators=contenders.ACCUMULATOR * (optimizer != "adam"),
        epsilon=contenders.EPSILON * (optimizer != "adagrad"),
    )
    expected.train(sample, keys, passes)
    expected.check(f"mx_rec ({dtype}, {optimizer})", np.asarray(read(sample)))

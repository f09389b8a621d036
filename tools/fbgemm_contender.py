"""FBGEMM's table-batched embedding bags as a contender. They run in a child process, with PyTorch."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tools import bench_reference
from tools.contenders import DENSE_ROWS, EPSILON, LEARNING_RATE

# Huge pages, which our cache has too, and a heap that keeps a step's blocks, take a third off its time.
# OpenMP's threads spin between the loops of a step, and sleep a few milliseconds after the last.
_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "GOMP_SPINCOUNT": "300000",
}


@dataclass(frozen=True)
class Setup:
    """One way to configure FBGEMM. The defaults take its generated kernels, forward and backward."""

    threads: int = len(os.sched_getaffinity(0))
    row_wise: bool = True
    half: bool = False
    stochastic_rounding: bool = False
    index_bits: int = 32
    features: int = 1  # They share the one table, and each has an equal part of the bags.
    no_bags: bool = False

    def __str__(self) -> str:
        parts = [
            "row-wise Adagrad" if self.row_wise else "Adagrad",
            "float16" if self.half else "float32",
            f"{self.threads} thread{'s' * (self.threads > 1)}",
            "stochastic rounding" * self.stochastic_rounding,
            "int64 indices" * (self.index_bits == 64),
            f"{self.features} features" * (self.features > 1),
            "no bags" * self.no_bags,
        ]
        return ", ".join(filter(None, parts))


def setups(bag: int, every: bool) -> list[Setup]:
    """Those that may be the fastest for a type of row, or with `every` the others as well."""
    best = Setup()
    # With float32 rows, several features are much faster than one on some CPUs.
    ways = [best, replace(best, threads=1), replace(best, features=32)]
    found = [replace(way, half=half) for half in (False, True) for way in ways]
    if every:
        found += [
            replace(best, index_bits=64),
            replace(best, row_wise=False),
            replace(best, half=True, stochastic_rounding=True),
            replace(best, half=True, row_wise=False),
        ]
        if bag == 1:
            found.append(replace(best, no_bags=True))
    return list(dict.fromkeys(found))


class Worker:
    """The child process. It waits on its input between its turns."""

    def __init__(self, python: Path) -> None:
        self._numbers = itertools.count()
        self._process = subprocess.Popen(
            [str(python), "-I", str(Path(__file__).with_name("fbgemm_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT},
            text=True,
            bufsize=1,
        )

    def make(self, **arguments: Any) -> int:
        number = next(self._numbers)
        self.ask("make", number, **arguments)
        return number

    def ask(self, action: str, table: int, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([action, table, arguments]), file=self._process.stdin)
        answer = self._process.stdout.readline()
        if not answer:
            raise SystemExit(
                f"FBGEMM's process ended with status {self._process.wait()}. Remove its environment "
                "for `make bench` to install it again, or pass --without FBGEMM."
            )
        return json.loads(answer)

    def close(self) -> None:
        self._process.communicate()


class Fbgemm:
    """It has `Trainer`'s methods. FBGEMM has no index, so it gets the low bits of the keys."""

    def __init__(self, worker: Worker, dim: int, bag: int, setup: Setup) -> None:
        self._worker, self._setup, self._checked_steps = worker, setup, 0
        self._table = worker.make(
            rows=DENSE_ROWS,
            dim=dim,
            bag=bag,
            learning_rate=LEARNING_RATE,
            epsilon=EPSILON,
            setup=asdict(setup),
        )

    def warm_up(self, keys: np.ndarray) -> None:
        self._run(keys[:1] & (DENSE_ROWS - 1))

    def run(self, keys: np.ndarray) -> np.ndarray:
        """Seconds for each step. The first pass of each length is checked against NumPy."""
        rows = keys & (DENSE_ROWS - 1)
        if len(rows) <= self._checked_steps:
            return self._run(rows)
        self._checked_steps = len(rows)
        sample = bench_reference.sample_of(rows)
        weights, accumulators = self._read(sample)
        seconds = self._run(rows)
        expected = bench_reference.Rows(
            weights,
            "rowwise_adagrad" if self._setup.row_wise else "adagrad",
            "float16" if self._setup.half else "float32",
            accumulators,
            EPSILON,
        )
        expected.train(sample, rows)
        expected.check(f"FBGEMM ({self._setup})", self._read(sample)[0], is_unbiased=False)
        return seconds

    def close(self) -> None:
        self._worker.ask("drop", self._table)

    def _run(self, rows: np.ndarray) -> np.ndarray:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, rows.astype(np.int32))
            return np.array(self._worker.ask("run", self._table, path=file.name))

    def _read(self, rows: np.ndarray) -> list[np.ndarray]:
        return [
            np.array(part) for part in self._worker.ask("read", self._table, rows=rows.tolist())
        ]

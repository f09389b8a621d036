"""What the benchmarks share: their keys, and a way of comparing times on a noisy machine."""

from __future__ import annotations

import os
import platform
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

import numpy as np

SHAPE = (4096, 26)
UNIVERSE = 10_000_000


def scramble(ranks: np.ndarray) -> np.ndarray:
    """A bijection of the 64-bit integers."""
    x = ranks.astype(np.uint64) * np.uint64(0xA0761D6478BD642F)
    x ^= x >> np.uint64(29)
    x *= np.uint64(0xE7037ED1A0B428DB)
    return (x ^ (x >> np.uint64(32))).view(np.int64)


def batches(
    count: int = 200, shape: Sequence[int] = SHAPE, universe: int = UNIVERSE, seed: int = 0
) -> np.ndarray:
    """int64 [count, *shape]: Zipf(1.05) ranks over `universe`, scrambled."""
    cumulative = np.cumsum(np.arange(1, universe + 1, dtype=np.float64) ** -1.05)
    random = np.random.RandomState(seed)
    keys = np.empty((count, *shape), np.int64)
    for batch in keys:
        # Sorted draws are much quicker to look up, and are shuffled afterwards.
        draws = np.sort(random.uniform(0, cumulative[-1], batch.size))
        ranks = random.permutation(np.searchsorted(cumulative, draws) + 1)
        batch[...] = scramble(ranks).reshape(shape)
    return keys


def occurrences(sample: np.ndarray, steps: Iterable[Any]) -> np.ndarray:
    """[step, key]: how often each key of `sample` is among each step's keys."""
    ordered = (np.sort(keys, axis=None) for keys in steps)
    return np.array([k.searchsorted(sample, "right") - k.searchsorted(sample) for k in ordered])


def seconds(action: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    """The median and the range of the ratios, round by round."""
    ratios = [float(a / b) for a, b in zip(numerators, denominators)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
    flags = fields.get("flags", "").split()
    vectors = next((name for name in ("avx512f", "avx2") if name in flags), platform.machine())
    return f"{len(os.sched_getaffinity(0))} cores of {fields.get('model name', 'a CPU')}, {vectors}"

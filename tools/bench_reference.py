"""The standard step in NumPy, on a sample of the keys. A contender that differs from it ends the run."""

from __future__ import annotations

import numpy as np

from tools import workload
from tools.contenders import LEARNING_RATE

# The gap between two neighbouring values, at most, as a share of the value.
_GAPS = {"float32": 0.0, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def direction(dim: int) -> np.ndarray:
    """The loss is the sum of the rows times this."""
    return np.linspace(-1, 1, dim, dtype=np.float32)


def sample_of(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys[::7, ::97])


class Rows:
    """Rows in float64, with a bound on what storing them as `dtype` after each step changes."""

    def __init__(
        self,
        rows: np.ndarray,
        optimizer: str,
        dtype: str,
        accumulators: np.ndarray | float,
        epsilon: float,
    ) -> None:
        self._rows, self._optimizer, self._epsilon = rows.astype(np.float64), optimizer, epsilon
        self._m, self._v = np.zeros_like(self._rows), np.zeros_like(self._rows) + accumulators
        self._gap = _GAPS[dtype]
        self._gaps, self._squared_gaps = np.zeros((2, *rows.shape))

    def train(self, sample: np.ndarray, keys: np.ndarray, passes: int = 1) -> None:
        rows, m, v = self._rows, self._m, self._v
        counts = np.tile(workload.occurrences(sample, keys), (passes, 1))
        # The warm-up was step 1.
        for t, count in enumerate(counts, 2):
            on = np.flatnonzero(count)
            g = count[on, None].astype(np.float64) * direction(rows.shape[1])
            if self._optimizer == "adam":
                m[on], v[on] = 0.9 * m[on] + 0.1 * g, 0.999 * v[on] + 0.001 * g * g
                g = m[on] * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            elif self._optimizer == "rowwise_adagrad":
                v[on] += np.mean(g * g, axis=1, keepdims=True)
            else:
                v[on] += g * g
            rows[on] -= LEARNING_RATE * g / (np.sqrt(v[on]) + self._epsilon)
            gaps = self._gap * np.abs(rows[on])
            self._gaps[on] += gaps
            self._squared_gaps[on] += gaps**2

    def check(self, name: str, rows: np.ndarray, is_unbiased: bool = True) -> None:
        """Unbiased roundings cancel: by Hoeffding's inequality, 1 sum in 10¹³ passes this bound."""
        rounding = 4 * np.sqrt(self._squared_gaps) if is_unbiased else self._gaps
        allowed = 1e-5 + 1e-3 * np.abs(self._rows) + rounding
        wrong = ~(np.abs(rows - self._rows) <= allowed)
        if wrong.any():
            raise SystemExit(
                f"{name} did not train as NumPy does: {wrong.sum()} of {wrong.size} values differ, "
                f"such as {rows[wrong][0]} for {self._rows[wrong][0]}."
            )

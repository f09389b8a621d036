"""Draws rows from an initializer that the engine has no formula for, and finds how they may be mixed."""

from __future__ import annotations

import contextlib
import inspect
import math
import random
from typing import Any, Iterator

import numpy as np

from mx_rec.compat import tf
from mx_rec.config.table import Sampling

_SAMPLE_VALUES = 2**17
_FEWEST_ROWS, _MOST_ROWS = 64, 2**16
_COMPARED_COLUMNS = 256
_DEVIATIONS = 6  # By which a statistic must be off to count.


class _Shape(list):
    """`get_variable` gives an initializer a list, and Rec SDK a TensorShape."""

    def as_list(self) -> list[int]:
        return list(self)


def rows_for(dim: int) -> int:
    """The size of a sample. It depends on no tier's, so neither does a key's row."""
    return min(max(_SAMPLE_VALUES // dim, _FEWEST_ROWS), _MOST_ROWS)


def draw(initializer: Any, rows: int, dim: int, seed: int) -> np.ndarray:
    """What `initializer` gives for this shape in a graph of its own, with every generator seeded."""
    with tf.Graph().as_default() as graph, _seeded(seed):
        result = _call(initializer, _Shape([rows, dim]))
        if not tf.is_tensor(result):
            return np.asarray(result)
        known = tf.get_static_value(result)
        if known is not None:
            return np.asarray(known)
        if result.graph is not graph:
            raise ValueError("its result is computed by the model's graph")
        config = tf.ConfigProto(device_count={"GPU": 0}, use_per_session_threads=True)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            return np.asarray(session.run(result))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    for set_seed in (random.seed, np.random.seed, tf.set_random_seed):
        set_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _call(initializer: Any, shape: _Shape) -> Any:
    try:
        signature = inspect.signature(initializer)
    except ValueError:  # It is built in, as np.random.random is.
        return initializer(shape)
    forms: list[tuple[tuple[Any, ...], dict[str, Any]]] = [
        ((shape,), {"dtype": tf.float32}),
        ((shape,), {}),
        ((shape, tf.float32), {}),
        ((shape, tf.float32, None), {}),
    ]
    if (getattr(initializer, "__module__", None) or "").startswith("numpy"):
        del forms[0]
    for positional, named in forms:
        try:
            signature.bind(*positional, **named)
        except TypeError:
            continue
        return initializer(*positional, **named)
    return initializer()


def power_of_rows(sample: np.ndarray, quarter: np.ndarray) -> float:
    """The power of the row count that the values grow with, given a draw of a quarter as many rows."""
    if not (sample.std() > 0 and quarter.std() > 0):
        return 0.0
    return round(2 * math.log(sample.std() / quarter.std(), 4)) / 2


def sampling_of(sample: np.ndarray) -> Sampling:
    """The freest way to derive more rows that leaves their distribution as it is."""
    values = sample[:, np.ptp(sample, axis=0) > 0].astype(np.float64)
    if not values.size:
        return Sampling.ROWS
    noise = _DEVIATIONS / math.sqrt(len(values))
    centered = _scaled(values - values.mean(0))
    features = [values, np.square(values), centered, np.abs(centered), np.square(centered)]
    if all(_are_independent(feature, noise) for feature in features):
        return Sampling.COLUMNS
    odd = [_scaled(feature) for feature in (values, np.sign(values), values**3)]
    is_even = all(np.abs(feature.mean(0)).max() < noise for feature in odd)
    has_offset = sample[:, np.ptp(sample, axis=0) == 0].any()
    if is_even and not has_offset and all(_are_independent(f, noise) for f in odd[:2]):
        return Sampling.SIGNED_ROWS
    return Sampling.ROWS


def _scaled(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.sqrt(np.square(values).mean(0)), 1e-300)


def _are_independent(feature: np.ndarray, noise: float) -> bool:
    """Whether no two columns are correlated, and the rows' sums vary as much as chance has them."""
    feature = feature - feature.mean(0)
    expected = feature.var(0).sum()
    if not expected > 0:
        return True
    some = _scaled(feature[:, :_COMPARED_COLUMNS])
    correlations = np.triu(np.einsum("ij,ik->jk", some, some) / len(some), 1)
    ratio, most = feature.sum(1).var() / expected, math.exp(math.sqrt(2) * noise)
    return np.abs(correlations).max() < noise and 1 / most < ratio < most

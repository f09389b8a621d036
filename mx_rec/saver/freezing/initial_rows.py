"""The row that a key starts with, in stock ops. ops/engine/math/initializer.cc is the original.

Stock ops have no unsigned arithmetic, so int64 holds the bits, and products wrap around.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass, replace
from typing import Iterable, Sequence
from urllib.parse import unquote

import numpy as np

from mx_rec.compat import tf
from mx_rec.config.table import Distribution, InitializerConfig, Sample, Sampling
from mx_rec.embedding.exports import value_dtype_in
from mx_rec.saver.freezing.body import Body

_GOLDEN = 0x9E3779B97F4A7C15
_MIX64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_MIX32 = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
_LOW = 2**32 - 1
_MASS_WITHIN_TWO_DEVIATIONS = 0.954499736
# fmt: off
_CENTER = (1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087, -4.39150654e-06,
           -3.5233877e-06, 3.43273939e-07, 2.81022636e-08)
_TAILS = (2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773, -0.00367342844,
          0.00134934322, 0.000100950558, -0.000200214257)
# fmt: on


@dataclass(frozen=True)
class InitialRows:
    """Of one table. Calling it on int64 keys `[n]` gives float32 `[n, dim]`."""

    table: str
    dim: int
    config: InitializerConfig
    value_dtype: str

    def seeded(self, seed: int | None) -> InitialRows:
        """A restored table has the seed that it was saved with."""
        return self if seed is None else replace(self, config=replace(self.config, seed=seed))

    def __call__(self, keys: tf.Tensor) -> tf.Tensor:
        return _rounded(self._drawn(keys), self.value_dtype)

    def _drawn(self, keys: tf.Tensor) -> tf.Tensor:
        config = self.config
        if config.sample is not None:
            return self._sampled(keys, np.frombuffer(config.sample, "<f4").reshape(-1, self.dim))
        if config.distribution == Distribution.CONSTANT:
            row = np.array(config.constant_row or [config.center] * self.dim, np.float32)
            return tf.tile(row[None], tf.stack([tf.size(keys), 1]))
        values = _uniform(self._hash(keys), self.dim)
        if config.distribution == Distribution.TRUNCATED_NORMAL:
            values *= _MASS_WITHIN_TWO_DEVIATIONS
        if config.distribution != Distribution.UNIFORM:
            values = _quantiles(values)
        return config.center + config.spread * values

    def _hash(self, numbers: tf.Tensor) -> tf.Tensor:
        salt = _mixed(self.config.seed + _GOLDEN)
        for letter in self.table.encode():
            salt = _mixed(salt + letter)
        return _mix64(tf.bitwise.bitwise_xor(_mix64(numbers), _int64(salt)))

    def _sampled(self, keys: tf.Tensor, sample: np.ndarray) -> tf.Tensor:
        run, place = _divided(keys, len(sample))
        is_later = tf.cast(tf.not_equal(run, 0), tf.int64)
        picked = (place + is_later * _divided(self._hash(run), len(sample))[1]) % len(sample)
        picked, is_later = (tf.expand_dims(tensor, 1) for tensor in (picked, is_later))
        steps = _int64([(column + 1) * _GOLDEN for column in range(self.dim)])
        bits = _mix64(tf.expand_dims(self._hash(keys), 1) + steps)
        if self.config.sampling == Sampling.COLUMNS:
            picked += is_later * (_divided(bits, len(sample))[1] - picked)
        rows = tf.gather(sample.ravel(), picked * self.dim + np.arange(self.dim))
        if self.config.sampling == Sampling.SIGNED_ROWS:
            rows *= tf.cast(1 - 2 * is_later * _shifted(bits, 63), tf.float32)
        return rows


def find(bodies: Iterable[Body]) -> dict[str, InitialRows]:
    """For each table of a graph that `reads_initial_rows`, from the constant that configures it."""
    found = {}
    for node in (node for body in bodies for node in body if node.op == "Const"):
        value = node.attr["value"].tensor
        text = value.string_val[0] if value.string_val else value.tensor_content
        if text.startswith(b"version=") and b"\nreads_initial_rows=1" in text:
            rows = _parsed(text.decode())
            found[rows.table] = rows
    return found


def of_options(text: str) -> InitialRows | None:
    """For a table with these options, if it `reads_initial_rows`."""
    return _parsed(text) if "\nreads_initial_rows=1" in text else None


def _parsed(text: str) -> InitialRows:
    pairs = [line.partition("=")[::2] for line in text.splitlines()]
    values = dict(pairs)
    config = InitializerConfig(
        Distribution(int(values["distribution"])),
        center=float(values["center"]),
        spread=float(values["spread"]),
        constant_row=tuple(float(value) for name, value in pairs if name == "constant"),
        seed=int(values["seed"]),
        sample=Sample(base64.b64decode(values["sample"])) if "sample" in values else None,
        sampling=Sampling(int(values.get("sampling", 0))),
    )
    return InitialRows(unquote(values["name"]), int(values["dim"]), config, value_dtype_in(text))


def _rounded(rows: tf.Tensor, dtype: str) -> tf.Tensor:
    """To nearest even. Some releases' cast to bfloat16 only drops the lower bits."""
    if dtype != "bfloat16":
        return tf.cast(tf.cast(rows, dtype), tf.float32)
    bits = tf.bitcast(rows, tf.int32)
    is_odd = tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, 16), 1)
    return tf.bitcast(tf.bitwise.bitwise_and(bits + 0x7FFF + is_odd, -0x10000), tf.float32)


def _int64(bits: int | Sequence[int]) -> tf.Tensor:
    return tf.constant(np.array(np.array(bits, object) % 2**64, np.uint64).view(np.int64))


def _shifted(x: tf.Tensor, places: int) -> tf.Tensor:
    moved = tf.bitwise.right_shift(x, _int64(places))
    return tf.bitwise.bitwise_and(moved, _int64(2 ** (64 - places) - 1))


def _divided(x: tf.Tensor, divisor: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The quotient and the remainder."""
    quotient = _shifted(x, 1) // divisor * 2
    rest = x - quotient * divisor
    return quotient + rest // divisor, rest % divisor


def _mixed(x: int) -> int:
    for places, factor in _MIX64:
        x %= 2**64
        x = (x ^ x >> places) * factor
    return x


def _mix64(x: tf.Tensor) -> tf.Tensor:
    for places, factor in _MIX64:
        x = tf.bitwise.bitwise_xor(x, _shifted(x, places)) * _int64(factor)
    return x


def _mix32(x: tf.Tensor) -> tf.Tensor:
    for places, factor in _MIX32:
        x = tf.bitwise.bitwise_and(x, _int64(_LOW))
        x = tf.bitwise.bitwise_xor(x, _shifted(x, places)) * _int64(factor)
    return x


def _uniform(hashes: tf.Tensor, dim: int) -> tf.Tensor:
    hashes = tf.expand_dims(hashes, 1)
    first = _mix32(hashes + _int64([column * 0x9E3779B9 for column in range(dim)]))
    bits = _mix32(tf.bitwise.bitwise_xor(first, _shifted(hashes, 32)))
    signed = _shifted(bits, 7) - _shifted(bits, 31) * 2**25
    return tf.cast(tf.bitwise.bitwise_or(signed, _int64(1)), tf.float32) * 2.0**-24


def _quantiles(u: tf.Tensor) -> tf.Tensor:
    logs = -tf.log((1 - u) * (1 + u))
    center = tf.math.polyval(list(_CENTER[::-1]), logs - 2.5)
    tails = tf.math.polyval(list(_TAILS[::-1]), tf.sqrt(tf.abs(logs)) - 3)
    return 2**0.5 * tf.where_v2(logs < 5, center, tails) * u

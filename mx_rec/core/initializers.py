"""Reads a TensorFlow or Keras initializer, so that the engine can make each key's row itself."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mx_rec.core import arguments
from mx_rec.core.options import Distribution, InitializerOptions

_LIBRARIES = ("tensorflow", "tensorflow_core", "keras", "tf_keras")
# The deviation of a standard normal that is cut at two deviations.
_TRUNCATED_DEVIATION = 0.87962566103423978


def describe(
    what: str, initializer: Any, dim: int, scale: float, default_seed: int
) -> InitializerOptions:
    """`initializer` times `scale`. `default_seed` serves one that has no seed of its own."""
    kind = _kind_of(what, initializer)
    if isinstance(initializer, type):
        initializer = initializer()
    if kind in ("Zeros", "Ones", "Constant"):
        value = initializer.value if kind == "Constant" else float(kind == "Ones")
        return _constant(what, value, dim, scale)
    distribution, center, spread = _random(kind, initializer, dim)
    seed = initializer.get_config().get("seed")
    if seed is not None:
        seed = arguments.integer(f"The seed of {what}", seed, -(2**63), 2**64 - 1)
    return InitializerOptions(
        distribution,
        center=arguments.number(f"The mean of {what}", center * scale),
        spread=arguments.number(f"The spread of {what}", spread * scale),
        seed=(default_seed if seed is None else seed) % 2**64,
    )


def _kind_of(what: str, initializer: Any) -> str:
    kinds = [
        "Zeros",
        "Ones",
        "Constant",
        "RandomUniform",
        "RandomNormal",
        "TruncatedNormal",
        "VarianceScaling",
    ]
    cls = initializer if isinstance(initializer, type) else type(initializer)
    # A user's subclass could compute anything.
    if cls.__module__.split(".")[0] in _LIBRARIES:
        for base in cls.__mro__:
            if base.__name__ in kinds:
                return base.__name__
    name = getattr(initializer, "__name__", cls.__name__)
    raise ValueError(
        f"{what} is {name}, which cannot make a row from its key alone. Use a constant, uniform, "
        "normal, truncated normal or variance scaling initializer of TensorFlow or Keras."
    )


def _constant(what: str, value: Any, dim: int, scale: float) -> InitializerOptions:
    values = [
        arguments.number(f"Each value of {what}", item * scale)
        for item in np.asarray(value, np.float64).ravel().tolist()
    ]
    if len(values) == 1:
        return InitializerOptions(center=values[0])
    if len(values) != dim:
        raise ValueError(f"{what} has {len(values)} values. Give it one, or one row of {dim}.")
    return InitializerOptions(constant_row=tuple(values))


def _random(kind: str, initializer: Any, dim: int) -> tuple[Distribution, float, float]:
    if kind == "RandomUniform":
        low = float(initializer.minval)
        high = 1.0 if initializer.maxval is None else float(initializer.maxval)
        return Distribution.UNIFORM, (low + high) / 2, (high - low) / 2
    if kind == "RandomNormal":
        return Distribution.NORMAL, float(initializer.mean), float(initializer.stddev)
    if kind == "TruncatedNormal":
        return Distribution.TRUNCATED_NORMAL, float(initializer.mean), float(initializer.stddev)
    # A table has no fixed number of rows, so both fans are `dim`.
    deviation = math.sqrt(initializer.scale / dim)
    if initializer.distribution == "uniform":
        return Distribution.UNIFORM, 0.0, math.sqrt(3) * deviation
    if initializer.distribution == "untruncated_normal":
        return Distribution.NORMAL, 0.0, deviation
    return Distribution.TRUNCATED_NORMAL, 0.0, deviation / _TRUNCATED_DEVIATION

"""How 16-bit rows are rounded, in NumPy arithmetic and with none of the engine's tricks on bits."""

import numpy as np

# The bits of a significand after its point, and the exponent of the least normal number.
FORMATS = {"bfloat16": (7, -126), "float16": (10, -14)}


def spacing(values, dtype):
    """The distance from each value, cut short to the type, to the next one away from zero."""
    bits, least = FORMATS[dtype]
    exponents = np.where(values == 0, least, np.frexp(np.asarray(values, np.float64))[1] - 1)
    return 2.0 ** (np.maximum(exponents, least) - bits)


def nearest(values, dtype):
    values = np.asarray(values, np.float32)
    unit = spacing(values, dtype)
    return (np.rint(values / unit) * unit).astype(np.float32)


def stochastic(values, dtype, chances):
    """Goes away from zero where the fraction that is dropped, and the chance, add up to one."""
    values = np.asarray(values, np.float32)
    unit = spacing(values, dtype)
    steps = 2 ** (23 - FORMATS[dtype][0])  # Only so many fractions can be told apart.
    whole = np.floor(np.abs(values) / unit + np.floor(chances * steps) / steps)
    return np.copysign(whole * unit, values).astype(np.float32)


def noise(seed, key, update, dim):
    """Each column's chance, in [0, 1), at a table's update of this number, counted from 0."""
    of_row = _mix(_mix(seed + (update + 1) * 0x9E3779B97F4A7C15) ^ int(key)) >> 32
    columns = [(column * 0x9E3779B9 + of_row) % 2**32 for column in range(dim)]
    return np.array([((x ^ x >> 15) * 0x2C1B3C6D % 2**32 >> 16) / 2**16 for x in columns])


def _mix(x):
    """The finalizer of SplitMix64."""
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31

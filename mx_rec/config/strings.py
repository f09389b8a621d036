"""Users' strings as arrays of bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

SMALL = 2**40  # One fingerprint in 2**23 is below it, and most ids are.


def are_strings(values: Any) -> bool:
    """Whether a value, a list or an array starts with a string."""
    while isinstance(values, (list, tuple)) and values:
        values = values[0]
    if not isinstance(values, (str, bytes)):
        array = np.asarray(values)
        values = array.flat[0] if array.size else array.dtype.type()
    return isinstance(values, (str, bytes))


def encoded(what: str, values: Any) -> np.ndarray:
    """An array of `bytes` objects, since NumPy's own strings lose their last zero bytes."""
    array = np.array(values, object)
    flat = array.reshape(-1).tolist()
    for value in flat:
        if not isinstance(value, (str, bytes)):
            raise TypeError(f"Each of {what} must be a str or bytes, not {value!r}.")
    texts = [value.encode() if isinstance(value, str) else bytes(value) for value in flat]
    return np.array(texts, object).reshape(array.shape)

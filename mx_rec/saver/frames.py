"""A saved table as a pandas DataFrame."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np


def frame_of(chunks: Iterable[Any], size: int, dim: int, has_strings: bool) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError(f"to_pandas needs pandas ({error}). Install it with pip.") from None

    keys = np.empty(size, object if has_strings else np.int64)
    rows, filled = np.empty((size, dim), np.float32), 0
    for chunk in chunks:
        part = slice(filled, filled + len(chunk.keys))
        keys[part] = list(map(_label, chunk.strings, chunk.keys)) if has_strings else chunk.keys
        rows[part], filled = chunk.rows, part.stop
    order: Any = (
        sorted(range(size), key=lambda i: (type(keys[i]).__name__, keys[i]))
        if has_strings
        else np.argsort(keys)
    )
    index = pandas.Index(keys[order], keys.dtype, name="key")
    return pandas.DataFrame(rows[order], index, copy=False)


def _label(string: bytes, key: int) -> object:
    try:
        return string.decode() or int(key)
    except UnicodeDecodeError:
        return string

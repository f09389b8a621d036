"""A saved record as Python sees it, which is all float32 whatever its files hold."""

from __future__ import annotations

from typing import Collection, Iterable

from mx_rec.config import arguments
from mx_rec.config.table import VALUE_DTYPES


def slot_widths(dim: int, slots: Iterable[str], row_wise: Collection[str]) -> dict[str, int]:
    """The number of values that each slot has for a key, in the order of a record."""
    return {slot: 1 if slot in row_wise else dim for slot in slots}


def slot_labels(slots: Iterable[str], row_wise: Collection[str]) -> list[str]:
    """What to call them in a report."""
    return [f"{slot} (row-wise)" if slot in row_wise else slot for slot in slots]


def dtype_name(what: str, dtype: object) -> str:
    """Of a dtype of TensorFlow's or NumPy's, or the name itself."""
    name = arguments.dtype_name(dtype)
    if not isinstance(name, str) or name not in VALUE_DTYPES:
        raise ValueError(f"{what} must be float32, bfloat16 or float16, not {dtype!r}.")
    return name

"""An op's attributes as short text."""

from __future__ import annotations

import itertools
from typing import Any, Iterable

import numpy as np

from mx_rec.compat import tf

_MAX_ITEMS = 8
_MAX_CHARACTERS = 400


def describe(definition: tf.NodeDef) -> list[str]:
    """`name=value` for each, in order of name."""
    return [f"{name}={_value(definition.attr[name])}" for name in sorted(definition.attr)]


def _value(attribute: tf.AttrValue) -> str:
    kind = attribute.WhichOneof("value")
    if kind != "list":
        return _one(kind, getattr(attribute, kind)) if kind else ""
    fields = attribute.list.ListFields()
    return _many(_one(field.name, item) for field, items in fields for item in items)


def _many(texts: Iterable[str]) -> str:
    shown = list(itertools.islice(texts, _MAX_ITEMS + 1))
    return f"[{', '.join(shown if len(shown) <= _MAX_ITEMS else [*shown[:-1], '…'])}]"


def _one(kind: str, value: Any) -> str:
    if kind == "type":
        try:
            return tf.as_dtype(value).name
        except (TypeError, KeyError):
            return f"type {value}"
    if kind == "shape":
        sizes = (str(dim.size) if dim.size >= 0 else "?" for dim in value.dim)
        return "any shape" if value.unknown_rank else _many(sizes)
    if kind == "tensor":
        return f"{_one('type', value.dtype)} {_one('shape', value.tensor_shape)} {_elements(value)}"
    if kind == "func":
        return value.name
    if isinstance(value, bytes):
        text = value[:_MAX_CHARACTERS].decode(errors="backslashreplace")
        return f'"{text}"' if len(value) <= _MAX_CHARACTERS else f'"{text}…"'
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _elements(tensor: Any) -> str:
    """The first ones, without ever building the tensor: its shape may be huge."""
    if tensor.tensor_content:
        try:
            dtype = np.dtype(tf.as_dtype(tensor.dtype).as_numpy_dtype)
            content = tensor.tensor_content[: (_MAX_ITEMS + 1) * dtype.itemsize]
            return _many(_one("", item) for item in np.frombuffer(content, dtype).tolist())
        except (TypeError, KeyError, ValueError):
            return ""
    plain = ("float_val", "double_val", "int_val", "int64_val", "bool_val", "string_val")
    return _many(_one("", item) for name in plain for item in getattr(tensor, name))

"""Lets a table restore its rows from a dense variable in a TensorFlow checkpoint."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple


class Rows(NamedTuple):
    """The part of a saved tensor that a table stands for."""

    in_tensor: int
    first: int
    taken: int


def manifest(table: str, dim: int, rows: Rows, tensor: str, slots: Mapping[str, str]) -> bytes:
    """Stands for those rows of the tensor with that name. `slots` names a tensor for each slot."""
    lines = [
        "format=mx_rec.table",
        "version=2",
        f"name={table}",
        f"dim={dim}",
        "key_type=integer",
        *(f"slot={_escaped(slot)}" for slot in slots),
        f"variable={rows.in_tensor} {rows.first} {rows.taken}",
        *(f"tensor={_escaped(name)}" for name in (tensor, *slots.values())),
        "history=0",
        "shards=0",
        f"end={table}\n",
    ]
    return "\n".join(lines).encode()


def _escaped(name: str) -> str:
    return re.sub(rb"[^A-Za-z0-9_.]", lambda found: b"%%%02x" % found[0][0], name.encode()).decode()

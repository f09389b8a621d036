"""Lets a table restore its rows from a dense variable in a TensorFlow checkpoint."""

from __future__ import annotations

import re
from typing import Collection, Mapping, NamedTuple


class Rows(NamedTuple):
    """The part of a saved tensor that a table stands for."""

    in_tensor: int
    first: int
    taken: int


def manifest(
    table: str,
    dim: int,
    rows: Rows,
    tensor: str,
    slots: Mapping[str, str],
    row_wise: Collection[str] = (),
) -> bytes:
    """Stands for those rows of the tensor with that name.

    `slots` names a tensor for each slot. Those that are `row_wise` have one value a row.
    """
    lines = [
        "format=mx_rec.table",
        f"version={4 if row_wise else 2}",
        f"name={table}",
        f"dim={dim}",
        "key_type=integer",
        *(["strings=0", "dtype=float32"] if row_wise else []),
        *(f"slot={_escaped(slot)}{' row_wise' * (slot in row_wise)}" for slot in slots),
        f"variable={rows.in_tensor} {rows.first} {rows.taken}",
        *(f"tensor={_escaped(name)}" for name in (tensor, *slots.values())),
        "history=0",
        "shards=0",
        f"end={table}\n",
    ]
    return "\n".join(lines).encode()


def _escaped(name: str) -> str:
    return re.sub(rb"[^A-Za-z0-9_.]", lambda found: b"%%%02x" % found[0][0], name.encode()).decode()

"""Writes tables as a checkpoint, with no model. Only `write_checkpoint` imports TensorFlow."""

from __future__ import annotations

import os
from typing import Any, Mapping, Sequence

import numpy as np

from mx_rec.native import engine
from mx_rec.saver import reading
from mx_rec.saver.errors import reported
from mx_rec.saver.reading import (
    NO_TIME,
    Checkpoint,
    History,
    SavedTable,
    integers,
    open_checkpoint,
    saved_table,
)

_HAS_STRINGS = {"integer": False, "string": True, None: None}


class TableWriter:
    """Writes one table's files under `prefix`. They count once `write_checkpoint` has listed them.

    With no `seed`, a table that restores them keeps its own. `key_type` and `state` are as in
    SavedTable. Use it in a `with` block, which removes an unclosed file after an error. It keeps about
    22 bytes of RAM for each key, to refuse repeats.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str],
        name: str,
        dim: int,
        slots: Sequence[str] = (),
        *,
        seed: int | None = None,
        counters: Mapping[str, int] | None = None,
        key_type: str | None = None,
        state: Mapping[str, int] | None = None,
    ) -> None:
        if key_type not in _HAS_STRINGS:
            raise ValueError(f"key_type must be 'integer', 'string' or None, not {key_type!r}.")
        self._prefix, self._dim, self._slots = reading.local(prefix), dim, tuple(slots)
        with reported():
            self._writer = engine.CheckpointWriter(
                os.fsencode(self._prefix),
                name,
                dim,
                self._slots,
                seed,
                dict(counters or {}),
                _HAS_STRINGS[key_type],
                dict(state or {}),
            )

    def __enter__(self) -> TableWriter:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is not None:
            self._writer.abandon()

    def add(self, keys: Any, rows: Any, slots: Mapping[str, Any] | None = None) -> None:
        """Key -1, or a key that was added before, is a CheckpointError."""
        keys, slots = integers("keys", keys), slots or {}
        if set(slots) != set(self._slots):
            raise ValueError(f"Expected the slots {list(self._slots)}, and got {list(slots)}.")
        planes = [np.asarray(plane, np.float32) for plane in (rows, *map(slots.get, self._slots))]
        for plane in planes:
            if plane.shape != (len(keys), self._dim):
                raise ValueError(
                    f"Expected values of shape {(len(keys), self._dim)}, and got {plane.shape}."
                )
        with reported():
            self._writer.add_records(keys, np.concatenate(planes, axis=1))

    def add_history(self, keys: Any, counts: Any, stamps: Any, clock: int = NO_TIME) -> None:
        """The table's clock becomes the latest of the stamps and `clock`."""
        columns = [
            integers(*named) for named in zip(History.__annotations__, (keys, counts, stamps))
        ]
        with reported():
            self._writer.add_history(np.stack(columns, axis=1))
            self._writer.advance_clock(clock)

    def close(self) -> SavedTable:
        """Flushes the files. Keep the writer until `write_checkpoint` returns: it guards them."""
        with reported():
            table = saved_table(self._prefix, self._writer.close())
        assert table is not None
        return table


def write_checkpoint(
    prefix: str | os.PathLike[str],
    tables: Sequence[SavedTable],
    dense: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Makes `prefix` a checkpoint of these tables, written by TableWriters at that prefix, and of
    the `dense` arrays. It replaces one that is there, and becomes the latest of its directory."""
    from mx_rec.saver import bundle

    local = reading.local(prefix)
    for table in tables:
        if os.path.abspath(table.prefix) != os.path.abspath(local):
            raise ValueError(
                f"Table '{table.name}' was written at '{table.prefix}', not '{local}'."
            )
    entries = {table.name: table.manifest for table in tables}
    if len(entries) < len(tables):
        raise ValueError(f"Two tables have one name: {[table.name for table in tables]}.")
    with bundle.reported(local):
        bundle.write(local, entries, dense or {})
        bundle.make_latest(local)
    with reported():
        engine.finish_save(os.fsencode(local), list(entries.values()))
    return open_checkpoint(local)

"""Writes tables as a checkpoint, with no model. Only `write_checkpoint` imports TensorFlow."""

from __future__ import annotations

import os
from typing import Any, Mapping, Sequence

import numpy as np

from mx_rec import files
from mx_rec.config.strings import encoded
from mx_rec.native import engine
from mx_rec.saver import reading, records
from mx_rec.saver.errors import CheckpointError, reported
from mx_rec.saver.output import PathLike
from mx_rec.saver.reading import NO_TIME, Checkpoint, SavedTable, integers

_HAS_STRINGS = {"integer": False, "string": True, None: None}


class TableWriter:
    """Writes one table's files under `prefix`. They count once `write_checkpoint` has listed them.

    Use it in a `with` block, which removes an unclosed file after an error. It keeps about 22 bytes of
    RAM for each key, to refuse repeats.

    Args:
        prefix, name, dim, slots, counters, key_type, state, keep_strings: As in `SavedTable`.
        value_dtype, row_wise_slots: Likewise. Rows are rounded to nearest, and a value that is too large
            for the dtype raises `CheckpointError`.
        seed: Of new rows. With None, a table that restores the files keeps its own.

    Example:
        >>> with TableWriter("start/model", "items", dim=2) as writer:
        ...     writer.add([7, 8], np.ones((2, 2)))
        ...     write_checkpoint("start/model", [writer.close()]).table("items").size
        2
    """

    def __init__(
        self,
        prefix: PathLike,
        name: str,
        dim: int,
        slots: Sequence[str] = (),
        *,
        seed: int | None = None,
        counters: Mapping[str, int] | None = None,
        key_type: str | None = None,
        state: Mapping[str, int] | None = None,
        keep_strings: bool = False,
        value_dtype: Any = "float32",
        row_wise_slots: Sequence[str] = (),
    ) -> None:
        if key_type not in _HAS_STRINGS:
            raise ValueError(f"key_type must be 'integer', 'string' or None, not {key_type!r}.")
        if keep_strings and key_type != "string":
            raise ValueError(f"keep_strings needs key_type='string', not {key_type!r}.")
        self._name, self._key_type, self._keeps_strings = name, key_type, keep_strings
        self._prefix, self._slots = reading.local(prefix), tuple(slots)
        self._widths = [dim, *records.slot_widths(dim, self._slots, row_wise_slots).values()]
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
                keep_strings,
                records.dtype_name("value_dtype", value_dtype),
                tuple(row_wise_slots),
            )

    def __enter__(self) -> TableWriter:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is not None:
            self._writer.abandon()

    def add(
        self, keys: Any, rows: Any, slots: Mapping[str, Any] | None = None, strings: Any = None
    ) -> None:
        """Adds records.

        Args:
            keys, rows, slots: As in `Chunk`. Key -1, or a key added before, raises `CheckpointError`.
                The keys may be strings, whose text a writer with `keep_strings` keeps.
            strings: As in `Chunk`, for keys that are given as fingerprints.
        """
        (keys, given), slots = reading.keys_of(self._name, self._key_type, keys), slots or {}
        given = given if strings is None else self._checked_strings(keys, strings)
        texts = given.tolist() if given is not None and self._keeps_strings else None
        if set(slots) != set(self._slots):
            raise ValueError(f"Expected the slots {list(self._slots)}, and got {list(slots)}.")
        fields = [np.asarray(field, np.float32) for field in (rows, *map(slots.get, self._slots))]
        for field, width in zip(fields, self._widths):
            if field.shape != (len(keys), width):
                raise ValueError(
                    f"Expected values of shape {(len(keys), width)}, and got {field.shape}."
                )
        with reported():
            self._writer.add_records(keys, np.concatenate(fields, axis=1), texts)

    def _checked_strings(self, keys: np.ndarray, strings: Any) -> np.ndarray | None:
        if not self._keeps_strings:
            raise ValueError(f"Table '{self._name}' was given strings. Pass keep_strings=True.")
        own, texts = reading.keys_of(self._name, self._key_type, encoded("the strings", strings))
        if len(own) != len(keys):
            raise ValueError(f"Expected a string for each of {len(keys)} keys, and got {len(own)}.")
        wrong = np.flatnonzero((own != keys) & (own != -1))
        if texts is not None and wrong.size:
            raise CheckpointError(
                f"Key {keys[wrong[0]]} of table '{self._name}' is not the fingerprint of its string, "
                f"{texts[wrong[0]][:100]!r}. Keep the keys and the strings in one order."
            )
        return texts

    def add_history(self, keys: Any, counts: Any, stamps: Any, clock: int = NO_TIME) -> None:
        """Adds what admission and eviction know.

        Args:
            keys, counts, stamps: As in `History`.
            clock: The table's clock becomes the latest of this and the stamps.
        """
        keys, _ = reading.keys_of(self._name, self._key_type, keys)
        columns = [keys, integers("counts", counts), integers("stamps", stamps)]
        with reported():
            self._writer.add_history(np.stack(columns, axis=1))
            self._writer.advance_clock(clock)

    def close(self) -> SavedTable:
        """Gives the table, with its files flushed. The writer guards them for as long as it lives."""
        with reported():
            table = reading.saved_table(self._prefix, self._writer.close())
        assert table is not None
        return table


def write_checkpoint(
    prefix: PathLike, tables: Sequence[SavedTable], dense: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Makes a checkpoint, which becomes the latest of its directory.

    Args:
        prefix: Its path. A checkpoint that is there is replaced.
        tables: What `TableWriter`s at that prefix gave. Keep the writers until this returns, or another
            save into the directory may collect their files.
        dense: Arrays, by their variables' names.

    Returns:
        The new `Checkpoint`.

    Raises:
        CheckpointError: The files cannot be written.

    Example:
        >>> write_checkpoint("run/model-2", [], {"global_step": np.int64(2)}).prefix
        'run/model-2'
    """
    from mx_rec.saver import bundle

    local = reading.local(prefix)
    for table in tables:
        if files.absolute(table.prefix) != files.absolute(local):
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
    return reading.open_checkpoint(local)

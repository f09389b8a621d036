"""Reads and writes the tables of a checkpoint, with no model. See docs/checkpoints.md.

Importing this module does not import TensorFlow.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from mx_rec.native import engine

__all__ = [
    "NO_TIME",
    "Checkpoint",
    "CheckpointError",
    "Chunk",
    "History",
    "SavedTable",
    "TableIndex",
    "TableWriter",
    "open_checkpoint",
    "write_checkpoint",
]

NO_TIME = -(2**63)  # The stamp of a key that has never been seen with a timestamp.


class CheckpointError(Exception):
    """A checkpoint is missing, damaged or cannot be written. The text names the file."""


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except engine.EngineError as error:
        raise CheckpointError(str(error)) from None


@dataclass(frozen=True, eq=False)
class Chunk:
    keys: np.ndarray  # int64 [n]
    rows: np.ndarray  # float32 [n, dim]
    slots: Mapping[str, np.ndarray]  # Each like `rows`.


@dataclass(frozen=True, eq=False)
class History:
    """What admission and eviction know of some keys, which may have no row. Each is int64 [n]."""

    keys: np.ndarray
    counts: np.ndarray
    stamps: np.ndarray


@dataclass(frozen=True, eq=False)
class SavedTable:
    """One table of a checkpoint. Its methods merge all shards and increments, and check checksums."""

    prefix: str
    name: str
    dim: int
    size: int  # Keys that have a row.
    slots: tuple[str, ...]
    counters: Mapping[str, int]  # An optimizer's, such as LazyAdam's steps.
    has_history: bool
    seed: int | None
    clock: int | None
    shards: int
    increments: int  # The most that any shard has after its full save.
    files: Mapping[str, int]  # The bytes of each path.
    version: int
    manifest: bytes = field(repr=False)  # Its entry in the TensorFlow checkpoint.

    def chunks(self) -> Iterator[Chunk]:
        """Every key once, in no particular order, at most a megabyte at a time."""
        with _reported():
            reader = engine.CheckpointReader(os.fsencode(self.prefix), self.manifest)
            for keys, records in iter(reader.next_records, None):
                yield _chunk(self, keys, records)

    def history(self) -> Iterator[History]:
        with _reported():
            reader = engine.CheckpointReader(os.fsencode(self.prefix), self.manifest)
            for entries in iter(reader.next_history, None):
                yield History(*entries)

    def index(self) -> TableIndex:
        """Reads the table through once, and keeps about 22 bytes of RAM for each key."""
        return TableIndex(self)

    def verify(self, progress: Callable[[int], object] | None = None) -> None:
        """Raises CheckpointError unless every file is whole. `progress` gets each count of bytes
        read, which sum to those of `files`."""
        with _reported():
            engine.verify_checkpoint(
                os.fsencode(self.prefix), self.manifest, progress or (lambda _: None)
            )


def _chunk(table: SavedTable, keys: np.ndarray, records: np.ndarray) -> Chunk:
    planes = records.reshape(len(keys), 1 + len(table.slots), table.dim)
    rows, *slots = (np.ascontiguousarray(planes[:, i]) for i in range(planes.shape[1]))
    return Chunk(keys, rows, dict(zip(table.slots, slots)))


class TableIndex:
    """Finds keys in a saved table. It keeps working if the checkpoint is deleted."""

    def __init__(self, table: SavedTable) -> None:
        self._table = table
        with _reported():
            self._rows = engine.CheckpointRows(os.fsencode(table.prefix), table.manifest)

    def lookup(self, keys: Any) -> tuple[Chunk, np.ndarray]:
        """The keys' rows and slots, and whether each key is there. A missing one gives zeros."""
        keys = _integers("keys", keys)
        with _reported():
            records, found = self._rows.lookup(keys)
        return _chunk(self._table, keys, records), found


@dataclass(frozen=True, eq=False)
class Checkpoint:
    prefix: str
    tables: Mapping[str, SavedTable]  # By name, sorted. Those with is_save=False are left out.

    def table(self, name: str) -> SavedTable:
        if name not in self.tables:
            known = ", ".join(map(repr, self.tables)) or "none"
            raise CheckpointError(
                f"Checkpoint '{self.prefix}' has no table named {name!r}. Its tables are: {known}."
            )
        return self.tables[name]


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """`path` is a prefix, one of its files, a directory (its latest checkpoint) or a SavedModel."""
    from mx_rec.saver import bundle

    with _reported():
        local = os.fsdecode(engine.local_path(os.fsencode(path)))
    with bundle.errors_as(CheckpointError, local):
        prefix = bundle.resolve(local)
        entries = bundle.read_entries(prefix)
    tables = (_saved_table(prefix, entry) for entry in entries)
    return Checkpoint(prefix, {table.name: table for table in tables if table is not None})


def _saved_table(prefix: str, manifest: bytes) -> SavedTable | None:
    try:
        with _reported():
            facts = engine.describe_checkpoint(os.fsencode(prefix), manifest)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"A slot or counter in '{prefix}' has a bad name: {error}") from None
    if facts is None:
        return None
    facts["files"] = {os.fsdecode(path): size for path, size in facts["files"]}
    return SavedTable(prefix=prefix, manifest=manifest, **facts)


class TableWriter:
    """Writes one table's files under `prefix`. They count once `write_checkpoint` has listed them.

    With no `seed`, a table that restores them keeps its own. Use it in a `with` block, which removes
    an unclosed file after an error. It keeps about 22 bytes of RAM for each key, to refuse repeats.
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
    ) -> None:
        self._prefix, self._dim, self._slots = os.fspath(prefix), dim, tuple(slots)
        with _reported():
            self._writer = engine.CheckpointWriter(
                os.fsencode(prefix), name, dim, self._slots, seed, dict(counters or {})
            )

    def __enter__(self) -> TableWriter:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is not None:
            self._writer.abandon()

    def add(self, keys: Any, rows: Any, slots: Mapping[str, Any] | None = None) -> None:
        """Key -1, or a key that was added before, is a CheckpointError."""
        keys, slots = _integers("keys", keys), slots or {}
        if set(slots) != set(self._slots):
            raise ValueError(f"Expected the slots {list(self._slots)}, and got {list(slots)}.")
        planes = [np.asarray(plane, np.float32) for plane in (rows, *map(slots.get, self._slots))]
        for plane in planes:
            if plane.shape != (len(keys), self._dim):
                raise ValueError(
                    f"Expected values of shape {(len(keys), self._dim)}, and got {plane.shape}."
                )
        with _reported():
            self._writer.add_records(keys, np.concatenate(planes, axis=1))

    def add_history(self, keys: Any, counts: Any, stamps: Any) -> None:
        columns = [
            _integers(*named) for named in zip(History.__annotations__, (keys, counts, stamps))
        ]
        with _reported():
            self._writer.add_history(np.stack(columns, axis=1))

    def close(self) -> SavedTable:
        """Flushes the files. Keep the writer until `write_checkpoint` returns: it guards them."""
        with _reported():
            table = _saved_table(self._prefix, self._writer.close())
        assert table is not None
        return table


def _integers(what: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and not np.can_cast(array.dtype, np.int64)):
        raise ValueError(f"{what} must be a list of int64, not {array.dtype} {list(array.shape)}.")
    return array.astype(np.int64, copy=False)


def write_checkpoint(
    prefix: str | os.PathLike[str],
    tables: Sequence[SavedTable],
    dense: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Makes `prefix` a checkpoint of these tables, written by TableWriters at that prefix, and of
    the `dense` arrays. It replaces one that is there."""
    from mx_rec.saver import bundle

    with _reported():
        local = os.fsdecode(engine.local_path(os.fsencode(prefix)))
    for table in tables:
        if os.path.abspath(table.prefix) != os.path.abspath(prefix):
            raise ValueError(
                f"Table '{table.name}' was written at '{table.prefix}', not '{local}'."
            )
    entries = {table.name: table.manifest for table in tables}
    if len(entries) < len(tables):
        raise ValueError(f"Two tables have one name: {[table.name for table in tables]}.")
    with bundle.errors_as(CheckpointError, local):
        bundle.write(local, entries, dense or {})
    with _reported():
        engine.finish_save(os.fsencode(local), list(entries.values()))
    return open_checkpoint(local)

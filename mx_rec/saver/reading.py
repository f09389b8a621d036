"""Reads the tables of a checkpoint, with no model. Only opening one imports TensorFlow."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from mx_rec.native import engine
from mx_rec.saver.errors import CheckpointError, OtherFormatError, reported

NO_TIME = -(2**63)  # The stamp of a key that has never been seen with a timestamp.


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
    key_type: str | None = None  # "integer", or "string" for keys that are fingerprints.
    # Of admission and eviction: each name's largest value in any shard.
    state: Mapping[str, int] = field(default_factory=dict)

    def chunks(self) -> Iterator[Chunk]:
        """Every key once, in no particular order, at most a megabyte at a time."""
        yield from chunks_from(self._reader(), self.dim, self.slots)

    def history(self) -> Iterator[History]:
        yield from history_from(self._reader())

    def index(self) -> TableIndex:
        """Reads the table through once, and keeps about 22 bytes of RAM for each key."""
        return TableIndex(self)

    def verify(self, progress: Callable[[int], object] | None = None) -> None:
        """Raises CheckpointError unless every file is whole. `progress` gets each count of bytes
        read, which sum to those of `files`."""
        with reported():
            engine.verify_checkpoint(
                os.fsencode(self.prefix), self.manifest, progress or (lambda _: None)
            )

    def _reader(self) -> Any:
        with reported():
            return engine.CheckpointReader(os.fsencode(self.prefix), self.manifest)


def chunks_from(reader: Any, dim: int, slots: Sequence[str]) -> Iterator[Chunk]:
    with reported():
        for keys, records in iter(reader.next_records, None):
            yield _chunk_of(keys, records, dim, slots)


def history_from(reader: Any) -> Iterator[History]:
    with reported():
        for entries in iter(reader.next_history, None):
            yield History(*entries)


def _chunk_of(keys: np.ndarray, records: np.ndarray, dim: int, slots: Sequence[str]) -> Chunk:
    rows, *fields = map(np.ascontiguousarray, np.split(records, 1 + len(slots), axis=1))
    return Chunk(keys, rows, dict(zip(slots, fields)))


class TableIndex:
    """Finds keys in a saved table. It keeps working if the checkpoint is deleted."""

    def __init__(self, table: SavedTable) -> None:
        self._table = table
        with reported():
            self._rows = engine.CheckpointRows(os.fsencode(table.prefix), table.manifest)

    def lookup(self, keys: Any) -> tuple[Chunk, np.ndarray]:
        """The keys' rows and slots, and whether each key is there. A missing one gives zeros."""
        keys = integers("keys", keys)
        with reported():
            records, found = self._rows.lookup(keys)
        return _chunk_of(keys, records, self._table.dim, self._table.slots), found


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

    prefix = prefix_of(path)
    with bundle.reported(prefix):
        entries = bundle.read_entries(prefix)
    theirs = None if entries else rec_sdk_folder(prefix)
    if theirs is not None:
        raise OtherFormatError(
            f"'{prefix}' is a checkpoint of Rec SDK's, with its tables in '{theirs}'. Convert it "
            "with `mx-rec checkpoint import`."
        )
    tables = (saved_table(prefix, entry) for entry in entries)
    return Checkpoint(prefix, {table.name: table for table in tables if table is not None})


def local(path: str | os.PathLike[str]) -> str:
    """With no `file://` or `~`. A path on a remote file system is a CheckpointError."""
    with reported():
        return os.path.expanduser(os.fsdecode(engine.local_path(os.fsencode(path))))


def prefix_of(path: str | os.PathLike[str]) -> str:
    from mx_rec.saver import bundle

    with bundle.reported(local(path)):
        return bundle.resolve(local(path))


def rec_sdk_folder(prefix: str) -> str | None:
    with reported():
        folder = engine.rec_sdk_folder(os.fsencode(prefix))
    return None if folder is None else os.fsdecode(folder)


def rec_sdk_tables(folder: str | Path) -> list[str]:
    """With those that only the base of a delta has."""
    with reported():
        return list(map(os.fsdecode, engine.rec_sdk_tables(os.fsencode(folder))))


def saved_table(prefix: str, manifest: bytes) -> SavedTable | None:
    try:
        with reported():
            facts = engine.describe_checkpoint(os.fsencode(prefix), manifest)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"A slot or counter in '{prefix}' has a bad name: {error}") from None
    if facts is None:
        return None
    facts["files"] = {os.fsdecode(path): size for path, size in facts["files"]}
    return SavedTable(prefix=prefix, manifest=manifest, **facts)


def integers(what: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and not np.can_cast(array.dtype, np.int64)):
        raise ValueError(f"{what} must be a list of int64, not {array.dtype} {list(array.shape)}.")
    return array.astype(np.int64, copy=False)

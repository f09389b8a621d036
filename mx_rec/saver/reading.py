"""Reads the tables of a checkpoint, with no model. Only opening one imports TensorFlow."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from mx_rec import files
from mx_rec.config.names import unused
from mx_rec.config.strings import are_strings, encoded
from mx_rec.native import engine
from mx_rec.saver import frames
from mx_rec.saver.errors import CheckpointError, OtherFormatError, reported
from mx_rec.saver.output import PathLike
from mx_rec.saver.records import slot_widths

NO_TIME = -(2**63)  # The stamp of a key that has never been seen with a timestamp.


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some records of a table.

    Attributes:
        keys, rows, slots: int64 `[n]`, float32 `[n, dim]`, and a dict of arrays like `rows`.
            A row-wise slot is `[n, 1]`. Rows that are stored in 16 bits are widened, which is exact.
        strings: Each key's text, as an array of `bytes`, if the table keeps strings, and else None.
            It is empty where it is not known.
    """

    keys: np.ndarray
    rows: np.ndarray
    slots: Mapping[str, np.ndarray]
    strings: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class History:
    """What admission and eviction know of some keys, which may have no row.

    Attributes:
        keys, counts, stamps: Each is int64 `[n]`. A key with no stamp has `NO_TIME`.
    """

    keys: np.ndarray
    counts: np.ndarray
    stamps: np.ndarray


@dataclass(frozen=True, eq=False)
class SavedTable:
    """One table of a checkpoint. Its methods merge all shards and increments, and check checksums.

    Attributes:
        prefix, name, dim, size: Its checkpoint, its name, the width of a row, and its number of rows.
        slots, counters: The optimizer's: its slots' names, and counts such as LazyAdam's steps.
        value_dtype, row_wise_slots: How its rows are stored: "float32", "bfloat16" or "float16"; and
            those of `slots` that have one value a key.
        has_history, clock: Whether it has counts or stamps, and eviction's time.
        seed, key_type: Of new rows; and "integer", or "string" for fingerprints. Either may be None.
        keep_strings: Whether it has the strings that its keys are fingerprints of.
        shards, increments: The ranks' parts, and the most increments that any has after its full save.
        files, version: The bytes of each path, and their format's version.
        manifest, state: Its entry in the checkpoint, and the largest value in any shard of each of its
            figures for admission and eviction. See docs/formats.md#table-manifest.
        rows_id: Two tables with one id serve the same rows. An export has that of its checkpoint.
    """

    prefix: str
    name: str
    dim: int
    size: int
    slots: tuple[str, ...]
    counters: Mapping[str, int]
    has_history: bool
    seed: int | None
    clock: int | None
    shards: int
    increments: int
    files: Mapping[str, int]
    version: int
    manifest: bytes = field(repr=False)
    key_type: str | None = None
    state: Mapping[str, int] = field(default_factory=dict)
    keep_strings: bool = False
    rows_id: int = 0
    value_dtype: str = "float32"
    row_wise_slots: tuple[str, ...] = ()

    def chunks(self) -> Iterator[Chunk]:
        """Yields every key once, in no particular order, at most a megabyte of files at a time."""
        yield from chunks_from(self._reader(), self.dim, widths_of(self))

    def history(self) -> Iterator[History]:
        """Yields the keys that have a count or a stamp."""
        yield from history_from(self._reader())

    def index(self) -> TableIndex:
        """Gives a `TableIndex` of it."""
        return TableIndex(self)

    def to_pandas(self) -> Any:
        """Gives the rows as a DataFrame with the columns 0 to `dim - 1`, indexed and sorted by `key`.

        With `keep_strings` the index has the keys' text, or bytes where that is not UTF-8, or the
        fingerprint where it is not known. It needs pandas, and RAM for twice the rows.

        Example:
            >>> open_checkpoint("run").table("items").to_pandas().loc[1].tolist()
            [0.75, 0.75]
        """
        return frames.frame_of(self.chunks(), self.size, self.dim, self.keep_strings)

    def verify(self, progress: Callable[[int], object] | None = None) -> None:
        """Reads every byte, and raises `CheckpointError` unless every file is whole.

        Args:
            progress: Gets each count of bytes read. They sum to those of `files`.
        """
        report = progress or (lambda _: None)
        with reported():
            engine.verify_checkpoint(os.fsencode(self.prefix), self.manifest, report)

    def _reader(self) -> Any:
        with reported():
            return engine.CheckpointReader(os.fsencode(self.prefix), self.manifest)


class Increments:
    """The files that a table has beyond those of an earlier save. No other is opened."""

    def __init__(self, table: SavedTable, reader: Any) -> None:
        self._table, self._reader = table, reader

    @classmethod
    def between(cls, earlier: SavedTable, later: SavedTable) -> Increments | None:
        """None unless `later` is `earlier` with increments."""
        reader = later._reader()
        with reported():
            follows = reader.skip_files_of(os.fsencode(earlier.prefix), earlier.manifest)
        return cls(later, reader) if follows else None

    def chunks(self) -> Iterator[Chunk]:
        """Their keys that the later table holds, each once."""
        return chunks_from(self._reader, self._table.dim, widths_of(self._table))

    def removed(self) -> np.ndarray:
        """After `chunks`, every key that they remove. Some may have come back."""
        return np.asarray(self._reader.removed())


def widths_of(table: SavedTable) -> dict[str, int]:
    return slot_widths(table.dim, table.slots, table.row_wise_slots)


def chunks_from(reader: Any, dim: int, widths: Mapping[str, int]) -> Iterator[Chunk]:
    with reported():
        for keys, records, strings in iter(reader.next_records, None):
            yield _chunk_of(keys, records, dim, widths, strings)


def history_from(reader: Any) -> Iterator[History]:
    with reported():
        for entries in iter(reader.next_history, None):
            yield History(*entries)


def _chunk_of(
    keys: np.ndarray,
    records: np.ndarray,
    dim: int,
    widths: Mapping[str, int],
    strings: list[bytes] | None,
) -> Chunk:
    ends = np.cumsum([dim, *widths.values()])
    rows, *slots = map(np.ascontiguousarray, np.split(records, ends[:-1], 1))
    return Chunk(
        keys, rows, dict(zip(widths, slots)), None if strings is None else np.array(strings, object)
    )


class TableIndex:
    """Finds keys in a saved table. It keeps working if the checkpoint is deleted.

    Args:
        table: It is read through once. The index takes about 22 bytes of RAM for each key.

    Example:
        >>> chunk, found = open_checkpoint("run").table("items").index().lookup([1, 9])
        >>> chunk.rows.tolist(), found.tolist()
        ([[0.75, 0.75], [0.0, 0.0]], [True, False])
    """

    def __init__(self, table: SavedTable) -> None:
        self._table, self._widths = table, widths_of(table)
        with reported():
            self._rows = engine.CheckpointRows(os.fsencode(table.prefix), table.manifest)

    def lookup(self, keys: Any) -> tuple[Chunk, np.ndarray]:
        """Gives the keys' `Chunk`, and whether each key is there. A missing one has zeros.

        Args:
            keys: A list of int64 or, for a table with string keys, of strings.
        """
        keys, _ = keys_of(self._table.name, self._table.key_type, keys)
        with reported():
            records, found = self._rows.lookup(keys)
            strings = self._rows.strings(keys) if self._table.keep_strings else None
        return _chunk_of(keys, records, self._table.dim, self._widths, strings), found


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The tables of one checkpoint.

    Attributes:
        prefix, tables: Its path, and each `SavedTable` by name. Those with `is_save=False` are left out.
        source: `prefix`, or else the file of Keras's that is unpacked there while this object lives.
    """

    prefix: str
    tables: Mapping[str, SavedTable]

    @property
    def source(self) -> str:
        return source_of(self.prefix)

    def table(self, name: str) -> SavedTable:
        """Gives one of `tables`.

        Args:
            name: Its name. One that is not there raises `CheckpointError`.
        """
        if name not in self.tables:
            known = ", ".join(map(repr, self.tables)) or "none"
            raise CheckpointError(
                f"Checkpoint '{self.source}' has no table named {name!r}. Its tables are: {known}."
            )
        return self.tables[name]


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Gives a `Checkpoint` to read, with no model.

    Args:
        path: A prefix, one of its files, a directory (its latest checkpoint), a SavedModel, or a
            `.keras` or `.h5` file.

    Raises:
        CheckpointError: It is missing or damaged, or is Rec SDK's or a frozen model's.

    Example:
        >>> items = open_checkpoint("run").table("items")
        >>> items.size, items.dim, items.slots
        (3, 2, ('Adagrad_accumulator',))
    """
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
    found = list(filter(None, (saved_table(prefix, entry) for entry in entries)))
    tables: dict[str, SavedTable] = {}
    for table in found:  # Layers in different parts of a Keras model may have one name.
        taken = [one.name for one in found] if table.name in tables else []
        name = unused(table.name, [*taken, *tables])
        tables[name] = replace(table, name=name)
    return Checkpoint(prefix, tables)


def local(path: PathLike) -> str:
    """With no `file://` or `~`."""
    return files.absolute(path) if files.is_remote(path) else files.expanded(path)


def prefix_of(path: PathLike) -> str:
    from mx_rec.saver import bundle, keras_files

    if isinstance(path, keras_files.UnpackedPrefix):
        return path
    with bundle.reported(local(path)):
        return (keras_files.unpack if keras_files.is_one(local(path)) else bundle.resolve)(
            local(path)
        )


def source_of(prefix: str) -> str:
    """What to call a checkpoint that `prefix_of` gave."""
    return getattr(prefix, "source", prefix)


def rec_sdk_folder(prefix: str) -> str | None:
    with reported():
        folder = engine.rec_sdk_folder(os.fsencode(prefix))
    return None if folder is None else os.fsdecode(folder)


def rec_sdk_tables(folder: PathLike) -> list[str]:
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


def keys_of(table: str, key_type: str | None, values: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """int64 keys from a list of those or of strings, and the strings as bytes if it was of strings."""
    if not are_strings(values):
        return integers("keys", values), None
    if key_type == "integer":
        raise ValueError(f"Table '{table}' has integer keys, and was given strings. Convert them.")
    from mx_rec.embedding.fingerprints import fingerprint

    strings = encoded("the keys", values)
    if strings.ndim != 1:
        raise ValueError(f"keys must be a list of strings, not of shape {list(strings.shape)}.")
    return fingerprint(strings), strings


def integers(what: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and not np.can_cast(array.dtype, np.int64)):
        raise ValueError(f"{what} must be a list of int64, not {array.dtype} {list(array.shape)}.")
    return array.astype(np.int64, copy=False)

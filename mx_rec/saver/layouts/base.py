"""What a layout is: a folder for each table, in which each *column* is one array."""

from __future__ import annotations

import abc
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Callable, ContextManager, Iterator, Sequence

import numpy as np

from mx_rec.files import AnyPath
from mx_rec.saver import records
from mx_rec.saver.checkpoint import NO_TIME, Chunk, History

INTEGER, FLOAT = np.dtype("<i8"), np.dtype("<f4")
_CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class TableFacts:
    keys: int
    dim: int
    slots: list[str] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    seed: int | None = None
    evicted: int | None = None  # Only in an export of changes.
    key_type: str | None = None
    state: dict[str, int] = field(default_factory=dict)
    keep_strings: bool = False
    # How a table stores the rows. The columns are float32 all the same.
    value_dtype: str = "float32"
    row_wise_slots: list[str] = field(default_factory=list)

    @property
    def slot_widths(self) -> dict[str, int]:
        return records.slot_widths(self.dim, self.slots, self.row_wise_slots)

    @property
    def chunk_bytes_each(self) -> int:
        return FLOAT.itemsize * (self.dim + sum(self.slot_widths.values()))


@dataclass(frozen=True, eq=False)
class TableSource:
    """One table to import."""

    facts: TableFacts  # With deltas, its `keys` counts a key once for each record.
    chunks: Iterator[Chunk]
    history: Iterator[History]  # To be read after `chunks`.
    notes: list[str]  # What is left out or not known.
    clock: int = NO_TIME


def chunk_slices(count: int, bytes_each: int) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // bytes_each)
    return (slice(start, start + step) for start in range(0, count, step))


def regular_file(path: AnyPath) -> AnyPath:
    """Opening anything else, such as a pipe, could wait for ever."""
    if not path.is_file():
        raise FileNotFoundError(f"'{path}' is missing, or is not a plain file.")
    return path


def entries_of(folder: AnyPath) -> list[AnyPath]:
    """Less the hidden ones and the like, which file managers and archivers leave behind."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.name not in ("__MACOSX", "Thumbs.db", ".ipynb_checkpoints")
        and (path.is_dir() or not path.name.startswith("."))
    )


class ColumnWriter:
    """Streams one array, whose length is known only at the end. `dim` is None for integers."""

    def __init__(self, file: BinaryIO, dim: int | None, dtype: np.dtype | None = None) -> None:
        self.file, self.dim, self.count = file, dim, 0
        self.dtype = dtype if dtype is not None else INTEGER if dim is None else FLOAT
        self.checksum = 0  # The CRC-32 of the values.

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count,) if self.dim is None else (self.count, self.dim)

    def add(self, values: np.ndarray) -> None:
        data = values.astype(self.dtype, copy=False).tobytes()
        self.file.write(data)
        self.checksum = zlib.crc32(data, self.checksum)
        self.count += len(values)


class Layout(abc.ABC):
    name: str
    # The names of the columns.
    keys: str
    rows: str
    evicted: str
    history: Sequence[str] = ()
    strings: Sequence[str] = ()

    @abc.abstractmethod
    def slot(self, name: str) -> str:
        """The column of a slot."""

    @abc.abstractmethod
    def create(self, path: Path, dim: int | None) -> ContextManager[ColumnWriter]:
        """A new column, whose shape is recorded when the block ends."""

    def create_strings(self, folder: Path) -> ContextManager[Callable[[np.ndarray], None]]:
        """For a layout that has `strings`: a function that adds some keys' to those columns."""
        raise NotImplementedError

    def finish(self, folder: Path) -> None:  # noqa: B027
        """Called once all the columns of a table are written and closed."""

    @abc.abstractmethod
    def is_table(self, folder: AnyPath) -> bool:
        """Whether `folder` holds any part of a table in this layout."""

    @abc.abstractmethod
    def open(self, folder: AnyPath, described: TableFacts | None) -> TableSource:
        """With the slots that an export has `described`, and any that the layout recognizes."""

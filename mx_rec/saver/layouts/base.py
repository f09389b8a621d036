"""What a layout is: a folder for each table, in which each *column* is one array."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Iterator, Mapping, Sequence

import numpy as np

from mx_rec.config.table import MAX_DIM
from mx_rec.saver.checkpoint import NO_TIME, Chunk, History

KEY, VALUE = np.dtype("<i8"), np.dtype("<f4")
_CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True, eq=False)
class Column:
    path: Path
    array: np.ndarray  # Mapped from the file, so it takes no memory until it is read.


class TableSource(abc.ABC):
    """One table to import."""

    counters: Mapping[str, int] = {}
    state: Mapping[str, int] = {}
    clock = NO_TIME

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """Its records. With deltas, more than its keys."""

    @property
    @abc.abstractmethod
    def dim(self) -> int: ...

    @property
    @abc.abstractmethod
    def slot_names(self) -> list[str]: ...

    @abc.abstractmethod
    def chunks(self) -> Iterator[Chunk]: ...

    @abc.abstractmethod
    def history_chunks(self) -> Iterator[History]:
        """To be read after `chunks`."""

    @abc.abstractmethod
    def notes(self, is_described: bool) -> list[str]:
        """What is left out or not known. An export's description tells what the files do not."""


@dataclass(frozen=True, eq=False)
class TableFiles(TableSource):
    """A table in whole arrays. Building it checks that they fit together."""

    keys: Column
    rows: Column
    slots: dict[str, Column] = field(default_factory=dict)
    history: Sequence[Column] = ()  # Keys, counts and stamps, or none of them.
    skipped: Sequence[str] = ()  # What else is in its folder.

    def __post_init__(self) -> None:
        for column in (self.keys, *self.history):
            _expect(column, column.array.dtype.kind in "iu", "hold integers")
            _expect(column, column.array.shape[1:] in ((), (1,)), "have the shape [n]")
            _expect(column, column.array.ndim > 0, "have the shape [n]")
        for column in self.history[1:]:
            count, path = len(self.history[0].array), self.history[0].path
            _expect(column, len(column.array) == count, f"have {count} entries, as '{path}' has")
        shape = self.rows.array.shape
        is_matrix = len(shape) == 2 and 1 <= shape[1] <= MAX_DIM
        _expect(self.rows, is_matrix, f"have the shape [n, dim], with a dim from 1 to {MAX_DIM}")
        wanted = (self.size, self.dim)
        for column in (self.rows, *self.slots.values()):
            _expect(column, column.array.dtype.kind == "f", "hold floats")
            fits = column.array.shape == wanted
            _expect(column, fits, f"have the shape {list(wanted)}, to match '{self.keys.path}'")

    @property
    def size(self) -> int:
        return len(self.keys.array)

    @property
    def dim(self) -> int:
        return int(self.rows.array.shape[1])

    @property
    def slot_names(self) -> list[str]:
        return list(self.slots)

    def notes(self, is_described: bool) -> list[str]:
        folder = self.keys.path.parent
        notes = [f"'{folder / name}' was not imported." for name in self.skipped]
        if not is_described and "LazyAdam_momentum" in self.slots:
            notes.append(
                f"The files of '{folder.name}' do not say how many steps LazyAdam took. Its bias "
                "correction starts again from step 1."
            )
        return notes

    def chunks(self) -> Iterator[Chunk]:
        for part in _parts(self.size, 4 * self.dim * (1 + len(self.slots))):
            slots = {name: _floats(column, part) for name, column in self.slots.items()}
            yield Chunk(_integers(self.keys, part), _floats(self.rows, part), slots)

    def history_chunks(self) -> Iterator[History]:
        for part in _parts(len(self.history[0].array) if self.history else 0, 24):
            yield History(*(_integers(column, part) for column in self.history))


def _expect(column: Column, holds: bool, requirement: str) -> None:
    if not holds:
        found = f"{column.array.dtype} {list(column.array.shape)}"
        raise ValueError(f"'{column.path}' must {requirement}, and is {found}.")


def _parts(count: int, bytes_each: int) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // bytes_each)
    return (slice(start, start + step) for start in range(0, count, step))


def _integers(column: Column, part: slice) -> np.ndarray:
    values = np.asarray(column.array[part]).reshape(-1)
    result = values.astype(np.int64)
    if values.dtype.kind == "u" and (result < 0).any():
        raise ValueError(
            f"'{column.path}' has {values[result < 0][0]}, which is beyond int64. If the model "
            "looks such a hash up by its bits, save the array as keys.view('int64')."
        )
    return result


def _floats(column: Column, part: slice) -> np.ndarray:
    values = np.asarray(column.array[part])
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(np.float32)
    if values.dtype.itemsize > 4 and (np.isinf(result) & np.isfinite(values)).any():
        raise ValueError(f"'{column.path}' has a value that is too large for float32.")
    return result


def regular_file(path: Path) -> Path:
    """Opening anything else, such as a pipe, could wait for ever."""
    if not path.is_file():
        raise FileNotFoundError(f"'{path}' is missing, or is not a plain file.")
    return path


def entries_of(folder: Path) -> list[Path]:
    """Less the hidden ones and the like, which file managers and archivers leave behind."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.name not in ("__MACOSX", "Thumbs.db", ".ipynb_checkpoints")
        and (path.is_dir() or not path.name.startswith("."))
    )


class ColumnWriter(abc.ABC):
    """Streams one array, whose length is known only at the end. `dim` is None for integers."""

    def __init__(self, file: BinaryIO, dim: int | None) -> None:
        self.file, self.dim, self.count = file, dim, 0
        self.dtype = KEY if dim is None else VALUE

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count,) if self.dim is None else (self.count, self.dim)

    def add(self, values: np.ndarray) -> None:
        self.file.write(values.astype(self.dtype, copy=False).tobytes())
        self.count += len(values)

    @abc.abstractmethod
    def finish(self) -> None:
        """Records the shape. The caller closes `file`."""


class Layout(abc.ABC):
    name: str
    # The names of the columns.
    keys: str
    rows: str
    evicted: str
    history: Sequence[str] = ()

    @abc.abstractmethod
    def slot(self, name: str) -> str:
        """The column of a slot."""

    @abc.abstractmethod
    def create(self, folder: Path, column: str, dim: int | None) -> ColumnWriter: ...

    @abc.abstractmethod
    def is_table(self, folder: Path) -> bool:
        """Whether `folder` holds any part of a table in this layout."""

    @abc.abstractmethod
    def open(self, folder: Path, slots: Sequence[str]) -> TableSource:
        """With the `slots` that are known to be there, and any that the layout recognizes."""

    @abc.abstractmethod
    def is_partial(self, folder: Path) -> bool:
        """Whether it holds only what changed since an earlier checkpoint."""

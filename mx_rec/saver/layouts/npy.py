"""NumPy's layout: each column is an .npy file."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence
from urllib.parse import quote, unquote

import numpy as np

from mx_rec.config.table import MAX_DIM
from mx_rec.files import AnyPath, local_copy
from mx_rec.saver.checkpoint import Chunk, History
from mx_rec.saver.layouts import base
from mx_rec.saver.layouts.base import ColumnWriter, TableFacts, TableSource
from mx_rec.saver.reading import keys_of

_SLOT = "slot-"


class _Column(NamedTuple):
    path: AnyPath
    array: np.ndarray  # Mapped from the file, so it takes no memory until it is read.

    def expect(self, holds: bool, requirement: str) -> None:
        if not holds:
            found = f"{self.array.dtype} {list(self.array.shape)}"
            raise ValueError(f"'{self.path}' must {requirement}, and is {found}.")


class NumpyLayout(base.Layout):
    name = "numpy"
    keys, rows, evicted = "keys.npy", "rows.npy", "evicted-keys.npy"
    history = ("history-keys.npy", "history-counts.npy", "history-stamps.npy")
    strings = ("string-bytes.npy", "string-ends.npy")

    def slot(self, name: str) -> str:
        return f"{_SLOT}{quote(name, safe='')}.npy"

    @contextlib.contextmanager
    def create(
        self, path: Path, dim: int | None, dtype: np.dtype | None = None
    ) -> Iterator[ColumnWriter]:
        with path.open("xb") as file:
            column = ColumnWriter(file, dim, dtype)
            start = _write_header(column)
            yield column
            end = _write_header(column)
        assert end == start, "NumPy pads each of these headers to 128 bytes."

    @contextlib.contextmanager
    def create_strings(self, folder: Path) -> Iterator[Callable[[np.ndarray], None]]:
        def add(strings: np.ndarray) -> None:
            ends.add(joined.count + np.cumsum([len(text) for text in strings], dtype=np.int64))
            joined.add(np.frombuffer(b"".join(strings), np.uint8))

        with self.create(folder / self.strings[0], None, np.dtype(np.uint8)) as joined:
            with self.create(folder / self.strings[1], None) as ends:
                yield add

    def is_table(self, folder: AnyPath) -> bool:
        return (folder / self.keys).exists() or (folder / self.rows).exists()

    def open(self, folder: AnyPath, described: TableFacts | None) -> TableSource:
        names = [path.name for path in base.entries_of(folder)]
        listed = (name for name in names if name.startswith(_SLOT) and name.endswith(".npy"))
        slot_files = {unquote(name[len(_SLOT) : -len(".npy")]): name for name in listed}
        if described is not None:
            slot_files.update((slot, self.slot(slot)) for slot in described.slots)
        history_files = self.history if set(self.history).intersection(names) else ()
        keys, rows = _read(folder / self.keys), _read(folder / self.rows)
        slots = {slot: _read(folder / name) for slot, name in slot_files.items()}
        history = [_read(folder / name) for name in history_files]
        count, dim = _checked_shape(keys, rows, history)
        row_wise = [slot for slot, column in slots.items() if _is_row_wise(column, rows)]
        facts = TableFacts(count, dim, list(slots), row_wise_slots=row_wise)
        string_files = self.strings if set(self.strings).intersection(names) else ()
        joined_and_ends = [_read(folder / name) for name in string_files]
        strings = _StringColumns(joined_and_ends, facts.keys) if string_files else None
        if strings is not None or _holds_strings(keys):
            facts = dataclasses.replace(facts, key_type="string", keep_strings=True)

        used = (self.keys, self.rows, *slot_files.values(), *history_files, *string_files)
        notes = [f"'{folder / name}' was not imported." for name in names if name not in used]
        notes += [
            f"The files of '{folder.name}' do not say how many steps {adam} took. Its bias "
            "correction starts again from step 1."
            for adam in ("LazyAdam", "RowwiseAdam")
            if described is None and f"{adam}_momentum" in slots
        ]

        def chunk(part: slice) -> Chunk:
            of_slots = {name: _floats(column, part) for name, column in slots.items()}
            own, texts = _keys(keys, part)
            texts = texts if strings is None else strings.read(part)
            return Chunk(own, _floats(rows, part), of_slots, texts)

        def entry(part: slice) -> History:
            return History(_keys(history[0], part)[0], *(_integers(c, part) for c in history[1:]))

        parts = base.chunk_slices(facts.keys, facts.chunk_bytes_each)
        history_parts = base.chunk_slices(len(history[0].array) if history else 0, 24)
        return TableSource(facts, map(chunk, parts), map(entry, history_parts), notes)


class _StringColumns:
    """The strings' bytes laid end to end, and where each ends."""

    def __init__(self, columns: Sequence[_Column], count: int) -> None:
        joined, ends = columns
        joined.expect(joined.array.dtype == np.uint8 and joined.array.ndim == 1, "be uint8 [bytes]")
        fits = ends.array.dtype.kind in "iu" and ends.array.shape == (count,)
        ends.expect(fits, f"have an integer for each of the {count} keys")
        self._joined, self._ends = joined, ends

    def read(self, part: slice) -> np.ndarray:
        start = int(self._ends.array[part.start - 1]) if part.start else 0
        bounds = np.concatenate([[start], _integers(self._ends, part)])
        if (bounds[1:] < bounds[:-1]).any() or bounds[-1] > len(self._joined.array):
            raise ValueError(
                f"'{self._ends.path}' must rise, from 0 to the length of '{self._joined.path}'."
            )
        data, ends = self._joined.array[start : bounds[-1]].tobytes(), (bounds - start).tolist()
        return np.array([data[a:b] for a, b in zip(ends, ends[1:])], object)


def read_strings(folder: AnyPath, count: int) -> np.ndarray:
    """Those of the `count` keys of a table's folder."""
    columns = [_read(folder / name) for name in NumpyLayout.strings]
    return _StringColumns(columns, count).read(slice(0, count))


def _holds_strings(column: _Column) -> bool:
    return column.array.dtype.kind in "SU"


def _keys(column: _Column, part: slice) -> tuple[np.ndarray, np.ndarray | None]:
    if _holds_strings(column):
        return keys_of(column.path.parent.name, "string", column.array[part].reshape(-1))
    return _integers(column, part), None


def _write_header(column: ColumnWriter) -> int:
    header = {"descr": column.dtype.str, "fortran_order": False, "shape": column.shape}
    column.file.seek(0)
    np.lib.format.write_array_header_1_0(column.file, header)
    return column.file.tell()


def _read(path: AnyPath) -> _Column:
    """Maps the file. That is impossible for an array of objects, so no pickle is ever loaded."""
    base.regular_file(path)
    try:
        with warnings.catch_warnings(), local_copy(path) as local:  # The map outlives a copy.
            warnings.simplefilter("ignore")
            array = np.lib.format.open_memmap(str(local), "r")
    except OSError:
        raise
    except Exception as error:  # The header is Python source, and fails in as many ways.
        raise ValueError(
            f"'{path}' is not a whole .npy file of numbers ({error}). Write it with numpy.save. "
            "Pickled objects are never loaded."
        ) from None
    extra = path.stat().st_size - array.offset - array.nbytes
    if extra:
        raise ValueError(f"'{path}' has {extra} bytes more than the one array that it declares.")
    return _Column(path, array)


def mapped(path: AnyPath) -> np.ndarray:
    return _read(path).array


def _checked_shape(keys: _Column, rows: _Column, history: Sequence[_Column]) -> tuple[int, int]:
    """The number of keys and the dim, if the columns fit together."""
    for column in (keys, *history):
        may_be_text = any(column is each for each in (keys, *history[:1]))
        is_text = may_be_text and _holds_strings(column)
        kinds = "integers or strings" if may_be_text else "integers"
        column.expect(column.array.dtype.kind in "iu" or is_text, f"hold {kinds}")
        is_vector = column.array.ndim > 0 and column.array.shape[1:] in ((), (1,))
        column.expect(is_vector, "have the shape [n]")
    for column in history[1:]:
        count, path = len(history[0].array), history[0].path
        column.expect(len(column.array) == count, f"have {count} entries, as '{path}' has")
    shape = rows.array.shape
    is_matrix = len(shape) == 2 and 1 <= shape[1] <= MAX_DIM
    rows.expect(is_matrix, f"have the shape [n, dim], with a dim from 1 to {MAX_DIM}")
    wanted = (len(keys.array), shape[1])
    rows.expect(rows.array.dtype.kind == "f", "hold floats")
    rows.expect(shape == wanted, f"have the shape {list(wanted)}, to match '{keys.path}'")
    return wanted


def _is_row_wise(slot: _Column, rows: _Column) -> bool:
    """Checks the slot's column too."""
    count, dim = rows.array.shape
    slot.expect(slot.array.dtype.kind == "f", "hold floats")
    slot.expect(
        slot.array.shape in ((count, dim), (count, 1), (count,)),
        f"have the shape {[count, dim]}, to match '{rows.path}', or {[count, 1]} if it is row-wise",
    )
    return bool(slot.array.shape != (count, dim))


def _integers(column: _Column, part: slice) -> np.ndarray:
    values = np.asarray(column.array[part]).reshape(-1)
    result = values.astype(np.int64)
    if values.dtype.kind == "u" and (result < 0).any():
        raise ValueError(
            f"'{column.path}' has {values[result < 0][0]}, which is beyond int64. If the model "
            "looks such a hash up by its bits, save the array as keys.view('int64')."
        )
    return result


def _floats(column: _Column, part: slice) -> np.ndarray:
    values = np.asarray(column.array[part])
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(np.float32)
    if values.dtype.itemsize > 4 and (np.isinf(result) & np.isfinite(values)).any():
        raise ValueError(f"'{column.path}' has a value that is too large for float32.")
    return result if result.ndim == 2 else result[:, None]

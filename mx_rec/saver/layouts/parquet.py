"""Parquet's layout: a table is one file, with a line for each key. It needs pyarrow."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence
from urllib.parse import unquote

import numpy as np

from mx_rec.config.table import MAX_DIM
from mx_rec.files import AnyPath
from mx_rec.saver import reading
from mx_rec.saver.checkpoint import Chunk, History
from mx_rec.saver.layouts import base
from mx_rec.saver.layouts.base import TableFacts, TableSource
from mx_rec.saver.layouts.npy import NumpyLayout

SUFFIX = ".parquet"

ROWS, _HISTORY, _EVICTED = "rows.parquet", "history.parquet", "evicted-keys.parquet"
_KEY, _STRING, _ROW, _SLOT = "key", "string", "row", "slot-"
_OF_HISTORY = (_KEY, "count", "stamp")
_INDEX_OF_PANDAS = "__index_level_0__"
_GROUP_BYTES = 32 * 2**20
_BATCH_BYTES = 4 * 2**20


def _arrow() -> Any:
    try:
        importlib.import_module("pyarrow.parquet")
    except ImportError as error:
        raise ImportError(
            f"Parquet files need pyarrow ({error}). Install mx_rec's extra `parquet`."
        ) from None
    return importlib.import_module("pyarrow")


class ParquetLayout(NumpyLayout):
    """An export's columns come one at a time, so they wait in NumPy's files until `finish`."""

    name = "parquet"

    def create(self, path: Path, dim: int | None, dtype: np.dtype | None = None) -> Any:
        _arrow()  # Before the work, and not after it.
        return super().create(path, dim, dtype)

    def finish(self, folder: Path) -> None:
        staged = sorted(folder.glob("*.npy"))
        arrays = {path.name: np.load(path, "r") for path in staged}
        columns = {_KEY: arrays[self.keys]}
        if self.strings[0] in arrays:
            columns[_STRING] = _Texts(*(arrays[name] for name in self.strings))
        columns[_ROW] = arrays[self.rows]
        slots = (name for name in arrays if name.startswith(_SLOT))
        columns.update((unquote(name[: -len(".npy")]), arrays[name]) for name in slots)
        _write(folder / ROWS, columns)
        if self.history[0] in arrays:
            _write(folder / _HISTORY, dict(zip(_OF_HISTORY, map(arrays.get, self.history))))
        if self.evicted in arrays:
            _write(folder / _EVICTED, {_KEY: arrays[self.evicted]})
        for path in staged:
            path.unlink()

    def is_table(self, folder: AnyPath) -> bool:
        return bool(_parts_of(folder))

    def open(self, folder: AnyPath, described: TableFacts | None) -> TableSource:
        is_folder = folder.is_dir()
        if is_folder and (folder / _EVICTED).exists():
            raise ValueError(
                f"'{folder}' holds only the changes since an earlier checkpoint. Import a whole export."
            )
        parts = [_Rows(path) for path in _parts_of(folder)]
        first = next((part for part in parts if part.size), parts[0])
        if not first.size and not first.dim and described is not None:
            first.dim = described.dim
        first.expect(1 <= first.dim <= MAX_DIM, f"have rows of 1 to {MAX_DIM} numbers")
        for part in parts:
            part.expect(part.kind() == first.kind(), f"have the columns that '{first.path}' has")
        slots = [name[len(_SLOT) :] for name in first.slots]
        if described is not None and set(described.slots) == set(slots):
            slots = described.slots
        has_strings = first.strings is not None
        facts = TableFacts(
            sum(part.size for part in parts),
            first.dim,
            slots,
            key_type="string" if has_strings else None,
            keep_strings=has_strings,
            row_wise_slots=[slot for slot in slots if first.is_row_wise(_SLOT + slot)],
        )
        used = {_HISTORY, "_SUCCESS", *(part.path.name for part in parts)}
        others = (
            [path for path in base.entries_of(folder) if path.name not in used] if is_folder else []
        )
        notes = [f"'{path}' was not imported." for path in others]
        notes += [f"Column {name!r} of '{first.path}' was not imported." for name in first.others]
        chunks = itertools.chain.from_iterable(part.chunks(facts) for part in parts)
        has_history = is_folder and (folder / _HISTORY).exists()
        history = _history(folder / _HISTORY) if has_history else iter(())
        return TableSource(facts, chunks, history, notes)


def read_keys(path: AnyPath) -> np.ndarray:
    """The column of keys, as int64 or as objects that are bytes."""
    parts = [_File(part) for part in _parts_of(path) or [path]]
    found = [
        part.keys(batch, part.key_column())
        for part in parts
        for batch in part.batches([part.key_column()], 64)
    ]
    if len({keys.dtype for keys in found}) > 1:
        raise ValueError(
            f"Some files of '{path}' have integer keys, and some strings. Use one type."
        )
    return np.concatenate(found) if found else np.zeros(0, np.int64)


def _parts_of(path: AnyPath) -> list[AnyPath]:
    """Spark and the like write a table as a folder of parts."""
    if not path.is_dir():
        return [path] if path.suffix == SUFFIX else []
    if (path / ROWS).exists():
        return [path / ROWS]
    pattern = f"*{SUFFIX}" if path.suffix == SUFFIX else f"part*{SUFFIX}"
    return sorted(part for part in path.glob(pattern) if not part.name.startswith("."))


class _Texts:
    """Strings that lie end to end, as a column that can be sliced. It is binary unless all are UTF-8."""

    def __init__(self, data: np.ndarray, ends: np.ndarray) -> None:
        arrow = _arrow()
        self._data, self._ends, self._type = data, ends, arrow.binary()
        with contextlib.suppress(arrow.ArrowInvalid):
            for part in base.chunk_slices(len(ends), 256):
                self[part].cast(arrow.string())
            self._type = arrow.string()
        self.nbytes = data.nbytes

    def __getitem__(self, part: slice) -> Any:
        first = int(self._ends[part.start - 1]) if part.start else 0
        bounds = [0, *(self._ends[part] - first).tolist()]
        data = self._data[first : first + bounds[-1]].tobytes()
        texts = [data[start:end] or None for start, end in zip(bounds, bounds[1:])]
        return _arrow().array(texts, self._type)


def _write(path: Path, columns: Mapping[str, Any]) -> None:
    arrow = _arrow()

    def converted(values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            return values
        flat = arrow.array(np.asarray(values).reshape(-1))
        return (
            flat
            if values.ndim == 1
            else arrow.FixedSizeListArray.from_arrays(flat, values.shape[1])
        )

    def table_of(part: slice) -> Any:
        return arrow.table({name: converted(values[part]) for name, values in columns.items()})

    count, size = len(columns[_KEY]), sum(values.nbytes for values in columns.values())
    step = max(1, _GROUP_BYTES * count // max(1, size))
    schema = table_of(slice(0, 0)).schema
    with path.open("xb") as file:
        with arrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for start in range(0, count, step):
                writer.write_table(table_of(slice(start, start + step)))


class _File:
    def __init__(self, path: AnyPath) -> None:
        self.path, self._types = base.regular_file(path), _arrow().types
        with self._opened() as file:
            self.size, schema = file.metadata.num_rows, file.schema_arrow
        self.expect(len(set(schema.names)) == len(schema.names), "not have two columns of one name")
        self.columns = {
            field.name: field.type.value_type
            if self._types.is_dictionary(field.type)
            else field.type
            for field in schema
        }

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        arrow = _arrow()
        with self.path.open("rb") as file:
            try:
                yield arrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            except (arrow.ArrowException, OSError) as error:
                raise ValueError(
                    f"Cannot read '{self.path}' as Parquet: {str(error).strip().rstrip('.')}. Use a "
                    "whole copy."
                ) from None

    def expect(self, holds: bool, requirement: str) -> None:
        if not holds:
            raise ValueError(f"'{self.path}' must {requirement}.")

    def batches(self, names: Sequence[str], bytes_each: int) -> Iterator[Any]:
        size, names = max(1, _BATCH_BYTES // bytes_each), list(dict.fromkeys(names))
        with self._opened() as file:
            for group in range(file.num_row_groups):  # Given all, it would keep what it has read.
                yield from file.iter_batches(size, [group], names, use_threads=False)

    def is_text(self, name: str) -> bool:
        return str(self.columns[name]).replace("large_", "").startswith(("string", "binary"))

    def is_key(self, name: str) -> bool:
        return self._types.is_integer(self.columns[name]) or self.is_text(name)

    def only(self, usual: str, fits: Callable[[str], bool], kind: str) -> str:
        """The column that has the usual name, or else the one column of its kind."""
        names = [usual] if usual in self.columns else list(self.columns)
        found = list(filter(fits, names))
        listed = ", ".join(f"{name} ({self.columns[name]})" for name in list(self.columns)[:10])
        self.expect(
            len(found) == 1,
            f"have a column '{usual}' of {kind}, or just one such column of any name. It has: {listed}",
        )
        return found[0]

    def key_column(self) -> str:
        # A frame's unnamed index holds the keys only beside rows. Else it just numbers the lines.
        has_rows = "0" in self.columns or any("list" in str(kind) for kind in self.columns.values())
        named = set(self.columns) - {_INDEX_OF_PANDAS}
        names = named if any(map(self.is_key, named)) or (named and not has_rows) else self.columns
        return self.only(
            _KEY, lambda name: name in names and self.is_key(name), "integers or strings"
        )

    def whole(self, values: Any, name: str) -> Any:
        self.expect(not values.null_count, f"have no null in column '{name}'")
        return values

    def texts(self, batch: Any, name: str) -> np.ndarray:
        values = batch.column(name).to_pylist()
        encoded = [text.encode() if isinstance(text, str) else text or b"" for text in values]
        return np.array(encoded, object)

    def integers(self, batch: Any, name: str) -> np.ndarray:
        values = self.whole(batch.column(name), name).to_numpy(zero_copy_only=False)
        self.expect(
            values.dtype.kind == "i" or not (values.astype(np.int64) < 0).any(),
            f"have no value beyond int64 in column '{name}'. If the model looks such a hash up by its "
            "bits, write the column as keys.view('int64')",
        )
        return values.astype(np.int64)

    def keys(self, batch: Any, name: str) -> np.ndarray:
        self.whole(batch.column(name), name)
        return self.texts(batch, name) if self.is_text(name) else self.integers(batch, name)


class _Rows(_File):
    """The rows are one column of lists, or columns that are named 0, 1 and so on."""

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._wide = list(
            itertools.takewhile(self.columns.__contains__, map(str, itertools.count()))
        )
        self._key = self.key_column()
        has_texts = _STRING in self.columns and self.is_text(_STRING)
        self.strings = self._key if self.is_text(self._key) else _STRING if has_texts else None
        self.slots = [name for name in self.columns if name.startswith(_SLOT)]
        if any(self._is_list(name) for name in self.columns if name not in self.slots):
            self._wide = []
        self._row = self._wide or [
            self.only(
                _ROW, lambda name: self._is_list(name) and name not in self.slots, "float lists"
            )
        ]
        for name in self._wide:
            self.expect(
                self._types.is_floating(self.columns[name]), f"have floats in column '{name}'"
            )
        for name in self.slots:
            holds_floats = self._is_list(name) or self._types.is_floating(self.columns[name])
            self.expect(holds_floats, f"have lists of floats in column '{name}'")
        self._used = [self._key, *filter(None, [self.strings]), *self._row, *self.slots]
        self.others = [name for name in self.columns if name not in self._used]
        self.dim = len(self._wide) or self._first_length(*self._row)

    def _is_list(self, name: str) -> bool:
        inner = getattr(self.columns[name], "value_type", None)
        return inner is not None and self._types.is_floating(inner)

    def is_row_wise(self, slot: str) -> bool:
        return not self._is_list(slot) or self._first_length(slot) == 1 < self.dim

    def _first_length(self, name: str) -> int:
        for batch in self.batches([name], _BATCH_BYTES):
            return len(self.whole(batch.column(name), name)[0])
        return getattr(self.columns[name], "list_size", 0)

    def kind(self) -> object:
        return self.strings is None, self.is_text(self._key), set(self.slots)

    def chunks(self, facts: TableFacts) -> Iterator[Chunk]:
        dim = facts.dim
        self.expect(
            len(self._wide) in (0, dim), f"have rows of {dim} numbers, as the other parts have"
        )
        for batch in self.batches(self._used, facts.chunk_bytes_each):
            keys = self.keys(batch, self._key)
            strings = None if self.strings is None else self.texts(batch, self.strings)
            if keys.dtype == object:
                self.expect(all(keys), f"have no empty string in column '{self._key}'")
                keys = reading.keys_of(str(self.path), "string", keys)[0]
            if self._wide:
                rows = np.stack([self._floats(batch.column(name), name) for name in self._wide], 1)
            else:
                rows = self._lists(batch, self._row[0], dim)
            slots = {
                slot: self._lists(batch, _SLOT + slot, width)
                for slot, width in facts.slot_widths.items()
            }
            yield Chunk(keys, rows, slots, strings)

    def _lists(self, batch: Any, name: str, dim: int) -> np.ndarray:
        lists = self.whole(batch.column(name), name)
        if not self._is_list(name):
            self.expect(dim == 1, f"have lists of {dim} numbers in column '{name}'")
            return self._floats(lists, name)[:, None]
        if getattr(lists.type, "list_size", None) != dim:
            lengths = importlib.import_module("pyarrow.compute").list_value_length(lists).to_numpy()
            wrong = lengths[lengths != dim][:1].tolist()
            self.expect(
                not wrong, f"have {dim} numbers in each list of '{name}', and one has {wrong}"
            )
        return self._floats(lists.flatten(), name).reshape(len(lists), dim)

    def _floats(self, column: Any, name: str) -> np.ndarray:
        values = self.whole(column, name).to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):
            result = values.astype(np.float32)
        overflows = (np.isinf(result) & np.isfinite(values)).any()
        self.expect(
            not overflows, f"have no value in column '{name}' that is too large for float32"
        )
        return result


def _history(path: AnyPath) -> Iterator[History]:
    file = _File(path)
    for name in _OF_HISTORY:
        is_there = name in file.columns and file.is_key(name) and not file.is_text(name)
        file.expect(is_there, f"have a column '{name}' of integers")
    for batch in file.batches(_OF_HISTORY, 24):
        yield History(*(file.integers(batch, name) for name in _OF_HISTORY))

"""Writes the frozen tables into a SavedModel's variables files, a slice at a time."""

from __future__ import annotations

import glob
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from mx_rec import files
from mx_rec.compat import tf
from mx_rec.saver import bundle
from mx_rec.saver.checkpoint import Chunk, SavedTable
from mx_rec.saver.freezing.encodings import FLOAT32, Encoding
from mx_rec.saver.output import Advance

SLICE_BYTES = 128 * 2**20
MAX_KEYS = 2**31 - 3  # LowerBound counts in int32.


@dataclass(frozen=True)
class FrozenTable:
    """One table of a frozen model.

    Attributes:
        name, keys, dim, dtype, bytes: What is stored.
        max_abs_error, rms_error, rms_value: The stored values' error, and the trained values' scale.
    """

    name: str
    keys: int
    dim: int
    dtype: str
    bytes: int
    max_abs_error: float
    rms_error: float
    rms_value: float


class Served:
    """A table's rows, less those of keys that a raised threshold hides."""

    def __init__(self, name: str, dim: int, table: SavedTable | None) -> None:
        self.name, self.dim, self._table = name, dim, table
        self.value_dtype = "float32" if table is None else table.value_dtype
        least = 0 if table is None else table.state.get("hidden_below", 0)
        histories = table.history() if table is not None and least else ()
        hidden = [part.keys[(part.counts > 0) & (part.counts < least)] for part in histories]
        self._hidden = np.sort(np.concatenate([np.empty(0, np.int64), *hidden]))
        self.size = 0 if table is None else table.size
        if self._hidden.size:
            self.size = sum(len(chunk.keys) for chunk in self.chunks())

    def shows(self, keys: np.ndarray) -> np.ndarray:
        bounds = (np.searchsorted(self._hidden, keys, side) for side in ("left", "right"))
        return np.asarray(np.equal(*bounds))

    def chunks(self) -> Iterator[Chunk]:
        for chunk in () if self._table is None else self._table.chunks():
            is_seen = self.shows(chunk.keys)
            if not is_seen.all():
                strings = None if chunk.strings is None else chunk.strings[is_seen]
                chunk = Chunk(chunk.keys[is_seen], chunk.rows[is_seen], {}, strings)
            yield chunk


class VariablesWriter:
    """Each tensor or slice is saved alone, and TensorFlow then joins them under one index."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._parts = directory / "parts"
        self._parts.mkdir(parents=True)
        self._prefixes: list[str] = []

    def _next_prefix(self) -> str:
        self._prefixes.append(str(self._parts / f"part-{len(self._prefixes)}"))
        return self._prefixes[-1]

    def copy(self, prefix: str) -> None:
        copied = self._next_prefix()
        index = files.path_of(f"{prefix}.index")
        for path in [index, *index.parent.glob(f"{glob.escape(index.stem)}.data-*-of-*")]:
            files.copy(path, Path(copied + path.suffix))

    def write(self, name: str, values: np.ndarray, start: int = 0, total: int = 0) -> None:
        """With `total`, `values` are the rows from `start` of a matrix that has that many."""
        is_whole = total in (0, len(values))
        where = "" if is_whole else f"{total} {values.shape[1]} {start},{len(values)}:-"
        bundle.save_arrays(self._next_prefix(), {name: values}, where)

    def close(self) -> None:
        prefix = str(self._directory / "variables")
        with bundle.host_session() as session:
            merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=self._prefixes, destination_prefix=prefix, delete_old_dirs=False
            )
            session.run(merge)
        shutil.rmtree(self._parts)


class _Rounding:
    """Converts rows to what is stored, and measures what that costs."""

    def __init__(self, table: Served, encoding: Encoding) -> None:
        self._table, self._dtype, self._encoding = table.name, table.value_dtype, encoding
        self.largest_error = self._squared_errors = self._squared_values = 0.0
        self._count = 0

    def stored(self, chunk: Chunk) -> np.ndarray:
        finite, encoding = np.isfinite(chunk.rows), self._encoding
        exact = chunk.rows[finite].astype(np.float64)
        self._count += exact.size
        self._squared_values += float(np.square(exact).sum())
        if encoding is FLOAT32:
            return chunk.rows
        unfit = encoding.unfit_in_array(chunk.rows)
        if unfit.any():
            row, column = np.argwhere(unfit)[0]
            raise ValueError(
                f"Key {chunk.keys[row]} of table '{self._table}' has the value "
                f"{chunk.rows[row, column]}, and {encoding.limit}. Freeze it as {self._dtype}."
            )
        stored = encoding.encode_array(chunk.rows)
        errors = np.abs(encoding.decode_array(stored)[finite] - exact)
        self.largest_error = max(self.largest_error, float(errors.max(initial=0)))
        self._squared_errors += float(np.square(errors).sum())
        return stored

    def root_mean_squares(self) -> tuple[float, float]:
        count = max(self._count, 1)
        return math.sqrt(self._squared_errors / count), math.sqrt(self._squared_values / count)


def write_keys(writer: VariablesWriter, names: Sequence[str], keys: np.ndarray) -> int:
    """`keys` are in the order of their rows, and then comes the extra one. Gives the bytes written."""
    row_indices = np.zeros(len(keys), np.int32)
    row_indices[:-1] = np.argsort(keys[:-1])
    row_indices[:-1] += 1
    keys.sort()
    writer.write(names[0], keys)
    writer.write(names[1], row_indices)
    return int(keys.nbytes + row_indices.nbytes)


def write_table(
    writer: VariablesWriter,
    names: Sequence[str],
    table: Served,
    encoding: Encoding,
    advance: Advance,
) -> FrozenTable:
    """As one `Level`. Rows stay in the order that they come in."""
    name, size, dim = table.name, table.size, table.dim
    rows_name = names[2]
    rounding = _Rounding(table, encoding)
    dtype, width = np.dtype(encoding.dtype.as_numpy_dtype), encoding.width(dim)
    room = max(2, min(size + 1, SLICE_BYTES // (width * dtype.itemsize)))
    buffer, filled, written = np.zeros((room, width), dtype), 1, 0
    keys, seen = np.full(size + 1, np.iinfo(np.int64).max, np.int64), 0
    for chunk in table.chunks():
        seen += len(chunk.keys)
        if seen > size:
            break
        keys[seen - len(chunk.keys) : seen] = chunk.keys
        rows = rounding.stored(chunk)
        while len(rows):
            if filled == room:
                writer.write(rows_name, buffer, written, size + 1)
                filled, written = 0, written + room
            taken, rows = rows[: room - filled], rows[room - filled :]
            buffer[filled : filled + len(taken)] = taken
            filled += len(taken)
        advance(len(chunk.keys))
    if seen != size:
        raise ValueError(
            f"Table '{name}' does not have the {size} keys that its checkpoint states."
        )
    writer.write(rows_name, buffer[:filled], written, size + 1)
    stored_bytes = write_keys(writer, names, keys) + (size + 1) * width * dtype.itemsize
    errors = (rounding.largest_error, *rounding.root_mean_squares())
    return FrozenTable(name, size, dim, encoding.name, stored_bytes, *errors)

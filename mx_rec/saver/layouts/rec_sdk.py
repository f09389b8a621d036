"""Rec SDK's layout: each column is a folder, with raw values and their shape in two files."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence
from urllib.parse import quote

import numpy as np

from mx_rec.core.options import MAX_DIM
from mx_rec.saver.layouts.base import (
    KEY,
    VALUE,
    Column,
    ColumnWriter,
    Layout,
    TableFiles,
    entries_of,
    regular_file,
)

# Any other folder could hold anything, so it is not taken for a slot.
SLOTS = (
    "LazyAdam_momentum",
    "LazyAdam_velocity",
    "Adagrad_accumulator",
    "ftrl_accum",
    "ftrl_linear",
)
_DATA, _SHAPE = "slice.data", "slice.attribute"


def folder_of(prefix: Path) -> Path:
    """Where Rec SDK keeps the tables of the TensorFlow checkpoint `prefix`."""
    return prefix.parent / f"sparse-{prefix.name}"


class _Writer(ColumnWriter):
    def __init__(self, folder: Path, dim: int | None) -> None:
        folder.mkdir()
        super().__init__((folder / _DATA).open("xb"), dim)
        self._folder = folder

    def finish(self) -> None:
        shape = np.array([*self.shape, self.dtype.itemsize], KEY)
        (self._folder / _SHAPE).write_bytes(shape.tobytes())


def _read(folder: Path, dtype: np.dtype) -> Column:
    others = sorted(path.name for path in folder.glob("slice_*"))
    if others:
        raise ValueError(
            f"'{folder}' has {others[0]}: the part of one rank, from a save that was not merged. "
            f"Only a single {_DATA} can be imported."
        )
    data, described = regular_file(folder / _DATA), regular_file(folder / _SHAPE)
    count, form = (2, "[n, 8]") if dtype == KEY else (3, "[n, dim, 4]")
    if described.stat().st_size != 8 * count:
        raise ValueError(
            f"'{described}' must be the {count} int64 {form}, and has {described.stat().st_size} bytes."
        )
    *shape, width = numbers = np.frombuffer(described.read_bytes(), KEY).tolist()
    dim = shape[1] if len(shape) > 1 else 1
    if width != dtype.itemsize or shape[0] < 0 or not 1 <= dim <= MAX_DIM:
        raise ValueError(f"'{described}' must hold {form}, with a dim to {MAX_DIM}, not {numbers}.")
    wanted, size = shape[0] * dim * width, data.stat().st_size
    if size != wanted:
        raise ValueError(f"'{data}' has {size} bytes, and '{described}' says {wanted}: {numbers}.")
    array = np.memmap(str(data), dtype, "r", shape=tuple(shape)) if size else np.empty(shape, dtype)
    return Column(data, array)


class RecSdkLayout(Layout):
    name = "rec-sdk"
    keys, rows, evicted = "key", "embedding", "evicted_key"

    def slot(self, name: str) -> str:
        if name in (self.keys, self.rows, self.evicted, ".", ".."):
            raise ValueError(f"Rec SDK's layout has no place for a slot named '{name}'.")
        return quote(name, safe="")

    def create(self, folder: Path, column: str, dim: int | None) -> ColumnWriter:
        return _Writer(folder / column, dim)

    def is_table(self, folder: Path) -> bool:
        parts = (folder / self.keys, folder / self.rows)
        return any(part.is_dir() and any(part.glob("slice*")) for part in parts)

    def is_partial(self, folder: Path) -> bool:
        return (folder / self.evicted).exists()

    def open(self, folder: Path, slots: Sequence[str]) -> TableFiles:
        names = [path.name for path in entries_of(folder)]
        folders = {slot: self.slot(slot) for slot in (*slots, *filter(names.count, SLOTS))}
        return TableFiles(
            _read(folder / self.keys, KEY),
            _read(folder / self.rows, VALUE),
            {slot: _read(folder / name, VALUE) for slot, name in folders.items()},
            skipped=[
                name for name in names if name not in (self.keys, self.rows, *folders.values())
            ],
        )

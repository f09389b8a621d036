"""NumPy's layout: each column is an .npy file."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Sequence
from urllib.parse import quote, unquote

import numpy as np

from mx_rec.saver.layouts.base import (
    Column,
    ColumnWriter,
    Layout,
    TableFiles,
    entries_of,
    regular_file,
)

_SLOT = "slot-"


class _Writer(ColumnWriter):
    def __init__(self, path: Path, dim: int | None) -> None:
        super().__init__(path.open("xb"), dim)
        self._start = self._write_header()

    def _write_header(self) -> int:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        self.file.seek(0)
        np.lib.format.write_array_header_1_0(self.file, header)
        return self.file.tell()

    def finish(self) -> None:
        end = self._write_header()
        assert end == self._start, "NumPy pads each of these headers to 128 bytes."


def _read(path: Path) -> Column:
    """Maps the file. That is impossible for an array of objects, so no pickle is ever loaded."""
    regular_file(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            array = np.lib.format.open_memmap(str(path), "r")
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
    return Column(path, array)


class NumpyLayout(Layout):
    name = "numpy"
    keys, rows, evicted = "keys.npy", "rows.npy", "evicted-keys.npy"
    history = ("history-keys.npy", "history-counts.npy", "history-stamps.npy")

    def slot(self, name: str) -> str:
        return f"{_SLOT}{quote(name, safe='')}.npy"

    def create(self, folder: Path, column: str, dim: int | None) -> ColumnWriter:
        return _Writer(folder / column, dim)

    def is_table(self, folder: Path) -> bool:
        return (folder / self.keys).exists() or (folder / self.rows).exists()

    def is_partial(self, folder: Path) -> bool:
        return (folder / self.evicted).exists()

    def open(self, folder: Path, slots: Sequence[str]) -> TableFiles:
        names = [path.name for path in entries_of(folder)]
        listed = (name for name in names if name.startswith(_SLOT) and name.endswith(".npy"))
        files = {unquote(name[len(_SLOT) : -len(".npy")]): name for name in listed}
        files.update((slot, self.slot(slot)) for slot in slots)
        history = self.history if set(self.history).intersection(names) else ()
        return TableFiles(
            _read(folder / self.keys),
            _read(folder / self.rows),
            {slot: _read(folder / name) for slot, name in files.items()},
            [_read(folder / name) for name in history],
            [
                name
                for name in names
                if name not in (self.keys, self.rows, *files.values(), *history)
            ],
        )

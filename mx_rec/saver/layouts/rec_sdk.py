"""Rec SDK's layout: each column is a folder, with raw values and their shape in two files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator, Sequence
from urllib.parse import quote, unquote

import numpy as np

from mx_rec.native import engine
from mx_rec.saver.errors import reported
from mx_rec.saver.layouts.base import KEY, ColumnWriter, Layout, TableSource
from mx_rec.saver.reading import Chunk, History, chunk_of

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


class _Table(TableSource):
    """With the saves that it lies on, and its rows on SSD. See ops/engine/checkpoint/rec_sdk."""

    def __init__(self, folder: Path, slots: Sequence[str], ssd_paths: Sequence[Path]) -> None:
        self._name = folder.name
        with reported():
            self._reader = engine.RecSdkReader(
                os.fsencode(folder.parent), folder.name, list(map(os.fsencode, ssd_paths)), slots
            )
        self._facts = facts = self._reader.describe()
        self.counters, self.state, self.clock = facts["counters"], facts["state"], facts["clock"]
        self.has_ssd: bool = facts["has_ssd"]

    @property
    def size(self) -> int:
        return self._facts["records"]

    @property
    def dim(self) -> int:
        return self._facts["dim"]

    @property
    def slot_names(self) -> list[str]:
        return [unquote(name.decode(errors="replace")) for name in self._facts["slots"]]

    def chunks(self) -> Iterator[Chunk]:
        with reported():
            for keys, records in iter(self._reader.next_records, None):
                yield chunk_of(keys, records, self.slot_names)

    def history_chunks(self) -> Iterator[History]:
        with reported():
            for entries in iter(self._reader.next_history, None):
                yield History(*entries)

    def notes(self, is_described: bool) -> list[str]:
        name, facts = self._name, self._facts
        notes = [f"'{os.fsdecode(path)}' was not imported." for path in facts["skipped"]]
        if is_described:
            return notes
        if facts["doubt"]:
            notes.append(os.fsdecode(facts["doubt"]))
        if not self.has_ssd:
            notes.append(
                f"No rows of '{name}' were found on SSD. If it had that tier, import it again with "
                "--ssd-data-path."
            )
        if facts["eviction_threshold"] > 0:
            notes.append(
                f"'{name}' had an eviction_threshold of {facts['eviction_threshold']}. The program "
                "that restores it sets its own."
            )
        return notes


class RecSdkLayout(Layout):
    name = "rec-sdk"
    keys, rows, evicted = "key", "embedding", "evicted_key"

    def __init__(self, ssd_paths: Sequence[Path] = ()) -> None:
        """Rows on SSD are looked for in `ssd_paths` first."""
        self._ssd_paths = ssd_paths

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

    def open(self, folder: Path, slots: Sequence[str]) -> _Table:
        return _Table(folder, [self.slot(slot) for slot in slots], self._ssd_paths)

"""Rec SDK's layout: each column is a folder, with raw values and their shape in two files."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterator, Sequence
from urllib.parse import quote, unquote

import numpy as np

from mx_rec.files import AnyPath
from mx_rec.native import engine
from mx_rec.saver.errors import reported
from mx_rec.saver.layouts.base import INTEGER, ColumnWriter, Layout, TableFacts, TableSource
from mx_rec.saver.reading import chunks_from, history_from


def folder_of(prefix: AnyPath) -> AnyPath:
    """Where Rec SDK keeps the tables of the TensorFlow checkpoint `prefix`."""
    return prefix.parent / f"sparse-{prefix.name}"


class RecSdkLayout(Layout):
    name = "rec-sdk"
    keys, rows, evicted = "key", "embedding", "evicted_key"

    def __init__(self, ssd_paths: Sequence[AnyPath] = ()) -> None:
        """Rows on SSD are looked for in `ssd_paths` first."""
        self._ssd_paths = ssd_paths

    def slot(self, name: str) -> str:
        if name in (self.keys, self.rows, self.evicted, ".", ".."):
            raise ValueError(f"Rec SDK's layout has no place for a slot named '{name}'.")
        return quote(name, safe="")

    @contextlib.contextmanager
    def create(self, path: Path, dim: int | None) -> Iterator[ColumnWriter]:
        path.mkdir()
        with (path / "slice.data").open("xb") as file:
            column = ColumnWriter(file, dim)
            yield column
        shape = np.array([*column.shape, column.dtype.itemsize], INTEGER)
        (path / "slice.attribute").write_bytes(shape.tobytes())

    def is_table(self, folder: AnyPath) -> bool:
        parts = (folder / self.keys, folder / self.rows)
        return any(part.is_dir() and any(part.glob("slice*")) for part in parts)

    def open(self, folder: AnyPath, described: TableFacts | None) -> TableSource:
        """With the saves that it lies on, and its rows on SSD. See ops/engine/checkpoint/rec_sdk."""
        known = [self.slot(slot) for slot in (described.slots if described else ())]
        row_wise = {self.slot(slot) for slot in (described.row_wise_slots if described else ())}
        ssd_paths = list(map(os.fsencode, self._ssd_paths))
        with reported():
            reader = engine.RecSdkReader(
                os.fsencode(folder.parent), folder.name, ssd_paths, known, row_wise
            )
        found = reader.describe()
        slots, narrow = (
            [unquote(name.decode(errors="replace")) for name in found[kind]]
            for kind in ("slots", "row_wise_slots")
        )
        counters, state = dict(found["counters"]), dict(found["state"])
        facts = TableFacts(
            found["records"], found["dim"], slots, counters, state=state, row_wise_slots=narrow
        )
        notes = [f"'{os.fsdecode(path)}' was not imported." for path in found["skipped"]]
        if described is None:
            notes += _doubts(folder.name, found)
        chunks = chunks_from(reader, facts.dim, facts.slot_widths)
        return TableSource(facts, chunks, history_from(reader), notes, found["clock"])


def _doubts(name: str, found: dict[str, Any]) -> Iterator[str]:
    if found["doubt"]:
        yield os.fsdecode(found["doubt"])
    if not found["has_ssd"]:
        yield (
            f"No rows of '{name}' were found on SSD. If it had that tier, import it again with "
            "--ssd-data-path."
        )
    if found["eviction_threshold"] > 0:
        yield (
            f"'{name}' had an eviction_threshold of {found['eviction_threshold']}. The program "
            "that restores it sets its own."
        )

"""`mx-rec checkpoint export`: a checkpoint's tables, or their changes, as plain arrays."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Sequence

import numpy as np

from mx_rec.saver import output
from mx_rec.saver.checkpoint import Checkpoint, Chunk, SavedTable
from mx_rec.saver.comparing import differing_rows
from mx_rec.saver.layouts import description
from mx_rec.saver.layouts.base import ColumnWriter, Layout
from mx_rec.saver.layouts.description import TableFacts


@dataclass(frozen=True)
class Exported:
    tables: dict[str, TableFacts]
    notes: list[str]


def folder_for(directory: Path, table: str) -> Path:
    if table in (".", "..") or "/" in table:
        raise ValueError(f"Table '{table}' cannot be exported: a folder cannot have that name.")
    return directory / table


def export_tables(
    checkpoint: Checkpoint,
    out: output.PathLike,
    layout: Layout,
    *,
    tables: Sequence[str] = (),
    since: Checkpoint | None = None,
    with_state: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Exported:
    """`with_state` adds what training goes on from: slots, counters and history."""
    chosen = {name: checkpoint.table(name) for name in tables or checkpoint.tables}
    if not chosen:
        raise ValueError(f"Checkpoint '{checkpoint.prefix}' has no tables.")
    if since is not None and with_state:
        raise ValueError("--since gives a server the rows alone. Leave out --training-state.")
    earlier = {} if since is None else since.tables
    notes = [
        f"Table '{name}' is no longer in the checkpoint. Drop all of its keys."
        for name in earlier
        if name not in checkpoint.tables and not tables
    ]
    facts = {}
    inputs = [source.prefix for source in (checkpoint, since) if source is not None]
    mark = [description.FILE]
    with output.new_directory(out, overwrite=overwrite, mark=mark, inputs=inputs) as work:
        for name, table in chosen.items():
            old = earlier.get(name)
            total = table.size + (old.size if old else 0)
            with output.progress(progress, name, total) as advance, contextlib.ExitStack() as files:
                writer = _TableWriter(layout, folder_for(work, name), table, files, advance)
                facts[name] = writer.whole(with_state) if since is None else writer.changes(old)
                writer.finish()
            if with_state and table.has_history and not layout.history:
                notes.append(f"This layout has no place for the counts and stamps of '{name}'.")
        description.write(work, layout.name, since.prefix if since else None, facts)
    return Exported(facts, notes)


class _TableWriter:
    def __init__(
        self,
        layout: Layout,
        folder: Path,
        table: SavedTable,
        files: contextlib.ExitStack,
        advance: Callable[[int], object],
    ) -> None:
        folder.mkdir()
        self._layout, self._folder, self._table = layout, folder, table
        self._files, self._advance = files, advance
        self._columns: list[ColumnWriter] = []
        self._keys = self._column(layout.keys)
        self._rows = self._column(layout.rows, table.dim)

    def _column(self, name: str, dim: int | None = None) -> ColumnWriter:
        column = self._layout.create(self._folder, name, dim)
        self._files.enter_context(column.file)
        self._columns.append(column)
        return column

    def _chunks(self, table: SavedTable) -> Iterator[Chunk]:
        for chunk in table.chunks():
            yield chunk
            self._advance(len(chunk.keys))

    def whole(self, with_state: bool) -> TableFacts:
        table, layout = self._table, self._layout
        names = table.slots if with_state else ()
        slots = {name: self._column(layout.slot(name), table.dim) for name in names}
        for chunk in self._chunks(table):
            self._keys.add(chunk.keys)
            self._rows.add(chunk.rows)
            for name, column in slots.items():
                column.add(chunk.slots[name])
        if with_state and table.has_history and layout.history:
            keys, counts, stamps = map(self._column, layout.history)
            for history in table.history():
                keys.add(history.keys)
                counts.add(history.counts)
                stamps.add(history.stamps)
        counters = dict(table.counters) if with_state else {}
        state = dict(table.state) if with_state and layout.history else {}
        count, key_type = self._keys.count, table.key_type
        return TableFacts(
            count, table.dim, list(slots), counters, table.seed, None, key_type, state
        )

    def changes(self, old: SavedTable | None) -> TableFacts:
        table = self._table
        if old is not None and old.dim != table.dim:
            raise ValueError(
                f"Table '{table.name}' has dim {table.dim}, and had {old.dim} in '{old.prefix}'. "
                "Export it whole."
            )
        if old is not None and {old.key_type, table.key_type} == {"integer", "string"}:
            raise ValueError(
                f"Table '{table.name}' has {table.key_type} keys, and had {old.key_type} keys in "
                f"'{old.prefix}'. Export it whole."
            )
        evicted = self._column(self._layout.evicted)
        kept = self._write_changed(old)
        if old is not None and kept < old.size:
            index = table.index()
            for chunk in self._chunks(old):
                evicted.add(chunk.keys[~index.lookup(chunk.keys)[1]])
        return TableFacts(
            self._keys.count,
            table.dim,
            seed=table.seed,
            evicted=evicted.count,
            key_type=table.key_type,
        )

    def _write_changed(self, old: SavedTable | None) -> int:
        """Gives how many keys are in both."""
        index, kept = None if old is None else old.index(), 0
        for chunk in self._chunks(self._table):
            changed = np.ones(len(chunk.keys), bool)
            if index is not None:
                before, found = index.lookup(chunk.keys)
                changed = ~found | differing_rows(before.rows, chunk.rows)
                kept += int(found.sum())
            self._keys.add(chunk.keys[changed])
            self._rows.add(chunk.rows[changed])
        return kept

    def finish(self) -> None:
        for column in self._columns:
            column.finish()

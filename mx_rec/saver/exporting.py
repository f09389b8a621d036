"""`mx-rec checkpoint export`: a checkpoint's tables, or their changes, as plain arrays."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence, cast

from mx_rec.files import SomePath
from mx_rec.saver import output
from mx_rec.saver.changes import TableChanges, write_dense
from mx_rec.saver.checkpoint import Checkpoint, Chunk, SavedTable
from mx_rec.saver.layouts import description, versions
from mx_rec.saver.layouts.base import ColumnWriter, Layout, TableFacts
from mx_rec.saver.reading import widths_of

_UPDATES = "updates"  # The one state that is not about counts and stamps.


@dataclass(frozen=True)
class Exported:
    tables: dict[str, TableFacts]
    notes: list[str]
    dense_variables: int = 0


def folder_for(directory: SomePath, table: str) -> SomePath:
    if table in (".", "..") or "/" in table:
        raise ValueError(f"Table '{table}' cannot be exported: a folder cannot have that name.")
    return cast(SomePath, directory / table)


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
    """Writes tables as plain arrays, as `mx-rec checkpoint export` does.

    Args:
        checkpoint, tables: What to export: an opened checkpoint, and the names if not all.
        out, overwrite, progress: As for `freeze`.
        layout: `mx_rec.saver.importing.LAYOUTS[name]`, for "numpy", "parquet" or "rec-sdk".
        since: An earlier checkpoint. Only the keys that have changed or gone since are written, and
            without `tables`, the dense variables that have changed. `apply_changes` takes them.
        with_state: Adds what training goes on from: slots, counters and history.

    Returns:
        `tables`, with each one's `keys`, `dim`, `value_dtype` and `slots`; `notes` on what was left
        out; and the number of `dense_variables` written.

    Example:
        >>> from mx_rec.saver import checkpoint, importing
        >>> done = export_tables(checkpoint.open_checkpoint("run"), "out", importing.LAYOUTS["numpy"])
        >>> np.load("out/items/rows.npy").shape
        (3, 2)
    """
    chosen = {name: checkpoint.table(name) for name in tables or checkpoint.tables}
    if not chosen:
        raise ValueError(f"Checkpoint '{checkpoint.source}' has no tables.")
    if since is not None and with_state:
        raise ValueError("--since gives a server the rows alone. Leave out --training-state.")
    earlier = {} if since is None else since.tables
    notes = [
        f"Table '{name}' is no longer in the checkpoint. Drop all of its keys."
        for name in earlier
        if name not in checkpoint.tables and not tables
    ]
    facts, steps, dense = {}, {}, {}
    inputs = [one.source for one in (checkpoint, since) if one is not None]
    with output.new_directory(out, overwrite, [description.FILE], inputs) as work:
        for name, table in chosen.items():
            old = earlier.get(name)
            total = table.size + (old.size if old else 0)
            with output.progress(progress, name, total) as advance, contextlib.ExitStack() as files:
                writer = _TableWriter(layout, folder_for(work, name), table, files, advance)
                if since is None:
                    facts[name] = writer.whole(with_state)
                else:
                    facts[name], steps[name] = writer.changes(old)
            layout.finish(writer.folder)
            if with_state and table.has_history and not layout.history:
                notes.append(f"This layout has no place for the counts and stamps of '{name}'.")
            if table.keep_strings and not layout.strings:
                notes.append(f"This layout has no place for the strings of '{name}'.")
        if since is not None:
            dense = {} if tables else write_dense(since, checkpoint, work)
            versions.write(work / versions.FILE, versions.Steps(layout.name, steps, dense))
        description.write(
            work / description.FILE, layout.name, since.source if since else None, facts
        )
    return Exported(facts, notes, sum(step.file is not None for step in dense.values()))


@dataclass
class _TableWriter:
    layout: Layout
    folder: Path
    table: SavedTable
    files: contextlib.ExitStack
    advance: output.Advance

    def __post_init__(self) -> None:
        self.folder.mkdir()
        self._keys = self._column(self.layout.keys)
        self._rows = self._column(self.layout.rows, self.table.dim)
        self._add_strings = None
        if self.table.keep_strings and self.layout.strings:
            self._add_strings = self.files.enter_context(self.layout.create_strings(self.folder))

    def _add(self, chunk: Chunk, which: Any = slice(None)) -> None:
        self._keys.add(chunk.keys[which])
        self._rows.add(chunk.rows[which])
        if self._add_strings is not None and chunk.strings is not None:
            self._add_strings(chunk.strings[which])

    def _column(self, name: str, dim: int | None = None) -> ColumnWriter:
        return self.files.enter_context(self.layout.create(self.folder / name, dim))

    def _chunks(self, table: SavedTable) -> Iterator[Chunk]:
        for chunk in table.chunks():
            yield chunk
            self.advance(len(chunk.keys))

    def whole(self, with_state: bool) -> TableFacts:
        table, layout = self.table, self.layout
        widths = widths_of(table) if with_state else {}
        slots = {name: self._column(layout.slot(name), width) for name, width in widths.items()}
        for chunk in self._chunks(table):
            self._add(chunk)
            for name, column in slots.items():
                column.add(chunk.slots[name])
        if with_state and table.has_history and layout.history:
            keys, counts, stamps = map(self._column, layout.history)
            for history in table.history():
                keys.add(history.keys)
                counts.add(history.counts)
                stamps.add(history.stamps)
        counters = dict(table.counters) if with_state else {}
        kept = table.state if layout.history else set(table.state) & {_UPDATES}
        state = {name: table.state[name] for name in kept} if with_state else {}
        row_wise = list(table.row_wise_slots) if with_state else []
        return self._facts(
            slots=list(slots), counters=counters, state=state, row_wise_slots=row_wise
        )

    def changes(self, old: SavedTable | None) -> tuple[TableFacts, versions.TableStep]:
        changes = TableChanges(old, self.table, self.advance)
        evicted = self._column(self.layout.evicted)
        for chunk, changed in changes.written():
            self._add(chunk, changed)
        for keys in changes.evicted():
            evicted.add(keys)
        step = versions.TableStep(
            since=None if old is None else versions.of_table(old),
            until=versions.of_table(self.table),
            seed=versions.seed_of(self.table),
            checksums=[column.checksum for column in (self._keys, self._rows, evicted)],
        )
        return self._facts(evicted=evicted.count), step

    def _facts(self, **more: Any) -> TableFacts:
        table, count = self.table, self._keys.count
        more.update(keep_strings=self._add_strings is not None, value_dtype=table.value_dtype)
        return TableFacts(count, table.dim, seed=table.seed, key_type=table.key_type, **more)

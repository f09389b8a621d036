"""What `checkpoint export --since` ships: the rows and dense variables that a server lacks."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

import numpy as np

from mx_rec.saver import bundle, reading
from mx_rec.saver.checkpoint import Checkpoint, Chunk, SavedTable
from mx_rec.saver.comparing import differing_rows
from mx_rec.saver.freezing.rows import Served
from mx_rec.saver.layouts import versions
from mx_rec.saver.output import Advance


class TableChanges:
    """Takes a server from the rows of `old` to those of `new`. Read `written`, and then `evicted`."""

    def __init__(self, old: SavedTable | None, new: SavedTable, advance: Advance) -> None:
        _check_comparable(old, new)
        self._old, self._new, self._advance = old, new, advance
        self._increments = None
        if old is not None and not any(one.state.get("hidden_below") for one in (old, new)):
            self._increments = reading.Increments.between(old, new)
        self._written = [np.empty(0, np.int64)]
        self._kept = 0

    def written(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Chunks of the new table, each with a mask of the keys to ship."""
        if self._increments is None:
            yield from self._differing()
            return
        for chunk in self._increments.chunks():
            self._written.append(chunk.keys)
            yield chunk, np.ones(len(chunk.keys), bool)
            self._advance(len(chunk.keys))

    def evicted(self) -> Iterator[np.ndarray]:
        if self._increments is not None:
            yield np.setdiff1d(self._increments.removed(), np.concatenate(self._written))
        elif self._old is not None and self._kept < self._old.size:
            old, new, index = _served(self._old), _served(self._new), self._new.index()
            for chunk in self._old.chunks():
                stays = index.lookup(chunk.keys)[1] & new.shows(chunk.keys)
                yield chunk.keys[old.shows(chunk.keys) & ~stays]
                self._advance(len(chunk.keys))

    def _differing(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        new = _served(self._new)
        before = None if self._old is None else (_served(self._old), self._old.index())
        for chunk in self._new.chunks():
            is_wanted = new.shows(chunk.keys)
            if before is not None:
                old, index = before
                earlier, found = index.lookup(chunk.keys)
                is_kept = found & old.shows(chunk.keys) & is_wanted
                self._kept += int(is_kept.sum())
                differs = differing_rows(earlier.rows, chunk.rows)
                if chunk.strings is not None:  # A key's string may come later than its row.
                    differs |= chunk.strings != (
                        b"" if earlier.strings is None else earlier.strings
                    )
                is_wanted &= ~is_kept | differs
            yield chunk, is_wanted
            self._advance(len(chunk.keys))


def _served(table: SavedTable) -> Served:
    return Served(table.name, table.dim, table)


def _check_comparable(old: SavedTable | None, new: SavedTable) -> None:
    if old is not None and old.dim != new.dim:
        raise ValueError(
            f"Table '{new.name}' has dim {new.dim}, and had {old.dim} in '{old.prefix}'. "
            "Export it whole."
        )
    if old is not None and {old.key_type, new.key_type} == {"integer", "string"}:
        raise ValueError(
            f"Table '{new.name}' has {new.key_type} keys, and had {old.key_type} keys in "
            f"'{old.prefix}'. Export it whole."
        )


def write_dense(old: Checkpoint, new: Checkpoint, out: Path) -> dict[str, versions.VariableStep]:
    """Describes each variable of numbers, and writes those that differ."""
    before, after = bundle.DenseVariables(old.prefix), bundle.DenseVariables(new.prefix)
    known, full_names = set(before.names), after.full_names()
    steps = {}
    for number, name in enumerate(after.names):
        value = after.read(name)
        if value.dtype.kind not in versions.NUMBERS:
            continue
        since = versions.of_array(before.read(name)) if name in known else None
        until = versions.of_array(value)
        file = None if since == until else f"{versions.DENSE_FOLDER}/{number}.npy"
        if file is not None:
            (out / versions.DENSE_FOLDER).mkdir(exist_ok=True)
            np.save(out / file, value)
        steps[name] = versions.VariableStep(
            since, until, value.dtype.name, list(value.shape), full_names.get(name, name), file
        )
    return steps

"""Checks an edit, writes the row files that it changes, and then commits it in one step."""

from __future__ import annotations

import contextlib
import operator
import os
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np

from mx_rec.config.table import MAX_DIM
from mx_rec.native import engine
from mx_rec.saver import output, records
from mx_rec.saver.editing import options, sources, swap, targets
from mx_rec.saver.editing.targets import Target
from mx_rec.saver.errors import CheckpointError, reported
from mx_rec.saver.reading import NO_TIME, SavedTable

_EXAMPLES = 5


@dataclass(frozen=True)
class TableChange:
    keys: int
    dim: int
    value_dtype: str
    clock: int | None
    removed: int
    replaced: int
    added: int
    changed: bool


@dataclass(frozen=True)
class Edited:
    checkpoints: dict[str, dict[str, TableChange]]
    not_found: dict[str, int]
    stray_files: list[str]
    notes: list[str]


def edit_checkpoint(
    path: output.PathLike,
    *,
    remove: Mapping[str, Any] | None = None,
    assign: Mapping[str, Any] | None = None,
    resize: Mapping[str, int] | None = None,
    clock: Mapping[str, int] | None = None,
    value_dtype: Mapping[str, Any] | None = None,
    stddev: float = 0.0,
    all_checkpoints: bool = False,
    progress: bool = False,
) -> Edited:
    """Changes saved tables in place, whole or not at all, as `mx-rec checkpoint edit` does.

    Args:
        path, all_checkpoints: As for `open_checkpoint`; and whether to edit all in its directory.
        remove: For each table's name, a list of keys, or the path of a file of them.
        assign: For each, a pair of keys and rows, or the path of a file of them.
        resize, stddev: For each, the new dim; and the deviation of the weights in new columns.
        clock: For each, the time that eviction goes by.
        value_dtype: For each, float32, bfloat16 or float16. Its rows are rounded to nearest.
        progress: As for `freeze`.

    Returns:
        `checkpoints`, `not_found`, `stray_files` and `notes`. See docs/cli.md#edit-checkpoint.

    Raises:
        ValueError, OSError, CheckpointError: The edit or a file is at fault. Nothing has changed.

    Example:
        >>> done = edit_checkpoint("run", remove={"items": [1, 9]}, all_checkpoints=True)
        >>> done.checkpoints["run/model-1"]["items"].removed, done.not_found
        (1, {'items': 1})
    """
    request = _Request(
        remove or {}, assign or {}, resize or {}, clock or {}, value_dtype or {}, stddev
    )
    directory, name = targets.locate(path, all_checkpoints)
    notes: list[str] = []
    with swap.swap_in(directory) as new_files:
        names = [name] if name else targets.names_in(directory)
        opened = [targets.open_target(directory / each) for each in names]
        edits = [_TableEdit(table, request, opened, notes) for table in request.tables]
        try:
            changes = {str(one.path): _stage(one, edits, new_files, progress) for one in opened}
            for target in opened:
                target.check_unchanged()
            if all_checkpoints and targets.names_in(directory) != names:
                raise targets.running_job(directory)
            new_files.commit()
        except BaseException:
            with contextlib.suppress(CheckpointError):
                _tidy(opened)
            raise
        try:
            _tidy(opened)
            if all_checkpoints:
                with reported():
                    engine.collect_orphans(os.fsencode(directory / names[0]))
        except CheckpointError as error:
            notes.append(f"The edit is made, but older files are left. {error}")
        erases = all_checkpoints and bool(request.remove)
        strays = targets.stray_files(directory, set(request.remove)) if erases else []
    for edit in edits:
        notes += edit.closing_notes()
    if erases:
        notes += [
            f"'{folder}' has tables of its own, and was not edited. Edit or delete it too."
            for folder in targets.places_below(directory)
        ]
    elif request.remove and len(targets.names_in(directory)) > 1:
        notes.append(
            f"The other checkpoints of '{directory}' were not edited. --all edits them too."
        )
    not_found = {edit.name: len(edit.missing()) for edit in edits if edit.name in request.remove}
    return Edited(changes, not_found, strays, notes)


@dataclass(frozen=True)
class _Request:
    remove: Mapping[str, Any]
    assign: Mapping[str, Any]
    resize: Mapping[str, int]
    clock: Mapping[str, int]
    value_dtype: Mapping[str, Any]
    stddev: float

    def __post_init__(self) -> None:
        for name in ("remove", "assign", "resize", "clock", "value_dtype"):
            if not isinstance(getattr(self, name), Mapping):
                raise TypeError(f"{name} must be a dict by the names of tables.")
        if not self.tables:
            raise ValueError(
                "There is nothing to edit. Give --remove, --assign, --resize, --dtype or --clock."
            )
        for table, dim in self.resize.items():
            if not 1 <= operator.index(dim) <= MAX_DIM:
                raise ValueError(f"The dim of table '{table}' must be 1 to {MAX_DIM}, not {dim}.")
        for table, time in self.clock.items():
            if not NO_TIME < operator.index(time) < 2**63:
                raise ValueError(f"The clock of table '{table}' must be an int64, not {time}.")
        if not 0 <= self.stddev < 1e30:
            raise ValueError(f"--stddev must be a finite number, 0 or more, not {self.stddev}.")
        if self.stddev and not self.resize:
            raise ValueError("--stddev is for the columns that --resize adds. Give that too.")

    @property
    def tables(self) -> list[str]:
        return list(
            dict.fromkeys(
                [*self.remove, *self.assign, *self.resize, *self.clock, *self.value_dtype]
            )
        )


class _TableEdit:
    """One table's part of the request, checked against every checkpoint that has the table."""

    def __init__(
        self, name: str, request: _Request, opened: Sequence[Target], notes: list[str]
    ) -> None:
        self.name, self._dim, self._clock = name, request.resize.get(name), request.clock.get(name)
        self._dtype = None
        if name in request.value_dtype:
            self._dtype = records.dtype_name(
                f"The dtype of table '{name}'", request.value_dtype[name]
            )
        holders = [one for one in opened if name in one.checkpoint.tables]
        latest = (holders or opened)[0].checkpoint.table(name)
        saved = [one.checkpoint.table(name) for one in holders]
        notes += [f"'{one.path}' has no table '{name}'." for one in opened if one not in holders]
        self._check(holders, saved, has_keys=name in (*request.remove, *request.assign))
        typed = next((table for table in saved if table.key_type), latest)
        self._removed = sources.keys_to_remove(request.remove.get(name, []), typed, notes)
        given = request.assign.get(name, ([], []))
        assigned, rows = sources.rows_to_assign(given, typed, self._dim or latest.dim, notes)
        both = np.flatnonzero(np.isin(assigned.keys, self._removed.keys))
        if len(both):
            raise ValueError(
                f"Key {assigned.shown(both[0])} of table '{name}' is both to be removed and to be "
                "assigned. Choose one."
            )
        for option, keys in (("remove", self._removed), ("assign", assigned)):
            if name in getattr(request, option) and not len(keys.keys):
                notes.append(f"The list of keys to {option} is empty for table '{name}'.")

        self._grows = self._dim is not None and any(table.dim < self._dim for table in saved)
        self._has_added, self._stddev = False, request.stddev
        self._slot_values: dict[str, float] = {}
        self._guessed: list[str] = []
        for holder, table in zip(holders, saved) if self._grows or len(assigned.keys) else ():
            if set(table.slots) - set(self._slot_values):
                values, guessed = options.slot_values(table, holder.is_of_keras)
                self._guessed += [slot for slot in guessed if slot not in self._slot_values]
                self._slot_values = {**values, **self._slot_values}
        with reported():
            self._editor = engine.CheckpointEditor(
                self._removed.keys,
                assigned.keys,
                assigned.strings.tolist(),
                rows,
                self._dim,
                self._stddev,
                self._slot_values,
                self._clock,
                max(map(options.least_count, saved), default=0) if len(assigned.keys) else 0,
                self._dtype,
            )

    def _check(
        self, holders: Sequence[Target], saved: Sequence[SavedTable], has_keys: bool
    ) -> None:
        if has_keys and {"integer", "string"} <= {table.key_type for table in saved}:
            raise ValueError(
                f"Table '{self.name}' has integer keys in some of the checkpoints, and strings in "
                "others. Edit them one by one."
            )
        if self._clock is not None and not any(table.has_history for table in saved):
            raise ValueError(
                f"Table '{self.name}' keeps no timestamps, so it has no clock. Only a table with "
                "admission or eviction has one."
            )
        for holder, table in zip(holders, saved):
            if self._dim not in (None, table.dim) and holder.has_model():
                raise ValueError(
                    f"'{holder.path}' comes with a model whose table '{self.name}' has dim "
                    f"{table.dim}, and would no longer load. Resize a checkpoint, or a file of "
                    "weights alone."
                )
            if self._dtype not in (None, table.value_dtype) and holder.has_model():
                raise ValueError(
                    f"'{holder.path}' comes with a model whose table '{self.name}' stores "
                    f"{table.value_dtype}, and would do so again once it is loaded. Change the dtype "
                    "of a checkpoint, or of a file of weights alone."
                )

    def apply(self, table: SavedTable, advance: output.Advance) -> tuple[bytes, TableChange]:
        with reported():
            manifest, removed, replaced, added = self._editor.apply(
                os.fsencode(table.prefix), table.manifest, advance
            )
        self._has_added |= added > 0
        size, dim = table.size - removed + added, self._dim or table.dim
        clock = self._clock if self._clock is not None and table.has_history else table.clock
        changed = manifest != table.manifest
        dtype = self._dtype or table.value_dtype
        return manifest, TableChange(size, dim, dtype, clock, removed, replaced, added, changed)

    def missing(self) -> np.ndarray:
        return np.flatnonzero(~np.array(self._editor.found(), bool))

    def closing_notes(self) -> list[str]:
        notes, missing = [], self.missing()
        if len(missing):
            shown = [
                *map(self._removed.shown, missing[:_EXAMPLES]),
                *["..."][: len(missing) > _EXAMPLES],
            ]
            notes.append(
                f"Table '{self.name}' did not have {len(missing):,} of the {len(self._removed.keys):,} "
                f"keys to remove: {', '.join(shown)}"
            )
        if self._guessed and (self._grows or self._has_added):
            values = ", ".join(f"{slot} at {self._slot_values[slot]:.3g}" for slot in self._guessed)
            notes.append(
                f"The checkpoint does not say how the slots of '{self.name}' start. What is new in it "
                f"has {values}."
            )
        if self._grows and not self._stddev:
            notes.append(
                f"The new columns of '{self.name}' are zeros. If the model multiplies them only by "
                "other new columns, they never learn: give --stddev."
            )
        return notes


def _stage(
    target: Target, edits: Sequence[_TableEdit], new_files: swap.Swap, progress: bool
) -> dict[str, TableChange]:
    changes, manifests = {}, {}
    for edit in edits:
        table = target.checkpoint.tables.get(edit.name)
        if table is not None:
            label, total = f"{target.path.name} {edit.name}", 2 * sum(table.files.values())
            with output.progress(progress, label, total, "B") as advance:
                manifest, changes[edit.name] = edit.apply(table, advance)
            if manifest != table.manifest:
                manifests[table.manifest] = manifest
    if manifests:
        target.stage(new_files, manifests)
    return changes


def _tidy(opened: Sequence[Target]) -> None:
    for target in opened:
        targets.remove_unlisted(target)

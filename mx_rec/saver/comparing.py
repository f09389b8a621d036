"""`mx-rec checkpoint diff`: what two checkpoints hold, however their files are laid out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

import numpy as np

from mx_rec.saver import output
from mx_rec.saver.bundle import DenseVariables
from mx_rec.saver.checkpoint import Checkpoint, SavedTable
from mx_rec.saver.reading import widths_of
from mx_rec.saver.records import slot_labels


@dataclass
class TableDifference:
    added: int = 0
    removed: int = 0
    changed: int = 0  # Keys in both whose rows differ in any bit.
    slots_changed: int = 0
    max_abs_change: float = 0.0  # Over finite values.
    other: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Difference:
    tables: dict[str, TableDifference]
    dense: dict[str, str]  # "added", "removed" or "changed", for the variables that differ.

    @property
    def differs(self) -> bool:
        return bool(self.dense) or any(t != TableDifference() for t in self.tables.values())


def differing_rows(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """By their bits, so that a NaN equals itself."""
    return np.asarray((before.view(np.int32) != after.view(np.int32)).any(axis=1))


def compare(
    old: Checkpoint, new: Checkpoint, *, tables: Sequence[str] = (), progress: bool = False
) -> Difference:
    """With `tables`, those alone."""
    differences = {}
    for name in tables or sorted({*old.tables, *new.tables}):
        before, after = old.tables.get(name), new.tables.get(name)
        if before is None:
            added = new.table(name).size
            differences[name] = TableDifference(added=added, other=["the table was added"])
        elif after is None:
            removed = before.size
            differences[name] = TableDifference(removed=removed, other=["the table was removed"])
        else:
            with output.progress(progress, name, after.size) as advance:
                differences[name] = _compare_table(before, after, advance)
    return Difference(differences, {} if tables else _compare_dense(old.prefix, new.prefix))


def _compare_table(old: SavedTable, new: SavedTable, advance: output.Advance) -> TableDifference:
    result, index = TableDifference(), old.index()
    shared_slots = dict(widths_of(old).items() & widths_of(new).items())
    for chunk in new.chunks():
        before, found = index.lookup(chunk.keys)
        result.added += int((~found).sum())
        advance(len(found))
        if old.dim != new.dim:
            result.changed += int(found.sum())
            continue
        changed = found & differing_rows(before.rows, chunk.rows)
        result.changed += int(changed.sum())
        with np.errstate(invalid="ignore"):
            steps = np.abs(chunk.rows[changed].astype(np.float64) - before.rows[changed])
        result.max_abs_change = float(steps[np.isfinite(steps)].max(initial=result.max_abs_change))
        slots_changed = np.zeros_like(found)
        for slot in shared_slots:
            slots_changed |= differing_rows(before.slots[slot], chunk.slots[slot])
        result.slots_changed += int((slots_changed & found).sum())
    result.removed = old.size - (new.size - result.added)
    for what, was, now in (
        ("dim", old.dim, new.dim),
        ("dtype", old.value_dtype, new.value_dtype),
        ("slots", *(slot_labels(sorted(one.slots), one.row_wise_slots) for one in (old, new))),
        ("counters", dict(old.counters), dict(new.counters)),
        ("seed", old.seed, new.seed),
        ("key type", old.key_type or new.key_type, new.key_type or old.key_type),
        ("keep_strings", old.keep_strings, new.keep_strings),
        ("thresholds", _thresholds(old), _thresholds(new)),
    ):
        if was != now:
            result.other.append(f"{what}: {was} -> {now}")
    if _history_digest(old) != _history_digest(new):
        result.other.append("counts or stamps changed")
    return result


def _thresholds(table: SavedTable) -> dict[str, int]:
    names = ("access_threshold", "counting_stopped")
    return {name: table.state[name] for name in names if name in table.state}


def _history_digest(table: SavedTable) -> int:
    """A sum of 64-bit hashes, one for each entry, which their order does not change."""
    total = 0
    for history in table.history():
        hashes = np.zeros(len(history.keys), np.uint64)
        for column in (history.keys, history.counts, history.stamps):
            hashes += column.astype(np.uint64) + np.uint64(1)
            for _ in range(2):
                hashes *= np.uint64(0x9E3779B97F4A7C15)
                hashes ^= hashes >> np.uint64(32)
        total += int(hashes.sum())
    return total % 2**64


def _compare_dense(old_prefix: str, new_prefix: str) -> dict[str, str]:
    old, new = DenseVariables(old_prefix), DenseVariables(new_prefix)
    verdicts = dict.fromkeys(set(new.names) - set(old.names), "added")
    verdicts.update(dict.fromkeys(set(old.names) - set(new.names), "removed"))
    for name in set(old.names) & set(new.names):
        if _contents(old.read(name)) != _contents(new.read(name)):
            verdicts[name] = "changed"
    return dict(sorted(verdicts.items()))


def _contents(array: np.ndarray) -> object:
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()

"""The keys to remove and the rows to assign, from files of any kind. See docs/cli.md."""

from __future__ import annotations

import itertools
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple, cast

import numpy as np

from mx_rec import files
from mx_rec.config.strings import SMALL
from mx_rec.saver import output, reading
from mx_rec.saver.editing import text
from mx_rec.saver.layouts import base, description, npy, parquet
from mx_rec.saver.reading import SavedTable

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


class Files(tuple):
    """Several paths that count as one file."""


class Keys(NamedTuple):
    keys: np.ndarray
    strings: np.ndarray  # Of bytes, which are empty where a key came as a number.

    def shown(self, index: int) -> str:
        string = self.strings[index].decode(errors="backslashreplace")
        return repr(string) if string else str(self.keys[index])


def keys_to_remove(given: Any, table: SavedTable, notes: list[str]) -> Keys:
    """Each once, in the order given."""
    if not _paths_in(given):
        found = [_parsed(given, "the list of keys", table)]
    else:
        has_strings = table.key_type == "string"
        found = [
            _parsed(read_keys(path, has_strings, notes), f"'{path}'", table)
            for path in _paths_in(given)
        ]
    keys, strings = _joined(found)
    firsts = np.sort(np.unique(keys, return_index=True)[1])
    return Keys(keys[firsts], strings[firsts])


def rows_to_assign(
    given: Any, table: SavedTable, dim: int, notes: list[str]
) -> tuple[Keys, np.ndarray]:
    """The rows are mapped from a temporary file, so they need not fit in RAM."""
    if _paths_in(given):
        sources = [(f"'{path}'", _read_rows(path, table, dim, notes)) for path in _paths_in(given)]
    elif isinstance(given, (tuple, list)) and len(given) == 2:
        sources = [("the pair given", iter([(given[0], None, given[1])]))]
    else:
        raise ValueError(f"To assign to table '{table.name}', give a file, or a pair (keys, rows).")
    found = []
    with tempfile.TemporaryFile(prefix="mx_rec-") as spool:
        for source, chunks in sources:
            for values, strings, rows in chunks:
                keys = _parsed(values, source, table)
                if strings is not None and table.key_type == "integer":
                    raise ValueError(
                        f"The keys of {source} are strings, and table '{table.name}' has integer keys."
                    )
                found.append(keys if strings is None else _with_strings(keys, strings, source))
                spool.write(_checked(rows, found[-1], dim, source, table.name).tobytes())
        spool.flush()
        keys = _joined(found)
        shape = (len(keys.keys), dim)
        rows = np.memmap(spool, np.float32, "r", shape=shape) if shape[0] else np.zeros(shape)
    _, firsts, counts = np.unique(keys.keys, return_index=True, return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"Key {keys.shown(firsts[counts > 1].min())} has several rows in "
            f"{' and '.join(source for source, _ in sources)}. Keep one."
        )
    return keys, rows


def read_keys(path: files.AnyPath, has_strings: bool, notes: list[str]) -> Any:
    """Integers, or strings as bytes. It needs no TensorFlow, unless the path is remote."""
    if _suffix(path) == parquet.SUFFIX or (
        path.is_dir() and parquet.ParquetLayout().is_table(path)
    ):
        return parquet.read_keys(path)
    if _suffix(path) == ".npy":
        return np.array(npy.mapped(path))
    with files.local_copy(base.regular_file(path)) as local:
        if _suffix(path) == ".npz":
            return _archived(local, path, ["keys"])[0]
        lines = text.lines_of(local, str(path))
        if has_strings:
            return np.array(text.string_keys(lines, _suffix(path) == ".csv", notes), object)
        return text.integer_keys(lines, notes)


def _paths_in(given: Any) -> list[files.AnyPath]:
    if isinstance(given, (str, bytes, os.PathLike)):
        given = Files([given])
    return list(map(files.path_of, given)) if isinstance(given, Files) else []


def _suffix(path: files.AnyPath) -> str:
    if path.suffix.lower() in _SPREADSHEETS:
        raise ValueError(f"'{path}' is a workbook. Save its sheet as \"CSV UTF-8\", and give that.")
    return path.suffix.lower()


def _with_strings(keys: Keys, strings: np.ndarray, source: str) -> Keys:
    own = reading.keys_of(source, "string", strings)[0]
    wrong = np.flatnonzero((own != keys.keys) & (own != -1))
    if len(wrong):
        raise ValueError(
            f"Key {keys.keys[wrong[0]]} of {source} is not the fingerprint of its string, "
            f"{strings[wrong[0]][:100]!r}. Keep the keys and the strings in one order."
        )
    return keys._replace(strings=strings)


def _joined(parts: Iterable[Keys]) -> Keys:
    none = Keys(np.zeros(0, np.int64), np.zeros(0, object))
    return Keys(*map(np.concatenate, zip(none, *parts)))


def _read_rows(
    path: files.AnyPath, table: SavedTable, dim: int, notes: list[str]
) -> Iterator[tuple[Any, Any, Any]]:
    """Keys, their strings or None, and their rows."""
    if path.is_dir() or _suffix(path) == parquet.SUFFIX:
        yield from _exported_rows(path, table.name, notes)
        return
    with files.local_copy(base.regular_file(path)) as local:
        if _suffix(path) == ".npy":
            raise ValueError(
                f"'{path}' is one array, and assigning takes two. Give a folder with keys.npy and "
                "rows.npy, or a file from numpy.savez(path, keys=..., rows=...)."
            )
        if _suffix(path) == ".npz":
            keys, rows = _archived(local, path, ["keys", "rows"])
            yield keys, None, rows
            return
        lines = text.keyed_rows(
            text.lines_of(local, str(path)), dim, table.key_type == "string", notes
        )
        for batch in iter(lambda: list(itertools.islice(lines, 1024)), []):
            yield [key for key, _ in batch], None, [row for _, row in batch]


def _exported_rows(
    path: files.AnyPath, name: str, notes: list[str]
) -> Iterator[tuple[Any, Any, Any]]:
    from mx_rec.saver import importing

    output.check_complete(path)
    folder = path / name if path.is_dir() and importing.layout_of(path) is None else path
    layout = importing.layout_of(folder)
    if layout is None:
        raise ValueError(
            f"'{path}' holds no rows for table '{name}'. Give a folder with keys.npy and rows.npy, "
            "or an export."
        )
    source = layout.open(folder, description.read(folder.parent).get(folder.name))
    if (folder / layout.evicted).exists():
        notes.append(f"The evicted keys of '{folder}' were not removed. Give them to --remove.")
    if source.facts.slots:
        notes.append(f"Only the rows of '{folder}' were assigned, and not its slots.")
    for chunk in source.chunks:
        yield chunk.keys, chunk.strings, chunk.rows


def _archived(local: Path, path: files.AnyPath, names: list[str]) -> list[np.ndarray]:
    try:
        with np.lib.npyio.NpzFile(cast(Any, str(local)), allow_pickle=False) as archive:
            is_lone = len(names) == len(archive.files) == 1
            return [np.asarray(archive[name]) for name in (archive.files if is_lone else names)]
    except (KeyError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        arguments = ", ".join(f"{name}=..." for name in names)
        raise ValueError(
            f"Cannot read '{path}' ({error}). Write it with numpy.savez(path, {arguments}). Pickled "
            "objects are never loaded."
        ) from None


def _parsed(values: Any, source: str, table: SavedTable) -> Keys:
    if not isinstance(values, np.ndarray):
        values = list(values) if isinstance(values, (set, frozenset, range)) else values
        has_text = isinstance(values, (list, tuple)) and any(
            isinstance(v, (str, bytes)) for v in values
        )
        values = np.asarray(values, object if has_text else None)
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise ValueError(f"The keys of {source} must have the shape [n], not {list(values.shape)}.")
    values = values.reshape(-1)
    if not values.size:
        return _joined([])
    if values.dtype.kind in "SU" or all(isinstance(value, (str, bytes)) for value in values):
        if table.key_type == "integer":
            return _parsed(_integers_in(values, source), source, table)
        keys, strings = cast(Any, reading.keys_of(table.name, "string", values))
    elif values.dtype.kind in "iu":
        keys, strings = values.astype(np.int64), np.full(len(values), b"", object)
        if values.dtype.kind == "u" and (keys < 0).any():
            raise ValueError(
                f"Key {values[keys < 0][0]} of {source} is beyond int64. If the model looks such a "
                "hash up by its bits, give keys.view('int64')."
            )
        if table.key_type == "string" and ((keys > -SMALL) & (keys < SMALL)).all():
            raise ValueError(
                f"Table '{table.name}' has string keys, and {source} has integers such as {keys[0]}, "
                "which are too small to be their fingerprints. Give the keys as strings."
            )
    else:
        raise ValueError(
            f"The keys of {source} must be int64 or strings, and are {values.dtype}. A float loses "
            "the digits of a large key."
        )
    if (keys == -1).any():
        raise ValueError(
            f"Entry {np.argmax(keys == -1) + 1} of {source} is -1 or empty, which means no key. "
            "Leave it out."
        )
    return Keys(keys, strings)


def _integers_in(texts: np.ndarray, source: str) -> np.ndarray:
    cells = (
        each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in texts
    )
    entries = (text.Line(source.strip("'"), number, cell) for number, cell in enumerate(cells, 1))
    return np.fromiter((text.integer_of(entry, entry.text) for entry in entries), np.int64)


def _checked(rows: Any, keys: Keys, dim: int, source: str, name: str) -> np.ndarray:
    rows = np.asarray(rows)
    if not rows.size and not len(keys.keys):
        return np.zeros(0, np.float32)
    if rows.dtype.kind not in "fiu" or rows.shape != (len(keys.keys), dim):
        raise ValueError(
            f"Table '{name}' has dim {dim}, so {len(keys.keys)} keys of {source} need numbers of shape "
            f"{[len(keys.keys), dim]}. They have {rows.dtype} {list(rows.shape)}."
        )
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, copy=False)
    is_finite = np.isfinite(rows).all(axis=1)
    if not is_finite.all():
        raise ValueError(
            f"The row of key {keys.shown(int(is_finite.argmin()))} in {source} is not finite as "
            "float32, and would spoil the model. Mend it, or leave it out."
        )
    return rows

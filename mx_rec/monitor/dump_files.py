"""The files that `DumpHook` writes: one NumPy archive for each step and rank. No TensorFlow."""

from __future__ import annotations

import io
import json
import re
import zipfile
import zlib
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mx_rec.files import AnyPath, atomic_write, path_of

FORMAT, VERSION = "mx_rec dump", 1
_FILE_NAME = re.compile(r"step-([0-9]+)\.rank-([0-9]+)\.npz")


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    values: np.ndarray
    keys: np.ndarray | None = None  # For a table's rows.

    @property
    def title(self) -> str:
        return f"{'tensor' if self.keys is None else 'table'} {self.name!r}"


def write(folder: str, step: int, rank: int, entries: Sequence[Entry]) -> AnyPath:
    """The file appears whole, or not at all."""
    arrays = {}
    for i, entry in enumerate(entries):
        arrays[f"values_{i}"] = entry.values
        if entry.keys is not None:
            arrays[f"keys_{i}"] = entry.keys
    manifest = {"format": FORMAT, "version": VERSION, "names": [entry.name for entry in entries]}
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    path = path_of(folder) / f"step-{step}.rank-{rank}.npz"
    with atomic_write(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type, unused-ignore]
    return path


def files_in(folder: str) -> dict[tuple[int, int], AnyPath]:
    """By step and rank."""
    directory = path_of(folder)
    if directory.is_file():
        raise ValueError(f"{folder} is a file. Give the directory that DumpHook wrote.")
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in directory.iterdir())
    found = {(int(m[1]), int(m[2])): path for m, path in matches if m}
    if not found:
        raise ValueError(f"{folder} holds no dump. Give the output_dir of a DumpHook.")
    return found


def read(path: AnyPath) -> list[Entry]:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            manifest = json.loads(_array(archive, "manifest").tobytes())
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            if manifest["version"] == VERSION:
                return _entries(archive, manifest["names"])
    except (
        *(ValueError, KeyError, TypeError, EOFError, MemoryError),
        *(RuntimeError, OSError, zipfile.BadZipFile, zlib.error),
    ) as error:
        raise ValueError(f"{path} is damaged, or is not a dump: {error}") from error
    raise ValueError(
        f"{path} has format version {manifest['version']!r}, and this release reads {VERSION}. "
        "Compare it with the release that wrote it."
    )


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Read whole, so that its checksum is verified before NumPy believes its header.
    array = np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _entries(archive: zipfile.ZipFile, names: object) -> list[Entry]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"its names are {names!r}, and not a list of strings")
    return [_entry(archive, index, name) for index, name in enumerate(names)]


def _entry(archive: zipfile.ZipFile, index: int, name: str) -> Entry:
    values = _array(archive, f"values_{index}")
    if f"keys_{index}.npy" not in archive.namelist():
        return Entry(name, values)
    keys = _array(archive, f"keys_{index}")
    if keys.dtype.kind != "i":
        raise ValueError(f"table {name!r} has keys of type {keys.dtype}, and not signed integers")
    if values.ndim != 2 or keys.shape != values.shape[:1]:
        raise ValueError(f"table {name!r} has keys {keys.shape} for rows {values.shape}")
    return Entry(name, values, keys)

"""Unpacks a file that Keras saved into a temporary checkpoint, which the readers then open."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import weakref
import zipfile
from typing import Any, Iterator, Mapping

import numpy as np

from mx_rec import files
from mx_rec.embedding import exports, packing
from mx_rec.native import engine
from mx_rec.saver import bundle
from mx_rec.saver.errors import CheckpointError

WEIGHTS = "model.weights.h5"
_SUFFIXES = (".keras", ".h5", ".hdf5", ".weights.json")


class UnpackedPrefix(str):
    """The files at this prefix last as long as this very object."""

    source: str


def is_one(path: str) -> bool:
    if not path:
        return False
    given, index = files.path_of(path), files.path_of(f"{path}.index")
    if given.is_dir():  # As saved with zipped=False.
        return all((given / name).is_file() for name in (WEIGHTS, "config.json"))
    return path.endswith(_SUFFIXES) and given.is_file() and not index.exists()


def unpack(path: str) -> UnpackedPrefix:
    folder = tempfile.mkdtemp(prefix="mx_rec-")
    prefix = UnpackedPrefix(os.path.join(folder, os.path.basename(path.rstrip("/"))))
    prefix.source = path
    weakref.finalize(prefix, _remove, folder, os.getpid())
    try:
        with _datasets(path, folder) as datasets:
            arrays = _unpacked(datasets, prefix)
    except packing.PackingError as error:
        raise CheckpointError(f"A table in '{path}' {error}. Use another copy.") from None
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, engine.EngineError) as error:
        raise CheckpointError(f"Cannot read Keras's file '{path}': {error}") from None
    if not arrays:
        raise CheckpointError(f"'{path}' holds no weights. Save a model that has been built.")
    bundle.save_arrays(prefix, arrays)
    return prefix


def _remove(folder: str, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _datasets(path: str, folder: str) -> Iterator[dict[str, Any]]:
    """By their paths. None has been read yet."""
    import h5py

    def note(name: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset):
            found[name] = entry

    found: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        given = files.path_of(path)
        if given.is_dir():
            parts = [given / WEIGHTS]
        elif path.endswith(".keras"):
            with given.open("rb") as file, zipfile.ZipFile(file) as archive:
                parts = [files.path_of(archive.extract(WEIGHTS, folder))]
            stack.callback(parts[0].unlink)
        else:
            parts = shards_of(given) if path.endswith(".json") else [given]
        for part in parts:
            local = stack.enter_context(files.local_copy(part))
            stack.enter_context(h5py.File(str(local), "r")).visititems(note)
        yield found


def shards_of(path: files.AnyPath) -> list[files.AnyPath]:
    listed = json.loads(path.read_text("utf-8"))["weight_map"].values()
    names = {name for one in listed for name in ([one] if isinstance(one, str) else one)}
    return [path.parent / os.path.basename(name) for name in sorted(names)]


def _unpacked(datasets: Mapping[str, Any], prefix: str) -> dict[str, np.ndarray]:
    """Writes the tables' files, and gives the checkpoint's tensors."""
    arrays, rest = {}, dict(datasets)
    for name in filter(lambda name: _starts_table(name, datasets[name]), datasets):
        parts = [name]
        if _is_first_piece(name):
            names = (f"{os.path.dirname(name)}/{packing.piece_name(i)}" for i in itertools.count())
            parts = list(itertools.takewhile(datasets.__contains__, names))
        manifest = packing.unpack(_pieces([rest.pop(part) for part in parts]), prefix)
        arrays[exports.entry_name(name)] = np.frombuffer(manifest, np.uint8)
    numbers = {name: one[()] for name, one in rest.items() if one.dtype.kind in "biuf"}
    # An .h5 file's names end as those of manifests do.
    dense = {name.rpartition(":")[0] or name: np.asarray(one) for name, one in numbers.items()}
    return {**dense, **arrays}


def _is_first_piece(name: str) -> bool:
    return name.endswith(f"/{packing.piece_name(0)}")


def _starts_table(name: str, dataset: Any) -> bool:
    if dataset.dtype != np.uint8 or dataset.ndim != 1:
        return False
    return _is_first_piece(name) or dataset[: len(packing.MAGIC)].tobytes() == packing.MAGIC


def _pieces(datasets: list[Any]) -> Iterator[np.ndarray]:
    for dataset in datasets:
        for start in range(0, len(dataset), packing.PIECE_BYTES):
            yield dataset[start : start + packing.PIECE_BYTES]

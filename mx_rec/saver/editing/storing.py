"""Gives a checkpoint new manifests, in TensorFlow's files or in Keras's."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from mx_rec import files
from mx_rec.embedding import exports, packing
from mx_rec.native import engine
from mx_rec.saver import keras_files
from mx_rec.saver.editing.swap import Swap
from mx_rec.saver.errors import reported


def in_bundle(swap: Swap, name: str, manifests: Mapping[str, bytes]) -> None:
    """They are added to the end of a data file, which then suits the old index and the new one."""
    path = swap.directory / f"{name}.index"
    index = path.read_bytes()
    with reported():
        count = engine.data_file_count(index, os.fsencode(path))
    paths = [swap.directory / f"{name}.data-{shard:05}-of-{count:05}" for shard in range(count)]
    shard = min(range(count), key=lambda shard: paths[shard].stat().st_size)
    with paths[shard].open("rb") as old, swap.new(paths[shard].name, is_ahead=True).open(
        "xb"
    ) as new:
        shutil.copyfileobj(old, new, 2**22)
        offset = new.tell()
        new.writelines(manifests[entry] for entry in sorted(manifests, key=str.encode))
    with reported():
        edited = engine.with_byte_vectors(index, os.fsencode(path), dict(manifests), shard, offset)
    swap.new(path.name).write_bytes(edited)


def in_keras_file(swap: Swap, name: str, prefix: str, manifests: Mapping[str, bytes]) -> None:
    """The tables' files are at `prefix`. The file is written anew, since HDF5 keeps what is deleted."""
    path = swap.directory / name
    with tempfile.TemporaryDirectory(prefix="mx_rec-") as folder:
        sources = keras_files.shards_of(path) if name.endswith(".json") else [path]
        for number, source in enumerate(sources):
            if not isinstance(source, Path):
                sources[number] = Path(folder, source.name)
                files.copy(source, sources[number])
        if not name.endswith(".keras"):
            _repack({str(old): str(swap.new(old.name)) for old in sources}, prefix, manifests)
            return
        with zipfile.ZipFile(str(sources[0])) as old, zipfile.ZipFile(swap.new(name), "x") as new:
            weights = os.path.join(folder, "edited.h5")
            _repack({old.extract(keras_files.WEIGHTS, folder): weights}, prefix, manifests)
            for member in old.infolist():
                is_weights = member.filename == keras_files.WEIGHTS
                with open(weights, "rb") if is_weights else old.open(member) as contents:
                    entry = zipfile.ZipInfo(member.filename, member.date_time)
                    entry.compress_type, entry.external_attr = (
                        member.compress_type,
                        member.external_attr,
                    )
                    with new.open(entry, "w", force_zip64=True) as copied:
                        shutil.copyfileobj(contents, copied, 2**22)


def has_model(path: files.AnyPath) -> bool:
    """Whether a file of Keras's describes the layers, besides holding their weights."""
    import h5py

    if not path.name.endswith((".h5", ".hdf5")):
        return not path.name.endswith(".json")
    with path.open("rb") as file, h5py.File(file, "r") as opened:
        return "model_config" in opened.attrs


def _repack(outputs: Mapping[str, str], prefix: str, manifests: Mapping[str, bytes]) -> None:
    """Copies HDF5 files. A table's pieces may be spread over several."""
    import h5py

    starts = {entry[: -len(exports.entry_name(""))]: text for entry, text in manifests.items()}
    homes: dict[str, Any] = {}  # The new group for each piece that is left out.

    def is_replaced(name: str) -> bool:
        parent, _, last = name.rpartition("/")
        number = last.rpartition("_")[2]
        is_piece = number.isdigit() and last == packing.piece_name(int(number))
        return name in starts or (is_piece and f"{parent}/{packing.piece_name(0)}" in starts)

    def copy(old: Any, new: Any) -> None:
        for attribute, value in old.attrs.items():
            new.attrs.create(attribute, value, dtype=old.attrs.get_id(attribute).dtype)
        for child, entry in old.items():
            if isinstance(entry, h5py.Group):
                copy(entry, new.create_group(child))
            elif is_replaced(entry.name[1:]):
                homes[entry.name[1:]] = new
            else:
                old.copy(child, new)

    with contextlib.ExitStack() as stack:
        for source, output in outputs.items():
            copy(
                stack.enter_context(h5py.File(source, "r")),
                stack.enter_context(h5py.File(output, "x")),
            )
        for start, manifest in starts.items():
            parent, _, last = start.rpartition("/")
            group = homes[start]
            if last != packing.piece_name(0):
                size = packing.packed_size(prefix, manifest)
                dataset, offset = group.create_dataset(last, (size,), np.uint8), 0
                for piece in _pieces(prefix, manifest):
                    dataset[offset : offset + len(piece)] = piece
                    offset += len(piece)
                continue
            for number, piece in enumerate(_pieces(prefix, manifest)):
                group = homes.get(f"{parent}/{packing.piece_name(number)}", group)
                group[packing.piece_name(number)] = piece


def _pieces(prefix: str, manifest: bytes) -> Iterator[np.ndarray]:
    return (np.frombuffer(piece, np.uint8) for piece in packing.pack(prefix, manifest))

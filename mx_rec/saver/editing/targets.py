"""Which checkpoints an edit is for, and the table files around them that it does not reach."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping

from mx_rec import files
from mx_rec.embedding import checkpoint as entries
from mx_rec.native import engine
from mx_rec.saver import bundle, keras_files, reading
from mx_rec.saver.editing import storing, swap
from mx_rec.saver.errors import CheckpointError, reported
from mx_rec.saver.layouts import base, description

_ROW_FILE = re.compile(r"(\w|\.)+-[0-9a-f]{16}\.rows")


@dataclass(frozen=True, eq=False)
class Target:
    """One checkpoint of the directory, as it was when it was opened."""

    path: files.AnyPath  # Its prefix, or Keras's file.
    version: object
    checkpoint: reading.Checkpoint
    manifests: Mapping[str, bytes]  # By their entries' names.

    @property
    def is_packed(self) -> bool:
        return isinstance(self.checkpoint.prefix, keras_files.UnpackedPrefix)

    @property
    def is_of_keras(self) -> bool:
        return any(name.endswith("/manifest:0") for name in self.manifests)

    def has_model(self) -> bool:
        """Whether it comes with a graph or layers that are loaded from it."""
        if not self.is_packed:
            return (
                self.path.name == "variables"
                and (self.path.parent.parent / "saved_model.pb").exists()
            )
        is_unzipped = keras_files.is_one(str(self.path.parent))
        return is_unzipped or storing.has_model(self.path)

    def stage(self, into: swap.Swap, changed: Mapping[bytes, bytes]) -> None:
        """`changed` has the new manifest for some old ones. Keras lists a table twice."""
        new = {name: changed[old] for name, old in self.manifests.items() if old in changed}
        if self.is_packed:
            storing.in_keras_file(into, self.path.name, self.checkpoint.prefix, new)
        else:
            storing.in_bundle(into, self.path.name, new)

    def check_unchanged(self) -> None:
        if _version_of(self.path) != self.version:
            raise running_job(self.path.parent)


def running_job(directory: files.AnyPath) -> CheckpointError:
    return CheckpointError(
        f"The checkpoints of '{directory}' changed during the edit, so it was not made. Stop the job "
        "that saves there, and edit again."
    )


def locate(given: files.PathLike, is_for_all: bool) -> tuple[files.AnyPath, str | None]:
    """The directory, and the name of the one checkpoint in it that was meant."""
    path = files.path_of(given)
    if keras_files.is_one(str(path)):
        path = path / keras_files.WEIGHTS if path.is_dir() else path
        path = (
            path.resolve()
            if isinstance(path, Path) and path.is_symlink() and not _is_ours(path)
            else path
        )
    elif is_for_all and path.is_dir() and names_in(path):
        return path, None
    else:
        with bundle.reported(str(path)):
            path = files.path_of(bundle.resolve(str(path)))
    return path.parent, None if is_for_all else path.name


def names_in(directory: files.AnyPath) -> list[str]:
    """Of all its checkpoints, from the latest to the earliest if their names are numbered."""
    paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    names = [path.stem for path in paths if path.suffix == ".index"]
    packed = [path for path in paths if path.is_file() and keras_files.is_one(str(path))]
    covered = {shard.name for path in packed for shard in _shards_of(path)}
    for path in packed:
        is_alias = (
            isinstance(path, Path)
            and path.resolve().parent == directory.resolve()
            and path.is_symlink()
        )
        if path.name not in covered and not is_alias:
            names.append(path.name)
    return sorted(names, key=lambda name: (list(map(int, re.findall("[0-9]+", name))), name))[::-1]


def open_target(path: files.AnyPath) -> Target:
    with bundle.reported(str(path)):
        version = _version_of(path)
        opened = reading.open_checkpoint(str(path))
        target = Target(path, version, opened, entries.manifests(opened.prefix))
    if target.is_packed and isinstance(path, Path) and path.is_symlink():
        raise CheckpointError(
            f"'{path}' is a link to '{path.resolve()}'. Edit that, and remove the link."
        )
    return target


def remove_unlisted(target: Target) -> None:
    """Removes its row files that it does not list, by what is on the disk now."""
    if target.is_packed:
        return
    prefix = str(target.path)
    with bundle.reported(prefix), reported():
        listed = _listed(prefix)
        engine.remove_row_files_but(os.fsencode(prefix), listed)
        # That does nothing while a file is locked. But a TableWriter keeps its lock after its save.
        folder = files.path_of(f"{prefix}.sparse")
        left = {path.name for path in folder.glob("*.rows")} - listed
        tables = target.checkpoint.tables.values()
        if left <= {os.path.basename(path) for table in tables for path in table.files}:
            for name in left:
                (folder / name).unlink()


def stray_files(directory: files.AnyPath, tables: set[str]) -> list[str]:
    """Row files of these tables that no checkpoint of the directory lists."""
    strays = []
    for folder in (path for path in _entries(directory) if path.suffix == ".sparse"):
        prefix = str(folder)[: -len(".sparse")]
        with bundle.reported(prefix):
            listed = _listed(prefix) if files.path_of(f"{prefix}.index").exists() else set()
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
        names = [name for name in names if _ROW_FILE.fullmatch(name) and name not in listed]
        strays += [str(folder / name) for name in sorted(names) if name.partition("-")[0] in tables]
    return strays


def places_below(directory: files.AnyPath, depth: int = 4) -> Iterator[files.AnyPath]:
    """The folders in it, such as an Estimator's exports, that have tables of their own."""
    for folder in _entries(directory) if depth else ():
        if folder.suffix == ".sparse" or folder.name == swap.FOLDER or not folder.is_dir():
            continue
        names = [path.name for path in _entries(folder)]
        suffixes = (".sparse", ".keras", ".h5", ".segment")
        if any(
            name in ("saved_model.pb", description.FILE) or name.endswith(suffixes)
            for name in names
        ):
            yield folder
        else:
            yield from places_below(folder, depth - 1)


def _entries(directory: files.AnyPath) -> list[files.AnyPath]:
    """None for a folder such as lost+found, which is not the user's."""
    try:
        return base.entries_of(directory)
    except PermissionError:
        return []


def _is_ours(link: Path) -> bool:
    return os.readlink(link).startswith(f"{swap.FOLDER}/")


def _shards_of(path: files.AnyPath) -> list[files.AnyPath]:
    if path.suffix != ".json":
        return []
    try:
        return keras_files.shards_of(path)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise CheckpointError(f"Cannot read Keras's file '{path}': {error}") from None


def _listed(prefix: str) -> set[str]:
    tables = (reading.saved_table(prefix, text) for text in entries.manifests(prefix).values())
    return {os.path.basename(path) for table in tables if table for path in table.files}


def _version_of(path: files.AnyPath) -> object:
    index = files.path_of(f"{path}.index")
    if index.exists():
        return index.read_bytes()
    return (path.stat().st_size, path.stat().st_mtime) if path.exists() else None

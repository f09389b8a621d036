"""The checkpoints of the unconverted model: naming a variable in one, and keeping them from harm."""

from __future__ import annotations

import contextlib
import glob
import os
from pathlib import Path
from typing import Collection, Mapping, Sequence

from mx_rec.compat import built_models, tf
from mx_rec.embedding import dense_variables
from mx_rec.files import AnyPath, atomic_write, copy, path_of
from mx_rec.log import logger
from mx_rec.native.checkpoint_ops import entry_name


def names_in(prefix: str | None) -> Collection[str]:
    """Empty if it cannot be read. The restore will say what is wrong with it."""
    try:
        return tf.train.NewCheckpointReader(prefix).get_variable_to_shape_map() if prefix else ()
    except (tf.errors.OpError, RuntimeError):
        return ()


def manifest(
    table: str, dim: int, variable: tf.Variable, name: str, slots: Mapping[str, str]
) -> bytes:
    """Stands for the rows of `variable` in the tensor `name`. `slots` names a tensor for each slot."""
    _, first_row, shape = built_models.saved_as(variable)
    rows = dense_variables.Rows(shape[0], first_row, variable.shape.as_list()[0])
    return dense_variables.manifest(table, dim, rows, name, slots)


def keep_unconverted(directory: str, tables: Sequence[str]) -> None:
    """Before a job saves there, which writes over the checkpoint that it restored and deletes others."""
    state = tf.train.get_checkpoint_state(directory) if tf.io.gfile.isdir(directory) else None
    listed = (
        [] if state is None else [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
    )
    old = []
    for prefix in dict.fromkeys(listed):
        names = names_in(prefix)
        if names and any(entry_name(table) not in names for table in tables):
            old.append(prefix)
    data = (path for prefix in old for path in _files_of(prefix, ".data-*"))
    folder = path_of(directory) / "unconverted"
    if not all(_is_kept(path, folder) for path in data):
        duplicate(old, folder)
        logger.warning("The checkpoints of the unconverted model are kept in '%s'.", folder)


def _files_of(prefix: str, ending: str) -> list[AnyPath]:
    path = path_of(prefix)
    return list(path.parent.glob(glob.escape(path.name) + ending))


def _is_kept(data: AnyPath, folder: AnyPath) -> bool:
    if isinstance(data, Path):
        return data.stat().st_nlink > 1
    return (folder / data.name).is_file()


def duplicate(prefixes: Sequence[str], folder: AnyPath) -> None:
    """Makes them checkpoints of `folder` too, and the last one the latest there.

    The big files are hard links, since a Saver only ever replaces or removes one. It does write into
    an index, so the others are copies. Remotely all are copies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for prefix in prefixes:
        found = _files_of(prefix, ".*")
        for path in sorted(found, key=lambda path: path.suffix.startswith(".data-")):
            if path.is_dir():
                for rows in path.iterdir():
                    _link(rows, folder / path.name / rows.name)
            else:
                (_link if path.suffix.startswith(".data-") else copy)(path, folder / path.name)
    names = [os.path.basename(prefix) for prefix in prefixes]
    state = tf.train.generate_checkpoint_state_proto("/", names[-1], names[:-1])
    with atomic_write(folder / "checkpoint") as file:
        file.write(str(state).encode())


def _link(source: AnyPath, target: AnyPath) -> None:
    target.parent.mkdir(exist_ok=True)
    if not (isinstance(source, Path) and isinstance(target, Path)):
        return copy(source, target)
    if target.exists() and target.samefile(source):
        return
    with contextlib.suppress(FileNotFoundError):
        target.unlink()
    try:
        os.link(source, target)
    except FileExistsError:  # Another process was first.
        pass
    except OSError:
        copy(source, target)

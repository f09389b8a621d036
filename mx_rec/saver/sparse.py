"""Rec SDK's `export`: each table of the last save as a dictionary in a file."""

from __future__ import annotations

import os
from typing import Sequence

import numpy as np

from mx_rec.files import AnyPath, atomic_write, path_of
from mx_rec.native import engine
from mx_rec.saver import output
from mx_rec.saver.checkpoint import SavedTable, open_checkpoint
from mx_rec.saver.exporting import folder_for
from mx_rec.saver.layouts import rec_sdk

__all__ = ["export"]


def export(
    table_list: Sequence[str] | None = None, *, checkpoint: output.PathLike | None = None
) -> dict[str, str]:
    """Writes each table beside its checkpoint as a pickled dict from key to row, as Rec SDK does.

    With `keep_strings`, a key whose string is known is that string, as `bytes`.

    Args:
        table_list: The tables' names. By default, all. Each must fit in RAM.
        checkpoint: By default, the last that this process saved. With none, it is a `RuntimeError`.

    Returns:
        Each table's file. `max_to_keep` does not delete it.

    Example:
        >>> export(checkpoint="run")
        {'items': 'run/sparse-model-1/items/key-emb.npy'}
    """
    is_list = isinstance(table_list, (list, tuple)) and all(isinstance(n, str) for n in table_list)
    if table_list is not None and not is_list:
        raise TypeError(f"table_list must be a list of table names, not {table_list!r}.")
    source = engine.last_saved_prefix() if checkpoint is None else checkpoint
    if not source:
        raise RuntimeError(
            "This process has saved no table yet. Call export after Saver.save, or pass checkpoint=."
        )
    opened = open_checkpoint(os.fsdecode(source))
    tables = [opened.table(name) for name in table_list or opened.tables]
    directory = rec_sdk.folder_of(path_of(opened.prefix))
    return {table.name: _write(table, folder_for(directory, table.name)) for table in tables}


def _write(table: SavedTable, folder: AnyPath) -> str:
    rows: dict[object, np.ndarray] = {}
    for part in table.chunks():
        keys = part.keys.tolist()
        if part.strings is not None:
            keys = [text or key for text, key in zip(part.strings, keys)]
        rows.update(zip(keys, part.rows))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "key-emb.npy"
    with atomic_write(path) as file:
        np.save(file, np.array(rows, object), allow_pickle=True)
    return str(path)

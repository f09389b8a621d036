"""`mx-rec checkpoint import`: a checkpoint from tables in NumPy's layout, Parquet's or Rec SDK's."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from mx_rec.config.names import TABLE_RULE, fits_table
from mx_rec.files import AnyPath, path_of
from mx_rec.saver import bundle, output, reading, records
from mx_rec.saver.checkpoint import CheckpointError, SavedTable, TableWriter, write_checkpoint
from mx_rec.saver.layouts import description, parquet, rec_sdk
from mx_rec.saver.layouts.base import Layout, TableFacts, TableSource, entries_of
from mx_rec.saver.layouts.npy import NumpyLayout
from mx_rec.saver.output import Advance, PathLike

LAYOUTS: Mapping[str, Layout] = {
    layout.name: layout
    for layout in (NumpyLayout(), parquet.ParquetLayout(), rec_sdk.RecSdkLayout())
}


@dataclass(frozen=True)
class Imported:
    prefix: str
    tables: dict[str, TableFacts]
    dense_variables: int
    notes: list[str]


def import_tables(
    source: PathLike,
    out: PathLike,
    *,
    tables: Sequence[str] = (),
    dense: PathLike | None = None,
    ssd_data_path: Sequence[PathLike] = (),
    overwrite: bool = False,
    progress: bool = False,
) -> Imported:
    """Makes a model directory with one checkpoint, as `mx-rec checkpoint import` does.

    Args:
        source, tables: A directory of tables, a Parquet file or a Rec SDK checkpoint; names if not all.
        out, overwrite, progress: As for `freeze`.
        dense: A checkpoint whose ordinary variables are copied.
        ssd_data_path: Where Rec SDK kept rows on SSD, if that was not the working directory.

    Returns:
        The `prefix`, its `tables`, its number of `dense_variables`, and `notes` on what was left out.

    Raises:
        ValueError, CheckpointError: The files do not make a table. See docs/serving.md#importing-tables.

    Example:
        >>> tf.io.gfile.makedirs("vectors/items")
        >>> np.save("vectors/items/keys", [7, 8])
        >>> np.save("vectors/items/rows", np.ones((2, 4)))
        >>> import_tables("vectors", "start", dense="run").prefix
        'start/model.ckpt-1'
    """
    directory, own_dense = _locate(path_of(source))
    output.check_complete(directory)
    notes: list[str] = []
    sources = _open_tables(directory, tables, _ssd_paths(ssd_data_path), notes)
    dense = own_dense if dense is None else dense
    arrays, step, inputs = {}, None, [directory]
    if dense is not None:
        inputs.append(path_of(dense))
        with bundle.reported(str(dense)):
            variables = bundle.DenseVariables(bundle.resolve(str(inputs[-1])))
        arrays = {name: variables.read(name) for name in variables.names}
        step = variables.global_step()
    name = "model.ckpt" if step is None else f"model.ckpt-{step}"

    marker = "mx-rec-import.json"
    indexes: list[AnyPath] = list(path_of(out).glob("*.index"))
    if overwrite and (len(indexes) > 1 or any(i.with_suffix(".meta").exists() for i in indexes)):
        raise FileExistsError(
            f"'{out}' holds a training job's checkpoints, and is not overwritten."
        )
    with output.new_directory(out, overwrite, [marker], inputs) as work:
        with contextlib.ExitStack() as writers:
            written = []
            for folder, table in sources.items():
                writer = writers.enter_context(
                    _writer_for(work / name, _name_of(folder), table.facts)
                )
                with output.progress(progress, folder.name, table.facts.keys) as advance:
                    written.append(_copy(folder, table, writer, advance, notes))
            write_checkpoint(work / name, written, arrays)
        described = {
            t.name: replace(s.facts, keys=t.size) for t, s in zip(written, sources.values())
        }
        description.write(work / marker, "checkpoint", None, described)
    return Imported(str(path_of(out) / name), described, len(arrays), notes)


def _locate(source: AnyPath) -> tuple[AnyPath, AnyPath | None]:
    """The folder of tables, and the TensorFlow checkpoint that it belongs to, if that was given."""
    if source.suffix == parquet.SUFFIX and source.is_file():
        return source, None
    if source.is_dir() and not (source / "checkpoint").is_file():
        # The name of Rec SDK's folder tells its step, and whether it is a delta.
        is_named = source.name.startswith(("sparse-", "delta-sparse-"))
        keeps_name = is_named or source.name == source.resolve().name
        return (source if keeps_name else source.resolve()), None
    try:
        prefix: str | None = bundle.resolve(str(source))
    except FileNotFoundError:
        prefix = None
    folder = reading.rec_sdk_folder(prefix or str(source))
    if folder is not None:
        return path_of(folder), path_of(prefix or source)
    if source.is_dir() and any(map(layout_of, entries_of(source))):
        return source, None
    if path_of(f"{prefix}.sparse").is_dir():
        raise ValueError(f"'{prefix}' is a checkpoint of mx_rec's already. Restore it as it is.")
    raise FileNotFoundError(
        f"'{source}' is neither a directory of tables nor the prefix of a Rec SDK checkpoint, which "
        f"would have tables in '{rec_sdk.folder_of(path_of(prefix or source))}'."
    )


def _ssd_paths(given: Sequence[PathLike]) -> list[AnyPath]:
    is_one = isinstance(given, (str, os.PathLike))
    paths = [path_of(path) for path in ([given] if is_one else given)]  # type: ignore
    for path in paths:
        if not any(path.glob("ssd_sparse_model_rank_*")):
            raise FileNotFoundError(
                f"'{path}' has no ssd_sparse_model_rank_* folder. Give the ssd_data_path that Rec "
                "SDK's create_table had."
            )
    return paths


def _name_of(folder: AnyPath) -> str:
    """A table in Parquet may also be one file."""
    is_named_so = folder.suffix == parquet.SUFFIX and LAYOUTS["parquet"].is_table(folder)
    return folder.stem if is_named_so and not (folder / parquet.ROWS).exists() else folder.name


def layout_of(folder: AnyPath) -> Layout | None:
    found = [layout for layout in LAYOUTS.values() if layout.is_table(folder)]
    if len(found) > 1:
        raise ValueError(f"'{folder}' holds a table in each of two layouts. Remove one.")
    return found[0] if found else None


def _open_tables(
    directory: AnyPath, wanted: Sequence[str], ssd_paths: Sequence[AnyPath], notes: list[str]
) -> dict[AnyPath, TableSource]:
    """By their folders."""
    is_one_table = layout_of(directory) is not None
    folders = (
        [directory.resolve() if directory.is_dir() else directory]
        if is_one_table
        else entries_of(directory)
    )
    described = description.read(folders[0].parent if is_one_table else directory)
    folders = [path for path in folders if path.is_dir() or path.suffix == parquet.SUFFIX]
    places = {_name_of(folder): folder for folder in folders}
    if len(places) < len(folders):
        raise ValueError(
            f"'{directory}' has a table both as a folder and as a .parquet. Remove one."
        )
    layouts = {name: layout_of(folder) for name, folder in places.items()}
    known = [name for name, layout in layouts.items() if layout is not None]
    if not known and (is_one_table or not described):
        raise ValueError(
            f"'{directory}' holds no tables. Each is a folder with keys.npy and rows.npy, or with "
            "Rec SDK's key/ and embedding/, or is a .parquet file. A pickled key-emb.npy is "
            "never loaded."
        )
    expected = set() if is_one_table else {*described, *reading.rec_sdk_tables(directory)}
    names = list(wanted) or sorted({*known, *expected})
    if not wanted:
        notes += [f"'{n}' is not a table, and was skipped." for n in layouts if n not in known]
    sources = {}
    for name in names:
        layout = layouts.get(name)
        if layout is None:
            raise ValueError(f"'{directory}' has no table '{name}'. Its tables are: {known}.")
        folder = places[name]
        if isinstance(layout, rec_sdk.RecSdkLayout):
            layout = rec_sdk.RecSdkLayout(ssd_paths)
        sources[folder] = _open_table(folder, layout, described.get(name))
        notes += sources[folder].notes
    return sources


def _open_table(folder: AnyPath, layout: Layout, facts: TableFacts | None) -> TableSource:
    if not fits_table(_name_of(folder)):
        raise ValueError(f"Rename '{folder}': a table's name is {TABLE_RULE}.")
    if (folder / layout.evicted).exists() or (facts is not None and facts.evicted is not None):
        raise ValueError(
            f"'{folder}' holds only the changes since an earlier checkpoint. Import a whole export."
        )
    source = layout.open(folder, facts)
    found = source.facts
    if facts is None:
        return source
    if (facts.keys, facts.dim, facts.slot_widths) != (found.keys, found.dim, found.slot_widths):
        raise ValueError(
            f"'{folder}' has {found.keys} keys of dim {found.dim} with the slots {_slots(found)}, and "
            f"{description.FILE} says {facts.keys} of dim {facts.dim} with {_slots(facts)}. If you "
            "changed the arrays on purpose, remove that file."
        )
    if found.keep_strings and facts.key_type != "integer":
        facts = replace(facts, key_type="string", keep_strings=True)
    if found.keep_strings != facts.keep_strings:
        raise ValueError(
            f"'{folder}' has {'' if found.keep_strings else 'no '}strings, and {description.FILE} "
            "says otherwise. If you changed the arrays on purpose, remove that file."
        )
    return replace(source, facts=facts)


def _slots(facts: TableFacts) -> list[str]:
    return records.slot_labels(facts.slots, facts.row_wise_slots)


def _writer_for(prefix: Path, name: str, facts: TableFacts) -> TableWriter:
    kept = {
        each: getattr(facts, each)
        for each in (
            "seed",
            "counters",
            "key_type",
            "state",
            "keep_strings",
            "value_dtype",
            "row_wise_slots",
        )
    }
    return TableWriter(prefix, name, facts.dim, facts.slots, **kept)


def _copy(
    folder: AnyPath, source: TableSource, writer: TableWriter, advance: Advance, notes: list[str]
) -> SavedTable:
    not_finite = 0
    try:
        for chunk in source.chunks:
            writer.add(chunk.keys, chunk.rows, chunk.slots, chunk.strings)
            not_finite += int((~np.isfinite(chunk.rows).all(axis=1)).sum())
            advance(len(chunk.keys))
        for history in source.history:
            writer.add_history(history.keys, history.counts, history.stamps, source.clock)
        written = writer.close()
    except CheckpointError as error:
        raise CheckpointError(f"Cannot import '{folder}': {error}") from None
    if not_finite:
        notes.append(f"{not_finite} rows of '{_name_of(folder)}' hold NaN or infinity.")
    return written

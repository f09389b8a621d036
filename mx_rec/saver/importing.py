"""`mx-rec checkpoint import`: a checkpoint from tables in NumPy's layout or Rec SDK's."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Mapping, Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.names import TABLE_RULE, fits_table
from mx_rec.saver import bundle, output
from mx_rec.saver.checkpoint import CheckpointError, SavedTable, TableWriter, write_checkpoint
from mx_rec.saver.dense import DenseVariables
from mx_rec.saver.layouts import description, rec_sdk
from mx_rec.saver.layouts.base import Layout, TableFiles, entries_of
from mx_rec.saver.layouts.description import TableFacts
from mx_rec.saver.layouts.npy import NumpyLayout

LAYOUTS: Mapping[str, Layout] = {
    layout.name: layout for layout in (NumpyLayout(), rec_sdk.RecSdkLayout())
}
_REC_SDK_NOTE = (
    "Rec SDK keeps the rows that were on SSD elsewhere, and its admission history cannot be told "
    "apart by rank. Neither is imported: check the key counts if a table used SSD."
)


@dataclass(frozen=True)
class Imported:
    prefix: str
    tables: dict[str, TableFacts]
    dense_variables: int
    notes: list[str]


@dataclass(frozen=True, eq=False)
class _Source:
    folder: Path
    files: TableFiles
    facts: TableFacts


def import_tables(
    source: output.PathLike,
    out: output.PathLike,
    *,
    tables: Sequence[str] = (),
    dense: output.PathLike | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Imported:
    """Makes `out` a model directory with one checkpoint. `dense` is a checkpoint to copy from."""
    directory, own_dense = _locate(output.local_path(source))
    notes: list[str] = []
    sources = _open_tables(directory, tables, notes)
    dense = own_dense if dense is None else dense
    arrays, step, inputs = {}, None, [directory]
    if dense is not None:
        inputs.append(output.local_path(dense))
        with bundle.reported(str(dense)):
            variables = DenseVariables(bundle.resolve(str(dense)))
        arrays = {name: variables.read(name) for name in variables.names}
        step = variables.global_step()
    name = "model.ckpt" if step is None else f"model.ckpt-{step}"

    mark = "mx-rec-import.json"
    indexes = list(output.local_path(out).glob("*.index"))
    if overwrite and (len(indexes) > 1 or any(i.with_suffix(".meta").exists() for i in indexes)):
        raise FileExistsError(
            f"'{out}' holds a training job's checkpoints, and is not overwritten."
        )
    with output.new_directory(out, overwrite=overwrite, mark=[mark], inputs=inputs) as work:
        with contextlib.ExitStack() as writers:
            written = []
            for table, one in sources.items():
                files, facts = one.files, one.facts
                writer = TableWriter(
                    work / name,
                    table,
                    files.dim,
                    facts.slots,
                    seed=facts.seed,
                    counters=facts.counters,
                )
                with output.progress(progress, table, files.size) as advance:
                    written.append(_copy(one, writers.enter_context(writer), advance, notes))
            write_checkpoint(work / name, written, arrays)
        # A relative path, so that the directory can be moved.
        state = tf.train.generate_checkpoint_state_proto("/", name)
        (work / "checkpoint").write_text(str(state))
        described = {table: one.facts for table, one in sources.items()}
        description.write(work, "checkpoint", None, described, file=mark)
    return Imported(str(Path(out) / name), described, len(arrays), notes)


def _locate(source: Path) -> tuple[Path, Path | None]:
    """The folder of tables, and the TensorFlow checkpoint that it belongs to, if that was given."""
    if source.is_dir():
        return source, None
    if rec_sdk.folder_of(source).is_dir():
        return rec_sdk.folder_of(source), source
    raise FileNotFoundError(
        f"'{source}' is neither a directory of tables nor the prefix of a Rec SDK checkpoint, which "
        f"would have '{rec_sdk.folder_of(source)}' beside it."
    )


def _layout_of(folder: Path) -> Layout | None:
    found = [layout for layout in LAYOUTS.values() if layout.is_table(folder)]
    if len(found) > 1:
        raise ValueError(f"'{folder}' holds a table in each of two layouts. Remove one.")
    return found[0] if found else None


def _open_tables(directory: Path, wanted: Sequence[str], notes: list[str]) -> dict[str, _Source]:
    is_one_table = _layout_of(directory) is not None
    folders = [directory.resolve()] if is_one_table else entries_of(directory)
    described = description.read(folders[0].parent if is_one_table else directory)
    layouts = {folder.name: _layout_of(folder) for folder in folders if folder.is_dir()}
    known = [name for name, layout in layouts.items() if layout is not None]
    if not known and (is_one_table or not described):
        raise ValueError(
            f"'{directory}' holds no tables. Each is a folder with keys.npy and rows.npy, or with "
            "Rec SDK's key/ and embedding/. A pickled key-emb.npy is never loaded."
        )
    names = list(wanted) or sorted({*known, *(() if is_one_table else described)})
    if not wanted:
        notes += [
            f"'{name}' is not a table, and was skipped." for name in layouts if name not in known
        ]
    sources = {}
    for name in names:
        layout = layouts.get(name)
        if layout is None:
            raise ValueError(f"'{directory}' has no table '{name}'. Its tables are: {known}.")
        folder = folders[0] if is_one_table else directory / name
        sources[name] = _open_table(folder, layout, described.get(name), notes)
        if layout.name == "rec-sdk" and name not in described and _REC_SDK_NOTE not in notes:
            notes.append(_REC_SDK_NOTE)
    return sources


def _open_table(
    folder: Path, layout: Layout, facts: TableFacts | None, notes: list[str]
) -> _Source:
    if not fits_table(folder.name):
        raise ValueError(f"Rename '{folder}': a table's name is {TABLE_RULE}.")
    if layout.is_partial(folder) or (facts is not None and facts.evicted is not None):
        raise ValueError(
            f"'{folder}' holds only the changes since an earlier checkpoint. Import a whole export."
        )
    files = layout.open(folder, () if facts is None else facts.slots)
    found = TableFacts(files.size, files.dim, list(files.slots))
    if facts is None:
        facts = found
        if "LazyAdam_momentum" in files.slots:
            notes.append(
                f"The files of '{folder.name}' do not say how many steps LazyAdam took. Its bias "
                "correction starts again from step 1."
            )
    elif (facts.keys, facts.dim, sorted(facts.slots)) != (
        found.keys,
        found.dim,
        sorted(found.slots),
    ):
        raise ValueError(
            f"'{folder}' has {found.keys} keys of dim {found.dim} with the slots {found.slots}, and "
            f"{description.FILE} says {facts.keys} of dim {facts.dim} with {facts.slots}. If you "
            "changed the arrays on purpose, remove that file."
        )
    notes += [f"'{folder / name}' was not imported." for name in files.skipped]
    return _Source(folder, files, facts)


def _copy(
    source: _Source, writer: TableWriter, advance: Callable[[int], object], notes: list[str]
) -> SavedTable:
    not_finite = 0
    try:
        for chunk in source.files.chunks():
            writer.add(chunk.keys, chunk.rows, chunk.slots)
            not_finite += int((~np.isfinite(chunk.rows).all(axis=1)).sum())
            advance(len(chunk.keys))
        for history in source.files.history_chunks():
            writer.add_history(history.keys, history.counts, history.stamps)
        written = writer.close()
    except CheckpointError as error:
        raise CheckpointError(f"Cannot import '{source.folder}': {error}") from None
    if not_finite:
        notes.append(f"{not_finite} rows of '{source.folder.name}' hold NaN or infinity.")
    return written

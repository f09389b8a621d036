"""Rewrites a SavedModel so that it needs stock TensorFlow only. See docs/serving.md."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Mapping

from google.protobuf import message, text_format

from mx_rec import files
from mx_rec.compat import tf
from mx_rec.compat.saved_models import SavedModel
from mx_rec.config import arguments
from mx_rec.config.names import unused
from mx_rec.files import AnyPath
from mx_rec.log import logger
from mx_rec.saver import bundle, output
from mx_rec.saver.checkpoint import SavedTable, open_checkpoint
from mx_rec.saver.freezing import encodings, object_graph, rows, strings
from mx_rec.saver.freezing.lookups import UsedTable
from mx_rec.saver.freezing.meta_graph import MetaGraph
from mx_rec.saver.freezing.object_graph import ObjectGraph
from mx_rec.saver.freezing.rows import FrozenTable
from mx_rec.saver.freezing.snapshots import UpdatableLayout
from mx_rec.saver.freezing.stock import Layout

__all__ = ["FrozenTable", "freeze"]

_MODEL_FILES = _BINARY, _TEXT = "saved_model.pb", "saved_model.pbtxt"


def freeze(
    saved_model: output.PathLike,
    out: output.PathLike,
    *,
    float16: bool = False,
    int8: bool = False,
    updatable: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> list[FrozenTable]:
    """Rewrites a SavedModel so that stock TensorFlow can serve it.

    Args:
        saved_model: The directory that holds `saved_model.pb` or `saved_model.pbtxt`.
        out: The directory to create. It appears whole or not at all: docs/cli.md#output-directories.
        float16: Stores rows as float16, up to 65504 in magnitude. Lookups still give float32.
            By default each table keeps its `value_dtype`, and so its exact values.
        int8: Stores each row as int8 with a float32 scale, in place of `float16`.
        updatable: Adds the signatures through which `apply_changes` updates the loaded model.
        overwrite: Replaces earlier output of the same kind at `out`.
        progress: Shows a bar if stderr is a terminal.

    Returns:
        A `FrozenTable` for each table.

    Raises:
        ValueError: No signature looks a table up, or one needs an op that cannot be frozen.
        CheckpointError: A table's files are damaged.

    Example:
        >>> [(table.name, table.keys) for table in freeze("export", "serving/1", float16=True)]
        [('items', 3)]
    """
    asked = _encoding_for(float16, int8)
    is_updatable = arguments.flag("freeze's updatable", updatable)
    source = _export_in(files.path_of(saved_model))
    if source.resolve() in files.path_of(out).resolve().parents:
        raise ValueError(f"The output '{out}' is inside the SavedModel. Choose a path beside it.")
    model = _read(source)
    taken = {node.name.split("/")[0] for m in model.meta_graphs for node in m.graph_def.node}
    scope = unused(bundle.FROZEN_SCOPE, taken)
    prefix = str(source / "variables" / "variables")
    graphs = [_graph_of(proto, scope, prefix) for proto in model.meta_graphs]
    used = {n: t for n, t in _tables_of(graphs, source).items() if not strings.is_strings(n)}
    saved = _rows_of(used, prefix)
    served = {name: rows.Served(name, table.dim, saved.get(name)) for name, table in used.items()}
    counts = {own: t.size for name, t in served.items() for own in (name, strings.name_for(name))}
    stored = {name: asked or encodings.EXACT[table.value_dtype] for name, table in served.items()}
    names = {}
    for graph in graphs:
        sizes = {name: (counts[name], table.dim) for name, table in graph.tables.items()}
        shape = scope, graph.suffix, sizes, stored
        layout = UpdatableLayout(*shape, saved) if is_updatable else Layout(*shape)
        names.update({name: [part.name for part in layout.saved_parts(name)] for name in sizes})
        graph.take_seeds({name: table.seed for name, table in saved.items()})
        graph.freeze(layout)

    frozen = []
    with output.new_directory(out, overwrite, _MODEL_FILES, inputs=[source]) as work:
        with bundle.reported(str(out)):
            writer = rows.VariablesWriter(work / "variables")
            graphs[0].copy_dense(prefix, writer)
            for name, table in served.items():
                with output.progress(progress, name, table.size) as advance:
                    frozen.append(
                        rows.write_table(writer, names[name], table, stored[name], advance)
                    )
                if strings.name_for(name) in names:
                    more = strings.write(writer, names[strings.name_for(name)], table)
                    frozen[-1] = dataclasses.replace(frozen[-1], bytes=frozen[-1].bytes + more)
            writer.close()
        _copy_assets(source, work)
        (work / _BINARY).write_bytes(model.SerializeToString())
    return frozen


def _encoding_for(float16: bool, int8: bool) -> encodings.Encoding | None:
    is_half = arguments.flag("freeze's float16", float16)
    if not arguments.flag("freeze's int8", int8):
        return encodings.FLOAT16 if is_half else None
    if is_half:
        raise ValueError("Rows are stored as float16 or as int8. Ask for only one of them.")
    return encodings.INT8


def _export_in(directory: AnyPath) -> AnyPath:
    """Also takes the model's own file."""
    if directory.name in _MODEL_FILES and directory.is_file():
        return directory.parent
    if any((directory / name).is_file() for name in _MODEL_FILES):
        return directory
    inner = sorted(path.parent for path in directory.glob("*/saved_model.pb*"))
    hint = f" Did you mean '{inner[-1]}'?" if inner else ""
    raise FileNotFoundError(f"'{directory}' is not a SavedModel: it has no {_BINARY}.{hint}")


def _read(directory: AnyPath) -> SavedModel:
    path = directory / (_BINARY if (directory / _BINARY).is_file() else _TEXT)
    model = SavedModel()
    try:
        if path.name == _BINARY:
            model.ParseFromString(path.read_bytes())
        else:
            text_format.Parse(path.read_text("utf-8-sig"), model)
    except (message.DecodeError, text_format.ParseError, UnicodeError) as error:
        raise ValueError(f"'{path}' is damaged: {error}") from None
    if not model.meta_graphs:
        raise ValueError(f"'{path}' is damaged: it holds no graph.")
    return model


def _graph_of(proto: tf.MetaGraphDef, scope: str, prefix: str) -> MetaGraph | ObjectGraph:
    if object_graph.has_tables(proto):
        return ObjectGraph(proto, scope, prefix)
    return MetaGraph(proto, scope, prefix)


def _tables_of(graphs: list[MetaGraph | ObjectGraph], source: AnyPath) -> dict[str, UsedTable]:
    tables: dict[str, UsedTable] = {}
    for graph in graphs:
        for name, table in graph.tables.items():
            if tables.setdefault(name, table) != table:
                raise ValueError(
                    f"The graphs of '{source}' differ in how they create table '{name}'."
                )
    if not tables:
        raise ValueError(
            f"No signature of '{source}' looks up an mx_rec table, so there is nothing to freeze. It "
            "may be frozen already."
        )
    return dict(sorted(tables.items()))


def _rows_of(used: Mapping[str, UsedTable], prefix: str) -> dict[str, SavedTable]:
    checkpoint = open_checkpoint(prefix)
    # These are copied as they are, so their damage would first show in the server.
    bundle.DenseVariables(prefix).verify()
    found = {}
    for name, table in used.items():
        if not table.is_save:
            logger.warning("Table '%s' has is_save=False, so it is frozen with no keys.", name)
            continue
        saved = found[name] = checkpoint.table(name)
        if saved.dim != table.dim:
            raise ValueError(
                f"Table '{name}' has dim {table.dim} in the graph and {saved.dim} in '{prefix}'. "
                "Export the model again."
            )
        if saved.size > rows.MAX_KEYS:
            raise ValueError(
                f"Table '{name}' has {saved.size} keys, and TensorFlow can search {rows.MAX_KEYS}. "
                "Serve its rows from a store of your own: see mx-rec checkpoint export."
            )
    return found


def _copy_assets(source: AnyPath, work: Path) -> None:
    for entry in source.iterdir():
        if entry.name not in (*_MODEL_FILES, "variables", "fingerprint.pb", "keras_metadata.pb"):
            files.copy(entry, work / entry.name)

"""What an edit needs of a table's options, which a checkpoint's manifest does not say."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import meta_graph_pb2

from mx_rec import files
from mx_rec.saver.reading import SavedTable

# The optimizers' defaults. Keras's Adagrad starts with its epsilon added.
_OF_GRAPH_MODE = {"Adagrad_accumulator": 0.9, "ftrl_accum": 0.1}
_OF_KERAS = {"Adagrad_accumulator": 0.1 + 1e-7, "ftrl_accum": 0.1}
_ALWAYS_ZERO = (
    "LazyAdam_momentum",
    "LazyAdam_velocity",
    "ftrl_linear",
    "RowwiseAdam_momentum",
    "RowwiseAdam_velocity",
)


def slot_values(table: SavedTable, is_keras: bool) -> tuple[dict[str, float], list[str]]:
    """Each slot's value, and the slots for which it is only the usual one."""
    listed = re.findall(
        r"(?m)^(?:row_wise_)?slot=(\S+) (\S+)$", _in_meta_graph(table) if table.slots else ""
    )
    stated = {unquote(name): float(value) for name, value in listed}
    usual = _OF_KERAS if is_keras else _OF_GRAPH_MODE
    values = {slot: stated.get(slot, usual.get(slot, 0.0)) for slot in table.slots}
    return values, [slot for slot in table.slots if slot not in (*stated, *_ALWAYS_ZERO)]


def least_count(table: SavedTable) -> int:
    """The count below which a key's row is hidden, as it is in Rec SDK mode. Otherwise 0."""
    saved = table.state.get("hidden_below") or table.state.get("access_threshold")
    if saved or not table.has_history:
        return saved or 0
    lines = _in_meta_graph(table).splitlines()
    thresholds = [int(line.split("=")[1]) for line in lines if line.startswith("access_threshold=")]
    return max([0, *thresholds]) if "rec_sdk_admission=1" in lines else 0


def _in_meta_graph(table: SavedTable) -> str:
    """The lines of the table's options there, if any. See docs/formats.md#table-options."""
    path = files.path_of(f"{os.fspath(table.prefix)}.meta")
    if not path.is_file():
        return ""
    try:
        graph = meta_graph_pb2.MetaGraphDef.FromString(path.read_bytes()).graph_def
    except DecodeError:
        return ""
    start = re.compile(rf"version=\d+\nname={re.escape(quote(table.name))}\n".encode())
    constants = (node.attr["value"].tensor for node in graph.node if node.op == "Const")
    texts = (text for constant in constants for text in constant.string_val)
    return "\n".join(text.decode() for text in filter(start.match, texts))

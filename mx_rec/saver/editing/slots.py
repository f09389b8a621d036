"""What an optimizer's slots start with, which a checkpoint's manifest does not say."""

from __future__ import annotations

import os
import re
from typing import Iterator
from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import meta_graph_pb2

from mx_rec import files
from mx_rec.saver.reading import SavedTable

# The optimizers' defaults. Keras's Adagrad starts with its epsilon added.
_OF_GRAPH_MODE = {"Adagrad_accumulator": 0.9, "ftrl_accum": 0.1}
_OF_KERAS = {"Adagrad_accumulator": 0.1 + 1e-7, "ftrl_accum": 0.1}
_ALWAYS_ZERO = ("LazyAdam_momentum", "LazyAdam_velocity", "ftrl_linear")


def initial_values(table: SavedTable, is_keras: bool) -> tuple[dict[str, float], list[str]]:
    """Each slot's value, and the slots for which it is only the usual one."""
    stated = dict(_in_meta_graph(table))
    usual = _OF_KERAS if is_keras else _OF_GRAPH_MODE
    values = {slot: stated.get(slot, usual.get(slot, 0.0)) for slot in table.slots}
    return values, [slot for slot in table.slots if slot not in (*stated, *_ALWAYS_ZERO)]


def _in_meta_graph(table: SavedTable) -> Iterator[tuple[str, float]]:
    """From the table's options there. See docs/formats.md#table-options."""
    path = files.path_of(f"{os.fspath(table.prefix)}.meta")
    if not table.slots or not path.is_file():
        return
    try:
        graph = meta_graph_pb2.MetaGraphDef.FromString(path.read_bytes()).graph_def
    except DecodeError:
        return
    start = re.compile(rf"version=\d+\nname={re.escape(quote(table.name))}\n".encode())
    for node in graph.node:
        texts = node.attr["value"].tensor.string_val if node.op == "Const" else ()
        for options in filter(start.match, texts):
            for name, value in re.findall(r"(?m)^slot=(\S+) (\S+)$", options.decode()):
                yield unquote(name), float(value)

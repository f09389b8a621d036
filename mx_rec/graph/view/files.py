"""Reads a graph from any of the files that TensorFlow keeps one in."""

from __future__ import annotations

import re
from typing import Any

from google.protobuf import message, text_format

from mx_rec.compat import tf
from mx_rec.compat.saved_models import SavedModel
from mx_rec.files import AnyPath

SUFFIXES = (".pbtxt", ".pb", ".meta")


def read_graphs(path: AnyPath) -> list[tf.GraphDef]:
    """From a GraphDef, a MetaGraphDef or a SavedModel, as text or binary, whatever its suffix.

    Only a SavedModel can hold more than one.
    """
    data = path.read_bytes()
    for kind in (tf.GraphDef, tf.MetaGraphDef, SavedModel):
        try:
            graphs = _graphs_in(kind.FromString(data))
        except (message.DecodeError, UnicodeDecodeError):
            continue
        if _has_ops(graphs[0]):
            return graphs
    try:
        graphs = _parse_text(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        problem = "it is neither UTF-8 text nor a whole binary graph"
    except text_format.ParseError as error:
        problem = f"at line {str(error)[:200]}"
    except RecursionError:
        problem = "it is nested too deeply"
    else:
        if _has_ops(graphs[0]):
            return graphs
        problem = "an op lacks its name or type" if graphs[0].node else "it holds no ops"
    raise ValueError(
        f"{path} is not a readable TensorFlow graph: {problem}. If it was cut short, write it again."
    )


def _parse_text(text: str) -> list[tf.GraphDef]:
    first = re.search(r"^\s*(\w+)", text, re.MULTILINE)
    field = first.group(1) if first else ""
    kinds = (
        kind for kind in (SavedModel, tf.MetaGraphDef) if field in kind.DESCRIPTOR.fields_by_name
    )
    # A newer TensorFlow may have written it.
    return _graphs_in(text_format.Parse(text, next(kinds, tf.GraphDef)(), allow_unknown_field=True))


def _graphs_in(parsed: Any) -> list[tf.GraphDef]:
    if isinstance(parsed, SavedModel):
        return [each.graph_def for each in parsed.meta_graphs] or [tf.GraphDef()]
    return [parsed.graph_def if isinstance(parsed, tf.MetaGraphDef) else parsed]


def _has_ops(graph: tf.GraphDef) -> bool:
    return bool(graph.node) and all(node.name and node.op for node in graph.node)

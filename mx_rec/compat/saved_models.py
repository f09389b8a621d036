"""The protocol buffers that a SavedModel is made of, and how Estimator exports one."""

from __future__ import annotations

from typing import Any, Callable

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mx_rec.compat import callers, tf

__all__ = [
    "AssetFileDef",
    "FunctionDef",
    "SavedModel",
    "VariableDef",
    "is_called_by_exporter",
    "wrap_estimator_export",
]


def wrap_estimator_export(export: Callable[[Any, Callable[[Any], bytes]], bytes]) -> None:
    """Each export then calls `export` with its directory, and the stock export as a function of that."""
    if not hasattr(tf, "estimator"):
        return
    stock = tf.estimator.Estimator._export_all_saved_models

    def wrapped(self: Any, export_dir_base: Any, *args: Any, **kwargs: Any) -> bytes:
        return export(export_dir_base, lambda directory: stock(self, directory, *args, **kwargs))

    tf.estimator.Estimator._export_all_saved_models = wrapped


def is_called_by_exporter() -> bool:
    module = "tensorflow_estimator.python.estimator.exporter"
    return any(frame.f_globals.get("__name__") == module for frame in callers.frames())

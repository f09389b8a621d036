"""The protocol buffers that a SavedModel is made of."""

from __future__ import annotations

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mx_rec.compat import tf

__all__ = ["AssetFileDef", "FunctionDef", "SavedModel", "VariableDef", "set_text"]


def set_text(op: tf.Operation, attribute: str, text: str) -> None:
    op._set_attr(attribute, tf.AttrValue(s=text.encode()))

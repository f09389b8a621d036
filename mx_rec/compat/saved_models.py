"""The protocol buffers that a SavedModel is made of."""

from typing import Any

from google.protobuf.wrappers_pb2 import StringValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import nested_structure_coder

__all__ = [
    "AssetFileDef",
    "FunctionDef",
    "SavedModel",
    "StringValue",
    "TrackableObjectGraph",
    "VariableDef",
    "op_def_registry",
    "structure_proto",
]


def structure_proto(structure: Any) -> Any:
    """Describes a saved function's arguments or results. The releases that Keras needs have it."""
    return nested_structure_coder.encode_structure(structure)

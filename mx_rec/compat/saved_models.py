"""The protocol buffers that a SavedModel is made of."""

from google.protobuf.wrappers_pb2 import StringValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.framework import op_def_registry

__all__ = [
    "AssetFileDef",
    "FunctionDef",
    "SavedModel",
    "StringValue",
    "TrackableObjectGraph",
    "VariableDef",
    "op_def_registry",
]

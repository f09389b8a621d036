"""The protocol buffers that a SavedModel is made of."""

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

__all__ = ["AssetFileDef", "FunctionDef", "SavedModel", "VariableDef"]

"""TensorFlow's private modules that a star import of Huawei's `npu_init` hands to a program."""

from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.client import session
from tensorflow.python.training import session_run_hook

__all__ = ["RewriterConfig", "config_pb2", "rewriter_config_pb2", "session", "session_run_hook"]

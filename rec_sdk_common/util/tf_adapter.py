"""The same as `mx_rec.util.tf_version_adapter`."""

from mx_rec.util.tf_version_adapter import hccl_ops, npu_ops

__all__ = ["hccl_ops", "npu_ops"]

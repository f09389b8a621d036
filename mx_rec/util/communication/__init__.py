"""Import paths that Rec SDK programs use."""

from mx_rec.util.communication import hccl_ops

__all__ = ["hccl_ops"]

"""`hccl_ops` off Ascend."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import tf


def allreduce(tensor: Any, reduction: str = "sum") -> tf.Tensor:
    return tf.identity(tensor)


def allgather(tensor: Any, rank_size: int | None = None) -> tf.Tensor:
    return tf.identity(tensor)


def broadcast(tensor: Any, root_rank: int = 0) -> Any:
    return [tf.identity(t) for t in tensor] if isinstance(tensor, list) else tf.identity(tensor)

"""`hccl_ops` and `npu_ops`: npu_bridge's where it is installed, and otherwise MPI's and stock ops."""

from __future__ import annotations

from typing import Any

from mx_rec.backends import npu, stock_npu_ops
from mx_rec.distributed import collectives

__all__ = ["hccl_ops", "npu_ops"]


class _NpuOps:
    """Programs import `npu_ops` whether or not they use it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(npu.load("estimator.npu_ops") if npu.installed() else stock_npu_ops, name)


hccl_ops: Any = npu.hccl_ops() or collectives
npu_ops: Any = _NpuOps()

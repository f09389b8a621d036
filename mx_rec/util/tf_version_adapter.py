"""`hccl_ops` and `npu_ops`: npu_bridge's where it is installed, and otherwise MPI's."""

from __future__ import annotations

from typing import Any

from mx_rec.distributed import collectives, npu

__all__ = ["hccl_ops", "npu_ops"]


class _NoNpuOps:
    """Programs import `npu_ops` whether or not they use it."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"npu_ops.{name} needs npu_bridge, which is not installed. Off Ascend, use "
            "TensorFlow's own op."
        )


hccl_ops: Any = npu.module("hccl.hccl_ops") or collectives
npu_ops: Any = npu.module("estimator.npu_ops") or _NoNpuOps()

"""Optimizers that average over the ranks, or scale the loss."""

from __future__ import annotations

import copy
from typing import Any, Iterable

from mx_rec.backends.placement import NO_ROW
from mx_rec.compat import graphs, tf
from mx_rec.compat.optimizers import WrappingOptimizer
from mx_rec.distributed import gradient_kind
from mx_rec.distributed.collectives import WORLD
from mx_rec.distributed.dense import DistributedOptimizer
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.native.ops import RowGradient
from mx_rec.optimizers.pairs import split
from mx_rec.runner.plugin import hccl_ops
from mx_rec.runner.plugin.absent import for_the_card
from mx_rec.v1.lookups import updates
from mx_rec.v1.model import cache_rows, graph_model
from mx_rec.v1.model.table import Table


def npu_allreduce(
    values: Any, reduction: str = "mean", fusion: int = 1, fusion_id: int = -1, group: str = WORLD
) -> Any:
    """`hccl_ops.allreduce` of a tensor, an `IndexedSlices` or a list of them. It also takes "mean"."""
    if isinstance(values, (list, tuple)):
        return [npu_allreduce(each, reduction, fusion, fusion_id, group) for each in values]
    if reduction == "mean":
        return _divided(npu_allreduce(values, "sum", fusion, fusion_id, group), get_rank_size())
    if isinstance(values, tf.IndexedSlices) and reduction == "sum" and not gradient_kind.of(values):
        parts = [hccl_ops.allgather(part, group=group) for part in (values.values, values.indices)]
        return tf.IndexedSlices(*parts, values.dense_shape)
    return hccl_ops.allreduce(values, reduction, fusion, fusion_id, group)


def allreduce(tensor: Any, average: bool = True) -> Any:
    return npu_allreduce(tensor, "mean" if average else "sum")


class _Averaging(DistributedOptimizer):
    """It gathers a sparse gradient on the card too, as the plug-in does."""

    _reduce = hccl_ops.on_card(DistributedOptimizer._reduce)


class NPUDistributedOptimizer(WrappingOptimizer):
    """`compute_gradients` averages the dense gradients. `apply_gradients` takes them as they are."""

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        is_weight_update_sharding: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name or f"Distributed{type(optimizer).__name__}")
        for_the_card(
            "NPUDistributedOptimizer",
            ["is_weight_update_sharding"] if is_weight_update_sharding else [],
        )

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return _Averaging(self._optimizer, "mean").compute_gradients(*args, **kwargs)

    def apply_gradients(self, *args: Any, **kwargs: Any) -> tf.Operation:
        return self._optimizer.apply_gradients(*args, **kwargs)


def npu_distributed_optimizer_wrapper(optimizer: tf.train.Optimizer) -> tf.train.Optimizer:
    """`optimizer` itself, whose `compute_gradients` now averages."""
    optimizer.compute_gradients = NPUDistributedOptimizer(copy.copy(optimizer)).compute_gradients
    return optimizer


class NPULossScaleOptimizer(WrappingOptimizer):
    """Takes gradients of a scaled loss, and skips a step in which one is not finite on some rank."""

    def __init__(
        self, opt: tf.train.Optimizer, loss_scale_manager: Any, is_distributed: bool = False
    ) -> None:
        super().__init__(opt, f"NPULossScaleOptimizer{type(opt).__name__}")
        self._manager, self._is_distributed = loss_scale_manager, is_distributed

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        loss = loss() if callable(loss) else loss
        scale = tf.cast(tf.convert_to_tensor(self._manager.get_loss_scale()), loss.dtype.base_dtype)
        pairs = self._optimizer.compute_gradients(loss * scale, *args, **kwargs)
        return [(_divided(gradient, scale), variable) for gradient, variable in pairs]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        if not getattr(self._manager, "get_enable_overflow_check", lambda: True)():
            return self._optimizer.apply_gradients(grads_and_vars, global_step, name)
        by_table, dense = split(grads_and_vars)
        values = [_values(each) for each in (*by_table.values(), *(g for g, _ in dense))]
        is_finite = tf.reduce_all([tf.reduce_all(tf.is_finite(each)) for each in values])
        # Each rank has its own part of a table's gradient, and all must skip together.
        if self._is_distributed or by_table:
            is_finite = hccl_ops.allreduce(tf.cast(is_finite, tf.int32), "min", fusion=0) > 0
        pairs = [*dense, *((_only_if(is_finite, t, g), t.variable) for t, g in by_table.items())]
        tables = graph_model.of(is_finite.graph).tables.values()
        only_if = next((table.backend.conditionally for table in tables), graphs.only_if)
        applied = only_if(
            is_finite, lambda: self._optimizer.apply_gradients(pairs, global_step, name)
        )
        return tf.group(applied, self._manager.update_loss_scale(is_finite))


class NPUOptimizer(NPUDistributedOptimizer):
    """Averages if `is_distributed`, and scales the loss if `is_loss_scale`."""

    def __init__(
        self,
        opt: tf.train.Optimizer,
        loss_scale_manager: Any = None,
        is_distributed: bool = False,
        is_loss_scale: bool = False,
        is_tailing_optimization: bool = False,
        name: str | None = None,
    ) -> None:
        if is_loss_scale and loss_scale_manager is None:
            raise ValueError("With is_loss_scale=True, NPUOptimizer needs a loss_scale_manager.")
        for_the_card("NPUOptimizer", ["is_tailing_optimization"] if is_tailing_optimization else [])
        inner = NPUDistributedOptimizer(opt) if is_distributed else opt
        if is_loss_scale:
            inner = NPULossScaleOptimizer(inner, loss_scale_manager, is_distributed)
        super().__init__(inner, name=name or f"NPUOptimizer{type(opt).__name__}")

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)


def _only_if(is_kept: tf.Tensor, table: Table, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """The gradient, or one with no rows. On Ascend a table's update runs even in a skipped step."""
    rows, sums = updates.distinct(table, gradient)
    if table.backend.static_shapes:
        rows, sums = tf.where_v2(is_kept, rows, NO_ROW), tf.where_v2(is_kept, sums, 0)
    else:
        count = tf.where_v2(is_kept, tf.size(rows), 0)
        rows, sums = rows[:count], sums[:count]
    return cache_rows.distinct_slices(table, RowGradient(rows, sums))


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _divided(gradient: Any, divisor: Any) -> Any:
    if gradient is None:
        return None
    values = tf.div(_values(gradient), tf.cast(divisor, _values(gradient).dtype))
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values

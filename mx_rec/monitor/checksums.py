"""Checksums of matrix products: if C = A B, then C's row sums are A times B's row sums."""

from __future__ import annotations

import math
from typing import NamedTuple

from mx_rec.compat import devices, graphs, inspection, tf
from mx_rec.log import logger
from mx_rec.monitor.watching import Watcher
from mx_rec.native import monitor_ops

_BATCHED = ("adj_x", "adj_y")
_TRANSPOSES = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMul": _BATCHED,
    "BatchMatMulV2": _BATCHED,
    "BatchMatMulV3": _BATCHED,
}


class _Format(NamedTuple):
    epsilon: float
    smallest: float  # Of the normal numbers.
    largest: float


_FORMATS = {
    tf.float16: _Format(2.0**-10, 2.0**-14, 65504.0),
    tf.bfloat16: _Format(2.0**-7, 2.0**-126, 3.3e38),
    tf.float32: _Format(2.0**-23, 2.0**-126, 3.4e38),
    tf.float64: _Format(2.0**-52, 2.0**-1022, 1.7e308),
}


def verify_products(watcher: Watcher, tolerance: float | None) -> None:
    """Puts a check behind each product. While the guard has them off, it computes nothing."""
    graph = watcher.graph
    ops = graph.get_operations()
    products = [op for op in ops if op.type in _TRANSPOSES and op.outputs[0].dtype in _FORMATS]
    if not products:
        logger.warning(
            "SilentFaultHook has no checksum to verify: the graph has no matrix product."
        )
    with graphs.top_level(graph), watcher.name_scope(), watcher.backend.host_scope():
        is_on = monitor_ops.is_verifying(watcher.guard.id)
    for op in products:
        result = op.outputs[0]
        users = result.consumers()
        with inspection.beside(op), watcher.name_scope():
            done = _check(watcher, op, is_on, tolerance)
            with tf.control_dependencies([done]), tf.device(op.device):
                checked = tf.identity(result)
        for user in users:
            for index, tensor in enumerate(list(user.inputs)):
                if tensor is result:
                    graphs.replace_input(user, index, checked)


def _check(
    watcher: Watcher, op: tf.Operation, is_on: tf.Tensor, tolerance: float | None
) -> tf.Operation:
    """Not `tf.cond`, whose function-style form would put a host op in a device's function."""
    dtype = op.outputs[0].dtype
    # Accelerators multiply float32 at half precision, and sum 16-bit types in float32.
    is_on_cpu = _is_on_cpu(watcher, op)
    multiplied = tf.float16 if dtype == tf.float32 and not is_on_cpu else dtype
    summed = _FORMATS[tf.float32 if dtype.size == 2 and not is_on_cpu else dtype]
    if tolerance is None:
        tolerance = 2 * _FORMATS[multiplied].epsilon
    transposes = [op.get_attr(name) for name in _TRANSPOSES[op.type]]
    # An Ascend card cannot skip a part of a cluster whose results go to the host.
    is_always_computed = watcher.backend.is_clustered
    with tf.device(op.device):
        a, b, c = (
            tensor if is_always_computed else tf.raw_ops.Switch(data=tensor, pred=is_on)[1]
            for tensor in (*op.inputs, op.outputs[0])
        )
        error = _error(a, b, c, transposes, tolerance, summed)
    with watcher.backend.host_scope():
        if is_always_computed:
            error = tf.raw_ops.Switch(data=error, pred=is_on)[1]
        channel = watcher.new_channel("checksum", op.name)
        return graphs.only_if(is_on, lambda: monitor_ops.report_checksum(channel, error))


def _is_on_cpu(watcher: Watcher, op: tf.Operation) -> bool:
    """With the tables on the CPU, TensorFlow still puts the model on a GPU if it has one."""
    is_pinned = tf.DeviceSpec.from_string(op.device).device_type == "CPU"
    return watcher.backend.cache_on_host and (is_pinned or not devices.visible_gpus())


def _error(
    a: tf.Tensor,
    b: tf.Tensor,
    c: tf.Tensor,
    transposes: list[bool],
    tolerance: float,
    summed: _Format,
) -> tf.Tensor:
    """The worst row's discrepancy, in units of what rounding can explain."""
    stored = _FORMATS[c.dtype]
    dtype = tf.float64 if c.dtype == tf.float64 else tf.float32
    a, b, c = (tf.cast(matrix, dtype) for matrix in (a, b, c))
    a_axis, b_axis = (-2 if transposed else -1 for transposed in transposes)

    # With no matrix product in it, this does not lean on the unit that it checks.
    def row_sums(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        weights = tf.expand_dims(tf.reduce_sum(right, b_axis), -3 - a_axis)
        return tf.reduce_sum(left * weights, a_axis)

    discrepancy = tf.abs(tf.reduce_sum(c, -1) - row_sums(a, b))
    mass = row_sums(tf.abs(a), tf.abs(b))
    inner, columns = tf.cast(tf.shape(a)[a_axis], dtype), tf.cast(tf.shape(c)[-1], dtype)
    summing = 8 * summed.epsilon * tf.sqrt(inner + columns)
    allowed = (tolerance + summing) * mass + (inner + 1) * (columns + 1) * stored.smallest
    infinity = tf.constant(math.inf, dtype)
    errors = tf.where_v2(tf.is_nan(discrepancy), infinity, discrepancy / allowed)
    # A row that may overflow, or whose inputs are not finite, says nothing of the hardware.
    errors = tf.where_v2(mass < stored.largest, errors, tf.zeros([], dtype))
    return tf.cast(tf.maximum(tf.reduce_max(errors), 0), tf.float32)

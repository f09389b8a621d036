"""Typed functions for the ops of ops/tf/guard_ops.cc and profiler_ops.cc.

A `channel` is int64 [2]: a guard's id, and a channel of it. Each timing op but the last gives a time.
"""

from __future__ import annotations

from typing import Sequence

from mx_rec.compat import tf
from mx_rec.native.library import library, shaped


def watch_gradient(
    channel: tf.Tensor, gradient: tf.Tensor, loss_scale: tf.Tensor, is_applied: tf.Tensor
) -> tf.Operation:
    return library.mx_rec_watch_gradient(channel, gradient, loss_scale, is_applied)


def largest_magnitude(values: tf.Tensor) -> tf.Tensor:
    """In stock ops, so that one number leaves the device. A maximum may drop a NaN; a sum cannot."""
    magnitudes = tf.abs(values)
    total = tf.reduce_sum(magnitudes)
    return tf.where_v2(tf.is_nan(total), total, tf.maximum(tf.reduce_max(magnitudes), 0.0))


def is_verifying(guard: int) -> tf.Tensor:
    return shaped(library.mx_rec_is_verifying(guard), [])


def report_checksum(channel: tf.Tensor, error: tf.Tensor) -> tf.Operation:
    return library.mx_rec_report_checksum(channel, error)


def check_may_save(guard: int) -> tf.Operation:
    return library.mx_rec_check_may_save(guard)


def begin_read(pipeline: int, batch: tf.Tensor) -> tf.Tensor:
    return shaped(library.mx_rec_begin_read(pipeline, batch), [])


def end_read(began: tf.Tensor) -> tf.Tensor:
    return shaped(library.mx_rec_end_read(began), [])


def begin_cut(after: Sequence[tf.Tensor]) -> tf.Tensor:
    return library.mx_rec_begin_cut(list(after))


def end_cut(pipeline: int, began: tf.Tensor, after: Sequence[tf.Tensor]) -> tf.Tensor:
    return library.mx_rec_end_cut(pipeline, began, list(after))


def begin_wait(pipeline: int) -> tf.Tensor:
    return library.mx_rec_begin_wait(pipeline)


def end_wait(pipeline: int, began: tf.Tensor) -> tf.Operation:
    return library.mx_rec_end_wait(pipeline, began)

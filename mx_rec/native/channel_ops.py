"""Typed functions for the ops of ops/tf/channel_ops.cc. See docs/channels.md."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.native.library import as_bytes, library, shaped

MOST_SWAPPED_TABLES = 6
SWAP_STATUSES = 48


class Scope(NamedTuple):
    """Where an op finds a channel in the process, and how long it waits on it."""

    planner: tf.Tensor
    timeout_s: float


class CardSettings(NamedTuple):
    device: int
    timeout_s: float

    def tensor(self) -> tf.Tensor:
        return _numbers([self.device, _milliseconds(self.timeout_s)])


def get(scope: Scope, channel: str, specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    inputs = scope.planner, as_bytes(channel), _milliseconds(scope.timeout_s), _encoded(specs)
    return _as_declared(library.mx_rec_channel_get(*inputs, U=_types(specs)), specs)


def put(scope: Scope, channel: str, tensors: Sequence[tf.Tensor]) -> tf.Operation:
    inputs = scope.planner, as_bytes(channel), _milliseconds(scope.timeout_s)
    return library.mx_rec_channel_put(*inputs, _message(tensors))


def call(
    scope: Scope,
    channel: str,
    request: Sequence[tf.Tensor],
    reply_channel: str,
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    inputs = as_bytes(channel), as_bytes(reply_channel), _milliseconds(scope.timeout_s)
    reply = library.mx_rec_channel_call(
        scope.planner, *inputs, _encoded(specs), _message(request), U=_types(specs)
    )
    return _as_declared(reply, specs)


def queue_addresses(scope: Scope, channel: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Of a channel in shared memory, and of its idle queue."""
    queue, idle = library.mx_rec_queue_addresses(scope.planner, as_bytes(channel))
    return shaped(queue, []), shaped(idle, [])


def rma_swap(
    in_rows: tf.Tensor,
    out_rows: tf.Tensor,
    tables: Sequence[tf.Tensor],
    swap_in: tf.Tensor | int,
    swap_out: tf.Tensor | int,
    timeout_s: float,
    name: str | None = None,
) -> tf.Tensor:
    """Writes the tables' buffers in place, so they must be those of ref variables."""
    statuses = library.mx_rec_rma_swap(
        in_rows, out_rows, swap_in, swap_out, _milliseconds(timeout_s), list(tables), name=name
    )
    return shaped(statuses, [SWAP_STATUSES])


def card_get_next(
    settings: CardSettings, channel: str, specs: Sequence[tf.TensorSpec], name: str | None
) -> list[tf.Tensor]:
    inputs = as_bytes(channel), settings.tensor(), _encoded(specs)
    return _as_declared(library.mx_rec_card_get_next(*inputs, U=_types(specs), name=name), specs)


def card_outfeed_enqueue(
    settings: CardSettings, channel: str, tensors: Sequence[tf.Tensor], name: str | None
) -> tf.Operation:
    inputs = as_bytes(channel), settings.tensor(), _message(tensors)
    return library.mx_rec_card_outfeed_enqueue(*inputs, name=name)


def outfeed_dequeue(
    settings: CardSettings, channel: str, specs: Sequence[tf.TensorSpec], name: str | None
) -> list[tf.Tensor]:
    inputs = as_bytes(channel), settings.tensor(), _encoded(specs)
    return _as_declared(library.mx_rec_outfeed_dequeue(*inputs, U=_types(specs), name=name), specs)


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, 1e9) * 1000)


def _numbers(values: Sequence[int]) -> tf.Tensor:
    return tf.constant(values, tf.int64)


def _types(described: Sequence[tf.Tensor | tf.TensorSpec]) -> list[tf.DType]:
    types = [each.dtype.base_dtype for each in described]
    if not types:
        raise ValueError("A message needs at least one tensor.")
    for dtype in types:
        if not (dtype.is_integer or dtype in (tf.float16, tf.float32, tf.float64, tf.bool)):
            raise TypeError(f"A channel carries numbers and bools, and no tensor of {dtype.name}.")
    return types


def _message(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    tensors = [tf.convert_to_tensor(value) for value in values]
    _types(tensors)
    return tensors


def _encoded(specs: Sequence[tf.TensorSpec]) -> tf.Tensor:
    numbers = []
    for spec in specs:
        rank = spec.shape.ndims
        lengths = [] if rank is None else [-1 if n is None else n for n in spec.shape.as_list()]
        numbers += [spec.dtype.as_datatype_enum, -1 if rank is None else rank, *lengths]
    return _numbers(numbers)


def _as_declared(tensors: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    return [shaped(tensor, spec.shape) for tensor, spec in zip(tensors, specs)]

"""Typed functions for the ops of a step on several ranks."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.config.table import VALUE_DTYPES
from mx_rec.native.library import as_bytes, library, shaped
from mx_rec.native.ops import Deduplicated, empty


def group_by_owner(keys: Deduplicated, ranks: int, pad_to: int = 0) -> Deduplicated:
    """With `pad_to`, each rank's keys are padded with -1 to that many."""
    unique, counts, sizes, inverse_indices = library.mx_rec_group_by_owner(
        [ranks, pad_to], keys.unique, keys.counts, list(keys.inverse_indices)
    )
    return Deduplicated(
        shaped(unique, [None]),
        shaped(counts, [None]),
        [shaped(new, old.shape) for new, old in zip(inverse_indices, keys.inverse_indices)],
        shaped(sizes, [ranks]),
    )


def sentinel(listener: int, until_run_ends: bool = False) -> tf.Tensor:
    """A serial number and the run's. `engine.take_sentinel_events` tells when the tensor is freed.

    It has no input, so it is issued even in a run whose iterator has ended.
    """
    issued = shaped(library.mx_rec_token(tf.constant(listener, tf.int64)), [2])
    if not until_run_ends:
        return issued
    # A TensorArray lives as long as the run.
    handle, flow = tf.raw_ops.TensorArrayV3(size=1, dtype=tf.int64)
    kept = tf.raw_ops.TensorArrayWriteV3(handle=handle, index=0, value=issued, flow_in=flow)
    with tf.control_dependencies([kept]):
        # A copy, since Python shares an input's memory, and a traceback could keep it alive.
        return tf.gather(issued, [0, 1])


class Request(NamedTuple):
    """An exchange that an op has begun. Each list that such an op takes has a tensor for each group."""

    id: tf.Tensor  # [2]: its number and the run's. The exchange lives as long as this tensor.
    is_pending: tf.Tensor  # If so, Python must see it through before `receive`.


def _send(op: Any, name: str, sentinel: tf.Tensor, *inputs: Any) -> Request:
    request, is_pending = op(as_bytes(name), sentinel, *inputs)
    return Request(shaped(request, [2]), shaped(is_pending, []))


def _numbers(dtypes: Sequence[str]) -> list[int]:
    return [VALUE_DTYPES.index(dtype) for dtype in dtypes]


def _or_empty(tensors: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    return [empty(tf.int32) if tensor is None else tensor for tensor in tensors]


def send_keys(
    name: str,
    sentinel: tf.Tensor,
    votes: Sequence[tf.Tensor],
    keys: Sequence[tf.Tensor],
    counts: Sequence[tf.Tensor | None],
    sizes: Sequence[tf.Tensor | None],
    times: Sequence[tf.Tensor],
) -> Request:
    """Each group receives keys, counts, times and sizes. Last come the `votes`, ORed over the ranks."""
    stacked = tf.stack(list(votes)) if votes else empty(tf.bool)
    lists = keys, _or_empty(counts), _or_empty(sizes), times
    return _send(library.mx_rec_send_keys, name, sentinel, stacked, *lists)


def send_rows(
    name: str,
    sentinel: tf.Tensor,
    dtypes: Sequence[str],
    values: Sequence[tf.Tensor],
    found: Sequence[tf.Tensor],
    inverse: Sequence[tf.Tensor],
    received: Sequence[tf.Tensor],
) -> Request:
    """Each group receives the rows of the keys that this rank sent, and which were found.

    `dtypes` has what each group's `values` travel as. Those may be lazy.
    """
    lists = values, found, inverse, received
    if set(dtypes) == {"float32"}:
        return _send(library.mx_rec_send_rows, name, sentinel, *lists)
    return _send(library.mx_rec_send_rows_as, name, sentinel, _numbers(dtypes), *lists)


def send_gradients(
    name: str,
    sentinel: tf.Tensor,
    dtypes: Sequence[str],
    indices: Sequence[tf.Tensor],
    sums: Sequence[tf.Tensor],
    sent: Sequence[tf.Tensor | None],
    inverse: Sequence[tf.Tensor],
    received: Sequence[tf.Tensor],
    rows: Sequence[tf.Tensor],
    lazy: bool,
) -> Request:
    """`indices` are among the sent keys. Each group receives cache rows, and all ranks' sums."""
    lists = indices, sums, _or_empty(sent), inverse, received, rows
    if set(dtypes) == {"float32"} and not lazy:
        return _send(library.mx_rec_send_gradients, name, sentinel, *lists)
    return _send(library.mx_rec_send_gradients_as, name, sentinel, _numbers(dtypes), lazy, *lists)


def receive(request: Request, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    return list(library.mx_rec_receive(request.id, dtypes))


def bind(handle: tf.Tensor, fields: Sequence[tf.Tensor]) -> tf.Tensor:
    """`handle`, once the engine knows where the cache is."""
    return shaped(library.mx_rec_bind(handle, list(fields)), [])

"""What the ranks of a Keras model exchange, other than a lookup's keys and rows."""

from __future__ import annotations

import functools
import json
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.distributed import job as jobs
from mx_rec.distributed import reductions, turns, waiting
from mx_rec.distributed.exchanges import CollectiveKey, Column
from mx_rec.distributed.job import Job
from mx_rec.distributed.waits import PeerError, Work
from mx_rec.distributed.wire import RowFormat
from mx_rec.keras.updates import TableGradient
from mx_rec.native import engine
from mx_rec.native.library import shaped

_GRADIENTS = turns.key("the gradients", "an optimizer's step")
_DENSE = turns.key("the dense gradients", "an optimizer's step")
_NORMS = turns.key("the gradients' norms", "the clipping of gradients")
_FINITE = turns.key("the check for overflow", "the loss scaler's check for overflow")
_WEIGHTS = turns.key("the dense weights", "the broadcast of the dense weights")
_REPORTS = CollectiveKey("reports", "SyncRanksCallback")


class _Route(NamedTuple):
    """How a gradient of some rows gets to other ranks."""

    to_owners: bool  # Else every rank gets all of it.
    is_summed: bool  # By key.
    is_averaged: bool
    row_format: RowFormat | None = None  # A table's.


def joined(
    gradients: Sequence[Any],
    weights: Sequence[Any],
    rate: tf.Tensor,
    steps: tf.Tensor,
    on_step: Callable[[], None],
) -> tuple[list[Any], tf.Tensor]:
    """Each gradient's mean over the ranks, and a tensor that waits for them.

    Of a sharded table's, it gives the keys that this rank owns. Each run calls `on_step`.
    """
    sparse: dict[int, tuple[_Route, tf.Tensor, tf.Tensor]] = {}
    dense: dict[int, tf.Tensor] = {}
    kinds = []
    for i, (gradient, weight) in enumerate(zip(gradients, weights)):
        kind = "none" if gradient is None else str(list(weight.shape))
        if isinstance(gradient, TableGradient):
            config = gradient.table.config
            row_format = RowFormat(gradient.table.sharding.exchange_dtype, config.dim)
            route = _Route(not config.replicated, True, config.averages_over_ranks, row_format)
            sparse[i], kind = (route, gradient.keys, gradient.values), config.name
        elif isinstance(gradient, tf.IndexedSlices):
            indices = tf.cast(gradient.indices, tf.int64)
            sparse[i] = (_Route(False, False, True), indices, gradient.values)
        elif gradient is not None:
            dense[i] = tf.convert_to_tensor(gradient)
        kinds.append(kind)
    dtype = tf.float64 if any(g.dtype == tf.float64 for g in dense.values()) else tf.float32
    flat = [tf.cast(tf.reshape(gradient, [-1]), dtype) for gradient in dense.values()]
    progress = tf.stack([tf.cast(steps, tf.float64), tf.cast(rate, tf.float64)])
    inputs = [tf.concat([tf.zeros([0], dtype), *flat], 0)]
    inputs += [tensor for _, *tensors in sparse.values() for tensor in tensors]
    routes = [route for route, _, _ in sparse.values()]
    work = functools.partial(_join, routes, f"gradients {', '.join(kinds)}", on_step)
    vector, *arrived = turns.op(work, [progress, *inputs], [tensor.dtype for tensor in inputs])

    means = list(gradients)
    sizes = [int(np.prod(tuple(weights[i].shape))) for i in dense]
    for (i, own), mean in zip(dense.items(), tf.split(vector, sizes) if dense else ()):
        means[i] = tf.cast(tf.reshape(mean, list(weights[i].shape)), own.dtype)
    for i, keys, values in zip(sparse, arrived[0::2], arrived[1::2]):
        own = gradients[i]
        keys, values = shaped(keys, [None]), shaped(values, [None, *weights[i].shape[1:]])
        if isinstance(own, TableGradient):
            means[i] = TableGradient(own.token, keys, values)
        else:
            means[i] = tf.IndexedSlices(values, tf.cast(keys, own.indices.dtype), own.dense_shape)
    return means, vector


def _join(
    routes: Sequence[_Route],
    signature: str,
    on_step: Callable[[], None],
    job: Job,
    progress: np.ndarray,
    vector: np.ndarray,
    *sparse: np.ndarray,
) -> Work:
    on_step()
    turns.begin_update(job)
    columns = [Column(progress[None])]
    for route, keys, values in zip(routes, sparse[0::2], sparse[1::2]):
        sizes = None
        if route.row_format is not None:
            values = route.row_format.pack(values)
        if route.to_owners:
            places, counts = engine.order_by_owner(keys, job.size)
            order, sizes = np.empty_like(places), counts.tolist()
            order[places] = np.arange(len(places))
            keys, values = keys.take(order), values.take(order, 0)
        columns += [Column(keys, sizes), Column(values, sizes)]
    of_ranks, *arrived = (yield job.exchange(_GRADIENTS, columns, signature)).arrays
    _check_progress(of_ranks)
    if vector.size:
        vector = (yield from reductions.reduce(job, _DENSE, vector.copy(), "sum")) / job.size
    outputs = [vector]
    for route, keys, values in zip(routes, arrived[0::2], arrived[1::2]):
        if route.row_format is not None:
            values = route.row_format.unpack(values)
        if route.is_summed:
            keys, inverse_indices = engine.distinct(keys)
            values = engine.sum_at(inverse_indices, len(keys), [values], values.shape[1])
        outputs += [keys, values / values.dtype.type(job.size) if route.is_averaged else values]
    return outputs


def _check_progress(of_ranks: np.ndarray) -> None:
    """Equal gradients keep the dense weights equal only if the optimizers are."""
    first_steps, first_rate = of_ranks[0]
    for rank, (steps, rate) in enumerate(of_ranks):
        if steps != first_steps or abs(rate - first_rate) > 1e-5 * abs(first_rate):
            raise PeerError(
                f"The ranks' optimizers differ: rank 0 has made {first_steps:.0f} steps and has the "
                f"learning rate {first_rate:g}, and rank {rank} has {steps:.0f} and {rate:g}. Restore "
                "the same checkpoint on every rank, and list SyncRanksCallback before any callback "
                "that sets the rate by a metric."
            )


def _reduced(key: CollectiveKey, reduction: str, job: Job, vector: np.ndarray) -> Work:
    return [(yield from reductions.reduce(job, key, vector.copy(), reduction))]


def norms(shards: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Each one's norm over all ranks, as a vector of one."""
    squares = tf.stack([tf.reduce_sum(tf.square(shard)) for shard in shards])
    (total,) = turns.op(functools.partial(_reduced, _NORMS, "sum"), [squares], [tf.float32])
    return tf.split(tf.sqrt(shaped(total, [len(shards)])), len(shards))


def all_true(flag: tf.Tensor) -> tf.Tensor:
    own = tf.cast(tf.reshape(flag, [1]), tf.int32)
    (least,) = turns.op(functools.partial(_reduced, _FINITE, "min"), [own], [tf.int32])
    return shaped(least, [1])[0] > 0


def broadcast(weights: Sequence[Any]) -> bool:
    """Gives the weights rank 0's values, now. Whether that changed any."""
    job, values = jobs.current(), [np.asarray(weight.numpy()) for weight in weights]
    own = [np.ascontiguousarray(value).reshape(-1).view(np.uint8) for value in values]
    columns = [Column(each if job.rank == 0 else each[:0]) for each in own]
    signature = "weights " + ", ".join(str(list(value.shape)) for value in values)
    arrived, has_changed = _exchanged(_WEIGHTS, columns, signature).arrays, False
    for weight, value, old, new in zip(weights, values, own, arrived):
        if not np.array_equal(old, new):
            weight.assign(new.view(value.dtype).reshape(value.shape))
            has_changed = True
    return has_changed


def reports(**own: Any) -> list[dict[str, Any]]:
    """Each rank's, once all have come. One that is in a training step gets an `OutOfRangeError`."""
    waiting.barrier()
    line = np.frombuffer(json.dumps(own).encode() + b"\n", np.uint8)
    (lines,) = _exchanged(_REPORTS, [Column(line)]).arrays
    return [json.loads(each) for each in lines.tobytes().splitlines()]


def _exchanged(key: CollectiveKey, columns: Sequence[Column], signature: str = "") -> Any:
    def work() -> Work:
        return (yield jobs.current().exchange(key, columns, signature))

    with turns.turn():
        return waiting.complete(work())

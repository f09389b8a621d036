"""`hccl_ops` off Ascend. Every rank gets the same bits. On one rank each is an identity."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from mx_rec.compat import graphs, tf
from mx_rec.distributed import fusion as buckets
from mx_rec.distributed import job as jobs
from mx_rec.distributed import marks, reductions, waiting
from mx_rec.distributed.exchanges import Column, Exchanges
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.distributed.runs import unique_purpose, withdrawing
from mx_rec.distributed.waiting import Work
from mx_rec.native.library import shaped

__all__ = ["allgather", "allreduce", "broadcast"]

_WORLD = "hccl_world_group"


def allreduce(
    tensor: Any, reduction: str = "sum", fusion: int = 1, *, group: str = _WORLD
) -> tf.Tensor:
    """The "sum", "prod", "min" or "max" over the ranks. With `fusion=0` it shares no exchange."""
    if not isinstance(reduction, str) or reduction not in reductions.UFUNCS:
        raise ValueError(
            f"allreduce's reduction must be one of {tuple(reductions.UFUNCS)}, not {reduction!r}."
        )
    if marks.kind_of(tensor) is not None:
        raise ValueError(
            "allreduce got a table's gradient, which already counts every rank's batch. Reduce only "
            "the dense gradients."
        )
    tensor = _numbers("allreduce", tensor, group)
    if get_rank_size() == 1:
        return tf.identity(tensor)
    with graphs.counted_as(tensor.graph, 1):
        flat = tf.reshape(tensor, [-1])
        reduced = buckets.reduced(flat, reduction) if fusion else reductions.op(flat, reduction)
        shape = tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor)
        result = shaped(tf.reshape(reduced, shape), tensor.shape)
        name = "MxRecAllreduce" if reduction == "sum" else "MxRecNoGradient"
        return _with_gradient(name, result, tensor)


def allgather(tensor: Any, rank_size: int | None = None, *, group: str = _WORLD) -> tf.Tensor:
    """The ranks' tensors, joined along the first axis, whose lengths may differ."""
    if rank_size is not None and rank_size != get_rank_size():
        raise ValueError(
            f"allgather's rank_size is {rank_size!r}, and the job has {get_rank_size()} ranks. Pass "
            "get_rank_size()."
        )
    tensor = _numbers("allgather", tensor, group)
    if tensor.shape.ndims == 0:
        tensor = tensor[None]
    if get_rank_size() == 1:
        return tf.identity(tensor)
    job, purpose = jobs.current(), unique_purpose("allgather", "the allgather '{name}'")

    def work(run: int, array: np.ndarray) -> Work:
        gathered = yield job.part(Exchanges).start(purpose, [Column(np.array(array, ndmin=1))])
        return gathered.arrays[0], np.int32(sum(gathered.sizes[0][: job.rank]))

    joined, start = waiting.op(work, [tensor], [tensor.dtype, tf.int32], withdrawing(job, purpose))
    joined.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return _with_gradient("MxRecAllgather", joined, tensor, shaped(start, []))


def broadcast(tensor: Any, root_rank: int = 0, *, group: str = _WORLD) -> Any:
    """The root's value of a tensor, or in one exchange of a list of them. It has no gradient."""
    if not isinstance(root_rank, (int, np.integer)) or not 0 <= root_rank < get_rank_size():
        raise ValueError(
            f"broadcast's root_rank must be from 0 to {get_rank_size() - 1}, not {root_rank!r}."
        )
    is_list = isinstance(tensor, (list, tuple))
    tensors = [_numbers("broadcast", each, group) for each in (tensor if is_list else [tensor])]
    if get_rank_size() > 1 and tensors:
        tensors = _from_root(tensors, int(root_rank))
    results = [tf.stop_gradient(each) for each in tensors]
    return results if is_list else results[0]


def _from_root(tensors: Sequence[tf.Tensor], root: int) -> list[tf.Tensor]:
    job, purpose = jobs.current(), unique_purpose("broadcast", "the broadcast '{name}'")

    def work(run: int, *arrays: np.ndarray) -> Work:
        columns = [Column(array[None][: get_rank_id() == root]) for array in map(np.array, arrays)]
        gathered = yield job.part(Exchanges).start(purpose, columns, form=f"root {root}")
        return [array[0] for array in gathered.arrays]

    outputs = waiting.op(work, tensors, [each.dtype for each in tensors], withdrawing(job, purpose))
    return [shaped(output, each.shape) for output, each in zip(outputs, tensors)]


def is_supported(dtype: tf.DType) -> bool:
    dtype = dtype.base_dtype
    return dtype.is_integer or dtype in (tf.float16, tf.float32, tf.float64, tf.bool)


def _numbers(collective: str, value: Any, group: str) -> tf.Tensor:
    if group != _WORLD:
        raise ValueError(f"Off Ascend, {collective} has only the group {_WORLD!r}, not {group!r}.")
    if tf.executing_eagerly():
        raise RuntimeError(f"{collective} builds a graph. Call tf.disable_eager_execution() first.")
    if marks.is_table(value):
        raise ValueError(
            f"{collective} got table '{value.op.name}', whose rows differ by rank. Give it only the "
            "dense variables, from get_dense_and_sparse_variable()."
        )
    tensor = tf.convert_to_tensor(value)
    if not is_supported(tensor.dtype):
        raise TypeError(f"{collective} cannot send {tensor.dtype.name}. Cast it to a plain number.")
    return tensor if tensor.dtype == tensor.dtype.base_dtype else tf.identity(tensor)


def _with_gradient(name: str, result: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
    output = tf.identity_n([result, *inputs])[0]
    graphs.set_gradient(output.op, name)
    return output


@tf.RegisterGradient("MxRecAllreduce")
def _allreduce_gradient(op: tf.Operation, gradient: Any, _: object) -> list[Any]:
    return [None, allreduce(gradient, fusion=0)]


@tf.RegisterGradient("MxRecAllgather")
def _allgather_gradient(op: tf.Operation, gradient: Any, *_: object) -> list[Any]:
    _, own, start = op.inputs
    return [None, allreduce(gradient, fusion=0)[start : start + tf.shape(own)[0]], None]


@tf.RegisterGradient("MxRecNoGradient")
def _no_gradient(op: tf.Operation, *_: object) -> list[Any]:
    raise LookupError(
        "Only an allreduce that sums has a gradient. Use tf.stop_gradient on this one."
    )

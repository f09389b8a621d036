"""`hccl_ops` off Ascend. Every rank gets the same bits. On one rank each is an identity."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from mx_rec.compat import graphs, tf
from mx_rec.distributed import all_to_all, gradient_kind, reductions, waiting
from mx_rec.distributed import fusion as buckets
from mx_rec.distributed import job as jobs
from mx_rec.distributed.exchanges import Column
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.distributed.waits import Work
from mx_rec.log import logger
from mx_rec.native.library import shaped

__all__ = [
    "all_to_all_v",
    "all_to_all_v_c",
    "allgather",
    "allreduce",
    "broadcast",
    "reduce",
    "reduce_scatter",
]

WORLD = "hccl_world_group"
_BY_ID = 2  # The `fusion` under which `fusion_id` counts.


def allreduce(
    tensor: Any, reduction: str = "sum", fusion: int = 1, fusion_id: int = -1, group: str = WORLD
) -> tf.Tensor:
    """The "sum", "prod", "min" or "max" over the ranks.

    With `fusion=0` it shares no exchange, and with 2 only that of tensors with its `fusion_id`.
    """
    _check_fusion("allreduce", fusion, fusion_id)
    if not isinstance(reduction, str) or reduction not in reductions.UFUNCS:
        raise ValueError(
            f"allreduce's reduction must be one of {tuple(reductions.UFUNCS)}, not {reduction!r}."
        )
    if gradient_kind.of(tensor) is not None:
        raise ValueError(
            "allreduce got a table's gradient, which already counts every rank's batch. Reduce only "
            "the dense gradients."
        )
    tensor = _numbers("allreduce", tensor, group)
    if get_rank_size() == 1:
        return tf.identity(tensor)
    with graphs.counted_as(tensor.graph, 1):
        flat = tf.reshape(tensor, [-1])
        if fusion:
            reduced = buckets.reduced(flat, reduction, fusion_id if fusion == _BY_ID else None)
        else:
            reduced = reductions.op(flat, reduction)
        shape = tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor)
        result = shaped(tf.reshape(reduced, shape), tensor.shape)
        name = "MxRecAllreduce" if reduction == "sum" else "MxRecNoGradient"
        return _with_gradient(name, result, tensor)


def reduce(
    tensor: Any,
    reduction: str,
    root_rank: int,
    fusion: int = 0,
    fusion_id: int = -1,
    group: str = WORLD,
) -> tf.Tensor:
    """`allreduce` on the root. The other ranks get their own tensor back."""
    _check_root("reduce", root_rank)
    reduced = allreduce(tensor, reduction, fusion, fusion_id, group)
    with tf.control_dependencies([reduced]):
        return tf.stop_gradient(reduced if get_rank_id() == root_rank else tensor)


def reduce_scatter(
    tensor: Any,
    reduction: str,
    rank_size: int,
    group: str = WORLD,
    fusion: int = 0,
    fusion_id: int = -1,
) -> tf.Tensor:
    """This rank's part of `allreduce`, whose first axis the ranks must divide."""
    _check_size("reduce_scatter", rank_size)
    reduced = allreduce(tensor, reduction, fusion, fusion_id, group)
    return tf.split(reduced, get_rank_size())[get_rank_id()]


def allgather(
    tensor: Any,
    rank_size: int | None = None,
    group: str = WORLD,
    fusion: int = 0,
    fusion_id: int = -1,
) -> tf.Tensor:
    """The ranks' tensors, joined along the first axis, whose lengths may differ."""
    _check_size("allgather", rank_size)
    _check_unfused("allgather", fusion, fusion_id)
    tensor = _numbers("allgather", tensor, group)
    if tensor.shape.ndims == 0:
        tensor = tensor[None]
    if get_rank_size() == 1:
        return tf.identity(tensor)
    job, key = jobs.current(), waiting.unique_key("allgather", "the allgather '{name}'")

    def work(run: int, array: np.ndarray) -> Work:
        gathered = yield job.exchange(key, [Column(np.array(array, ndmin=1))])
        return gathered.arrays[0], np.int32(sum(gathered.sizes[0][: job.rank]))

    joined, start = waiting.op(work, [tensor], [tensor.dtype, tf.int32], job.runs.withdrawing(key))
    joined.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return _with_gradient("MxRecAllgather", joined, tensor, shaped(start, []))


def broadcast(
    tensor: Any, root_rank: int = 0, fusion: int = 2, fusion_id: int = 0, group: str = WORLD
) -> Any:
    """The root's value of a tensor, or in one exchange of a list of them. It has no gradient."""
    _check_root("broadcast", root_rank)
    _check_unfused("broadcast", fusion, fusion_id, default=(_BY_ID, 0))
    is_list = isinstance(tensor, (list, tuple))
    tensors = [_numbers("broadcast", each, group) for each in (tensor if is_list else [tensor])]
    if get_rank_size() > 1 and tensors:
        tensors = _from_root(tensors, int(root_rank))
    results = [tf.stop_gradient(each) for each in tensors]
    return results if is_list else results[0]


def _from_root(tensors: Sequence[tf.Tensor], root: int) -> list[tf.Tensor]:
    job, key = jobs.current(), waiting.unique_key("broadcast", "the broadcast '{name}'")

    def work(run: int, *arrays: np.ndarray) -> Work:
        columns = [Column(array[None][: get_rank_id() == root]) for array in map(np.array, arrays)]
        gathered = yield job.exchange(key, columns, signature=f"root {root}")
        return [array[0] for array in gathered.arrays]

    outputs = waiting.op(work, tensors, [each.dtype for each in tensors], job.runs.withdrawing(key))
    return [shaped(output, each.shape) for output, each in zip(outputs, tensors)]


def all_to_all_v(
    send_data: Any,
    send_counts: Any,
    send_displacements: Any,
    recv_counts: Any,
    recv_displacements: Any,
    group: str = WORLD,
) -> tf.Tensor:
    """Sends each rank a stretch of the flattened data, and gives a vector of those that came.

    The counts and displacements have one entry for each rank, in elements. There is no gradient.
    """
    data = _numbers("all_to_all_v", send_data, group)
    layout = [send_counts, send_displacements, recv_counts, recv_displacements]
    return all_to_all.op(tf.reshape(data, [-1]), tf.stack([tf.cast(x, tf.int64) for x in layout]))


def all_to_all_v_c(
    send_data: Any,
    send_count_matrix: Any,
    rank: int,
    fusion: int = 0,
    fusion_id: int = -1,
    group: str = WORLD,
) -> tf.Tensor:
    """`all_to_all_v` of stretches without gaps. Rank i sends `send_count_matrix[i][j]` to rank j."""
    _check_unfused("all_to_all_v_c", fusion, fusion_id)
    if rank != get_rank_id():
        raise ValueError(
            f"all_to_all_v_c's rank is {rank!r}, and this is rank {get_rank_id()}. Pass get_rank_id()."
        )
    matrix = tf.reshape(tf.cast(send_count_matrix, tf.int64), [get_rank_size()] * 2)
    sent, received = matrix[rank], matrix[:, rank]
    starts = [tf.cumsum(counts, exclusive=True) for counts in (sent, received)]
    return all_to_all_v(send_data, sent, starts[0], received, starts[1], group)


def _check_size(collective: str, rank_size: int | None) -> None:
    if rank_size is not None and rank_size != get_rank_size():
        raise ValueError(
            f"{collective}'s rank_size is {rank_size!r}, and the job has {get_rank_size()} ranks. "
            "Pass get_rank_size()."
        )


def _check_root(collective: str, root_rank: int) -> None:
    if not isinstance(root_rank, (int, np.integer)) or not 0 <= root_rank < get_rank_size():
        raise ValueError(
            f"{collective}'s root_rank must be from 0 to {get_rank_size() - 1}, not {root_rank!r}."
        )


def _check_fusion(collective: str, fusion: int, fusion_id: int) -> None:
    if fusion not in (0, 1, _BY_ID):
        raise ValueError(f"{collective}'s fusion must be 0, 1 or 2, not {fusion!r}.")
    if not isinstance(fusion_id, (int, np.integer)):
        raise TypeError(f"{collective}'s fusion_id must be an integer, not {fusion_id!r}.")


def _check_unfused(
    collective: str, fusion: int, fusion_id: int, default: tuple[int, int] = (0, -1)
) -> None:
    _check_fusion(collective, fusion, fusion_id)
    if fusion and (fusion, fusion_id) != default:
        _log_unfused(collective)


@functools.lru_cache(maxsize=None)
def _log_unfused(collective: str) -> None:
    logger.info("%s(fusion=...) has no effect off Ascend: each call is one exchange.", collective)


def is_supported(dtype: tf.DType) -> bool:
    dtype = dtype.base_dtype
    return dtype.is_integer or dtype in (tf.float16, tf.float32, tf.float64, tf.bool)


def _numbers(collective: str, value: Any, group: str) -> tf.Tensor:
    if group != WORLD:
        raise ValueError(f"Off Ascend, {collective} has only the group {WORLD!r}, not {group!r}.")
    if tf.executing_eagerly():
        raise RuntimeError(f"{collective} builds a graph. Call tf.disable_eager_execution() first.")
    if gradient_kind.is_table(value):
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

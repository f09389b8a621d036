"""`hccl_ops` off Ascend. Every rank gets the same bits. On one rank each is an identity."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager

import numpy as np

from mx_rec.compat import devices, graphs, plugin, tf
from mx_rec.config import arguments
from mx_rec.distributed import fusion as buckets
from mx_rec.distributed import gradient_kind, reductions, waiting
from mx_rec.distributed.exchanges import CollectiveKey, Column
from mx_rec.distributed.job import Job
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.distributed.waits import Work
from mx_rec.log import info_once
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
    """Reduces a tensor over the ranks. Each gets the same bits, and only a sum has a gradient.

    Args:
        tensor: Numbers, of the same shape on every rank.
        reduction: `"sum"`, `"prod"`, `"min"` or `"max"`.
        fusion, fusion_id: With `fusion=1`, up to 64 tensors of known shape and at most 1 MiB each
            share an exchange, if they depend on the same inputs. With 2 they must also have the
            same `fusion_id`. With 0 the tensor shares none.
        group: Off Ascend there is only `"hccl_world_group"`.

    Returns:
        A tensor of the same shape.

    Raises:
        ValueError: `tensor` is a table or its gradient, or another argument is out of range.

    Example:
        >>> tf.Session().run(allreduce([1, 2], "sum")).tolist()
        [1, 2]
    """
    _check_fusion("allreduce", fusion, fusion_id)
    arguments.choice("allreduce's reduction", reduction, tuple(reductions.UFUNCS))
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
    """Reduces a tensor for one rank. It has no gradient.

    Args:
        tensor, reduction, fusion, fusion_id, group: As for `allreduce`.
        root_rank: The rank that gets the result.

    Returns:
        The result on the root, and `tensor` on the other ranks.

    Example:
        >>> tf.Session().run(reduce([1, 2], "max", root_rank=0)).tolist()
        [1, 2]
    """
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
    """Reduces a tensor, and gives each rank an equal part of its first axis.

    Args:
        tensor, reduction, group, fusion, fusion_id: As for `allreduce`.
        rank_size: `get_rank_size()`, which must divide the first axis.

    Returns:
        This rank's part.

    Example:
        >>> tf.Session().run(reduce_scatter([1, 2], "sum", rank_size=1)).tolist()
        [1, 2]
    """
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
    """Gives every rank all the ranks' tensors. It has a gradient.

    Args:
        tensor: Numbers. The length of the first axis may differ by rank.
        rank_size: If given, it must be `get_rank_size()`.
        group, fusion, fusion_id: As for `allreduce`, but off Ascend each call is one exchange.

    Returns:
        The tensors, joined along the first axis in the order of the ranks.

    Example:
        >>> tf.Session().run(allgather(7)).tolist()
        [7]
    """
    _check_size("allgather", rank_size)
    _check_unfused("allgather", fusion, fusion_id)
    tensor = _numbers("allgather", tensor, group)
    if tensor.shape.ndims == 0:
        tensor = tensor[None]
    if get_rank_size() == 1:
        return tf.identity(tensor)

    def work(job: Job, key: CollectiveKey, array: np.ndarray) -> Work:
        gathered = yield job.exchange(key, [Column(np.array(array, ndmin=1))])
        return gathered.arrays[0], np.int32(sum(gathered.sizes[0][: job.rank]))

    joined, start = waiting.collective("allgather", work, [tensor], [tensor.dtype, tf.int32])
    joined.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return _with_gradient("MxRecAllgather", joined, tensor, shaped(start, []))


def broadcast(
    tensor: Any, root_rank: int = 0, fusion: int = 2, fusion_id: int = 0, group: str = WORLD
) -> Any:
    """Gives every rank the root's value. It has no gradient.

    Args:
        tensor: A tensor, or a list of them, which takes one exchange.
        root_rank: The rank whose value is sent.
        fusion, fusion_id, group: As for `allgather`.

    Returns:
        A tensor, or a list for a list.

    Example:
        >>> tf.Session().run(broadcast(tf.constant([1, 2]), root_rank=0)).tolist()
        [1, 2]
    """
    _check_root("broadcast", root_rank)
    _check_unfused("broadcast", fusion, fusion_id, default=(_BY_ID, 0))
    root, is_list = int(root_rank), isinstance(tensor, (list, tuple))
    tensors = [_numbers("broadcast", each, group) for each in (tensor if is_list else [tensor])]

    def work(job: Job, key: CollectiveKey, *arrays: np.ndarray) -> Work:
        columns = [Column(array[None][: job.rank == root]) for array in map(np.array, arrays)]
        gathered = yield job.exchange(key, columns, signature=f"root {root}")
        return [array[0] for array in gathered.arrays]

    if get_rank_size() > 1 and tensors:
        outputs = waiting.collective("broadcast", work, tensors, [each.dtype for each in tensors])
        tensors = [shaped(output, each.shape) for output, each in zip(outputs, tensors)]
    results = [tf.stop_gradient(each) for each in tensors]
    return results if is_list else results[0]


def all_to_all_v(
    send_data: Any,
    send_counts: Any,
    send_displacements: Any,
    recv_counts: Any,
    recv_displacements: Any,
    group: str = WORLD,
) -> tf.Tensor:
    """Sends each rank a slice of the flattened data, as `MPI_Alltoallv` does. It has no gradient.

    Args:
        send_data: Numbers, of any shape.
        send_counts, send_displacements: The length and start of each rank's slice, in elements.
        recv_counts, recv_displacements: The same for what each rank sends to this one.
        group: As for `allreduce`.

    Returns:
        A vector of the slices that came, with zeros between them.

    Example:
        >>> tf.Session().run(all_to_all_v([5, 6, 7], [2], [1], [2], [0])).tolist()
        [6, 7]
    """
    vector, ranks = tf.reshape(_numbers("all_to_all_v", send_data, group), [-1]), get_rank_size()
    rows = [send_counts, send_displacements, recv_counts, recv_displacements]
    layout = tf.stack([tf.cast(row, tf.int64) for row in rows])
    if not layout.shape.is_compatible_with([4, ranks]):
        raise ValueError(
            f"all_to_all_v needs a count and a displacement for each of {ranks} ranks, and got "
            f"{layout.shape[1:]}."
        )
    if ranks == 1:
        sent, start, wanted, offset = tf.unstack(tf.reshape(layout, [4]))
        # The slice and the reshape fail for a slice outside the data, or counts that differ.
        part = tf.reshape(tf.slice(vector, [start], [sent]), [wanted])
        return tf.stop_gradient(tf.concat([tf.zeros([offset], vector.dtype), part], 0))
    (result,) = waiting.collective("all_to_all_v", _send_slices, [vector, layout], [vector.dtype])
    return tf.stop_gradient(shaped(result, [None]))


def _send_slices(job: Job, key: CollectiveKey, array: np.ndarray, entries: np.ndarray) -> Work:
    sent, starts, wanted, offsets = entries.reshape(4, job.size).tolist()
    is_valid = entries.min() >= 0 and np.add(starts, sent).max() <= array.size
    # A rank that is wrong still takes part, so that no other waits for it.
    parts = [array[start : start + count * is_valid] for start, count in zip(starts, sent)]
    column = Column(np.concatenate(parts), [len(part) for part in parts])
    gathered = yield job.exchange(key, [column])
    came = list(gathered.sizes[0])
    if not is_valid or came != wanted:
        raise ValueError(
            f"In {key.what}, rank {job.rank} was to send {sent} of {array.size} elements "
            f"from {starts}, and to receive {wanted} at {offsets}; {came} came. Each slice "
            "must lie in the data, and each recv_count must be what that rank sends."
        )
    result = np.zeros(np.add(offsets, came).max(), array.dtype)
    for offset, part in zip(offsets, np.split(gathered.arrays[0], np.cumsum(came)[:-1])):
        result[offset : offset + len(part)] = part
    return [result]


def all_to_all_v_c(
    send_data: Any,
    send_count_matrix: Any,
    rank: int,
    fusion: int = 0,
    fusion_id: int = -1,
    group: str = WORLD,
) -> tf.Tensor:
    """`all_to_all_v` of slices with no gaps between them.

    Args:
        send_data: Numbers, of any shape.
        send_count_matrix: Rank i sends `send_count_matrix[i][j]` elements to rank j.
        rank: `get_rank_id()`.
        fusion, fusion_id, group: As for `allgather`.

    Returns:
        A vector of the slices that came, in the order of the ranks.

    Example:
        >>> tf.Session().run(all_to_all_v_c([5, 6], [[2]], rank=0)).tolist()
        [5, 6]
    """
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
        info_once("%s(fusion=...) has no effect off Ascend: each call is one exchange.", collective)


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


def _placed_as(op: tf.Operation) -> ContextManager[object]:
    """The gradient of one of the emulated card's collectives is the card's too."""
    is_cards = plugin.CARD_OP in op.node_def.attr
    return devices.flagged(plugin.CARD_OP) if is_cards else contextlib.nullcontext()


@tf.RegisterGradient("MxRecAllreduce")
def _allreduce_gradient(op: tf.Operation, gradient: Any, _: object) -> list[Any]:
    with _placed_as(op):
        return [None, allreduce(gradient, fusion=0)]


@tf.RegisterGradient("MxRecAllgather")
def _allgather_gradient(op: tf.Operation, gradient: Any, *_: object) -> list[Any]:
    _, own, start = op.inputs
    with _placed_as(op):
        return [None, allreduce(gradient, fusion=0)[start : start + tf.shape(own)[0]], None]


@tf.RegisterGradient("MxRecNoGradient")
def _no_gradient(op: tf.Operation, *_: object) -> list[Any]:
    raise LookupError(
        "Only an allreduce that sums has a gradient. Use tf.stop_gradient on this one."
    )

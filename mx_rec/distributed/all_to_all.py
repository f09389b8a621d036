"""HCCL's `all_to_all_v`, over MPI."""

from __future__ import annotations

import numpy as np

from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import CollectiveKey, Column
from mx_rec.distributed.job import Job
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.distributed.waits import Work
from mx_rec.native.library import shaped


def op(vector: tf.Tensor, layout: tf.Tensor) -> tf.Tensor:
    """The rows of `layout` are the counts and displacements to send, and then those to receive."""
    ranks = get_rank_size()
    if not layout.shape.is_compatible_with([4, ranks]):
        raise ValueError(
            f"all_to_all_v needs a count and a displacement for each of {ranks} ranks, and got "
            f"{layout.shape[1:]}."
        )
    if ranks == 1:
        return tf.stop_gradient(_to_itself(vector, tf.reshape(layout, [4])))

    def work(job: Job, key: CollectiveKey, array: np.ndarray, entries: np.ndarray) -> Work:
        sent, starts, wanted, offsets = entries.reshape(4, ranks).tolist()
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

    (result,) = waiting.collective("all_to_all_v", work, [vector, layout], [vector.dtype])
    return tf.stop_gradient(shaped(result, [None]))


def _to_itself(vector: tf.Tensor, layout: tf.Tensor) -> tf.Tensor:
    sent, start, wanted, offset = tf.unstack(layout)
    # The slice and the reshape fail for a slice outside the data, or counts that differ.
    part = tf.reshape(tf.slice(vector, [start], [sent]), [wanted])
    return tf.concat([tf.zeros([offset], vector.dtype), part], 0)

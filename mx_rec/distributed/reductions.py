"""Reducing a vector over the ranks, in their order."""

from __future__ import annotations

import numpy as np

from mx_rec.compat import tf
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import CollectiveKey, Column
from mx_rec.distributed.job import Job
from mx_rec.distributed.waits import Work
from mx_rec.native.library import shaped

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}

# Up to this, every rank sends its whole vector to every other, which saves an exchange.
_MOST_BYTES_TO_COPY = 256 * 1024


def reduce(job: Job, key: CollectiveKey, vector: np.ndarray, reduction: str) -> Work:
    """Each rank reduces one slice of a long vector, and sends the result to all."""
    ranks = job.size
    is_short = ranks == 2 or vector.nbytes * ranks <= _MOST_BYTES_TO_COPY
    sizes = None if is_short else np.diff(np.arange(ranks + 1) * vector.size // ranks).tolist()
    signature = f"the {reduction} of {vector.size} values"
    (joined,) = (yield job.exchange(key, [Column(vector, sizes)], signature)).arrays
    result, *others = joined.reshape(ranks, joined.size // ranks)
    for other in others:
        UFUNCS[reduction](result, other, out=result)
    if is_short:
        return result
    second = CollectiveKey(f"{key.name}/results", key.what)
    return (yield job.exchange(second, [Column(result)])).arrays[0]


def op(vector: tf.Tensor, reduction: str) -> tf.Tensor:
    def work(job: Job, key: CollectiveKey, array: np.ndarray) -> Work:
        # It may be a variable's own memory, which could change while it is still being sent.
        return [(yield from reduce(job, key, array.copy(), reduction))]

    (result,) = waiting.collective("allreduce", work, [vector], [vector.dtype])
    return shaped(result, [None])

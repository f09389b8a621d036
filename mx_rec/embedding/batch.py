"""One step's state for the lookups of one table that share their unique keys."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Sequence, Tuple

from mx_rec.backends.base import TableShard
from mx_rec.compat import tf
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.distributed.transport import AllToAllSplits
from mx_rec.native import ops, string_ops


@dataclass(eq=False)
class Batch:
    """Each stage of a `ShardingStrategy` adds its results, so a strategy keeps none of its own."""

    shard: TableShard
    ids: Sequence[tf.Tensor]  # Each lookup's keys: int64, and -1 for no key.
    # From `ops.batch`: in the engine it holds the pins. None for a batch that only reads.
    handle: tf.Tensor | None
    most_keys: int | None = None  # What static shapes pad the unique keys to, if that is known.
    has_send_count: bool = False  # Then `most_keys` is for each owner.
    from_iterator: bool = False  # A run that does not get to it may have run out of input.
    count_weights: Sequence[int] = ()  # What each lookup's keys count as, if the lookups differ.
    strings: Sequence[
        string_ops.KeyStrings
    ] = ()  # Each training lookup's, if the table keeps them.

    keys: ops.Deduplicated = field(init=False)
    times: tf.Tensor = field(init=False)  # int64. The largest counts. May be empty.
    fetched: ops.Fetched = field(init=False)
    splits: AllToAllSplits = field(init=False)  # Only if its keys go to other ranks.
    key_exchange: CollectiveKey | None = None
    packed_strings: string_ops.Packed | None = None
    needs_equal_inputs: bool = False  # Its step cannot tell other ranks that the input has ended.


BatchGradient = Tuple[Batch, Sequence[ops.LookupGradient]]


def deduplicate(batches: Sequence[Batch]) -> list[ops.Deduplicated]:
    """One pure op for all of them, which may run ahead of the step."""
    return ops.deduplicate(
        [
            ops.KeysToDeduplicate(
                batch.ids,
                with_counts=batch.handle is not None and batch.shard.config.keeps_history,
                read_ahead_table_id=0 if batch.handle is None else batch.shard.config.id,
            )
            for batch in batches
        ]
    )


def weighted(keys: ops.Deduplicated, count_weights: Sequence[int]) -> ops.Deduplicated:
    """With each occurrence counted as its lookup says."""
    if not count_weights:
        return keys
    most = (2**31 - 1) // get_rank_size()  # The ranks' counts are added up as int32.
    flat = [tf.reshape(indices, [-1]) for indices in keys.inverse_indices]
    weights = [
        tf.fill(tf.shape(indices), tf.constant(min(weight, most), tf.int64))
        for weight, indices in zip(count_weights, flat)
    ]
    counts = tf.unsorted_segment_sum(
        tf.concat(weights, 0), tf.concat(flat, 0), tf.size(keys.unique)
    )
    return replace(keys, counts=tf.cast(tf.minimum(counts, most), tf.int32))

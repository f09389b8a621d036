"""Typed functions for the host's side of a cache on a device. See ops/tf/{device,mirror}_ops.cc.

A group is one request's keys, counts and times. `batch` is from `ops.batch`.
"""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence, Tuple

from mx_rec.compat import tf
from mx_rec.native.library import library, shaped
from mx_rec.native.ops import empty

# A size is one of these, or else the exact length.
UNPADDED = -1
POWER_OF_TWO = -2

_NO_ALGORITHM = -1

Groups = Sequence[Tuple[tf.Tensor, tf.Tensor, tf.Tensor]]


class SwapPlan(NamedTuple):
    id: tf.Tensor
    victim_rows: tf.Tensor
    incoming_rows: tf.Tensor
    groups: list[tuple[tf.Tensor, ...]]  # Each one's cache rows, rows to update, and `found`.


def sized(tensor: tf.Tensor, size: int, *rest: int) -> tf.Tensor:
    """A host op's result with its shape, in a form that a compiler of the graph can see."""
    return tf.reshape(tensor, [size, *rest]) if size >= 0 else shaped(tensor, [None, *rest])


def plan_swap(
    batch: tf.Tensor, writes_through: bool, sizes: Sequence[int], groups: Groups
) -> SwapPlan:
    swap, victim_rows, incoming_rows, *columns = library.mx_rec_plan_swap(
        batch, writes_through, tf.constant(sizes, tf.int64), *map(list, zip(*groups))
    )
    return SwapPlan(swap, victim_rows, incoming_rows, list(zip(*columns)))


def swap_records(handle: tf.Tensor, plan: SwapPlan, victims: tf.Tensor) -> tf.Tensor:
    """Stores the victims' records, and gives those for `plan.incoming_rows`."""
    return library.mx_rec_swap_records(handle, plan.id, victims, plan.incoming_rows)


def confirm_swap(handle: tf.Tensor, plan: SwapPlan) -> tf.Operation:
    return library.mx_rec_confirm_swap(handle, plan.id)


def settle_swap(handle: tf.Tensor) -> tf.Operation:
    """Completes or cancels the swap of a step that failed."""
    return library.mx_rec_settle_swap(handle)


def read_uncached(handle: tf.Tensor, keys: tf.Tensor, size: int, words: int) -> list[tf.Tensor]:
    """The host's rows as it stores them, `found`, the others' cache rows, and which keys those are."""
    stored, *vectors = library.mx_rec_read_uncached(handle, keys, size)
    return [sized(stored, size, words), *(sized(vector, size) for vector in vectors)]


def begin_update(
    batch: tf.Tensor,
    rows: tf.Tensor,
    is_padded: bool,
    algorithm: int = _NO_ALGORITHM,
    parameters: Sequence[tf.Tensor] = (),
) -> tuple[tf.Tensor, tf.Tensor]:
    """A lease, and the rows to write under it. It checks a built-in optimizer's parameters."""
    numbers = tf.stack(list(parameters)) if parameters else empty(tf.float32)
    lease, leased = library.mx_rec_begin_update(batch, rows, is_padded, int(algorithm), numbers)
    leased = tf.reshape(leased, tf.shape(rows)) if is_padded else leased
    return shaped(lease, []), shaped(leased, rows.shape)


def row_noise(handle: tf.Tensor, rows: tf.Tensor, is_padded: bool) -> tf.Tensor:
    """For each leased row of a 16-bit table, 32 bits from its key and the table's count of updates."""
    noise = library.mx_rec_row_noise(handle, rows)
    return shaped(tf.reshape(noise, tf.shape(rows)) if is_padded else noise, rows.shape)


def finish_update(
    handle: tf.Tensor, lease: tf.Tensor, skipped: tf.Tensor | bool, written: Sequence[object] | None
) -> tf.Operation:
    """`written` is for the host's copy: the indices of the fields, the rows, and their records."""
    written = written or [empty(tf.int32), empty(tf.int32), empty(tf.float32)]
    return library.mx_rec_finish_update(handle, lease, skipped, *written)


def rows_to_copy(handle: tf.Tensor, begin: int, end: int, is_padded: bool) -> tf.Tensor:
    """The cache rows in this range that are newer than the host's copy."""
    rows = library.mx_rec_rows_to_copy(handle, begin, end, is_padded)
    return sized(rows, end - begin if is_padded else UNPADDED)


def copy_to_host(
    handle: tf.Tensor, rows: tf.Tensor, records: tf.Tensor, is_last: bool
) -> tf.Operation:
    return library.mx_rec_copy_to_host(handle, rows, records, is_last)


def mirror_fetch(
    batch: tf.Tensor, sizes: Sequence[int], groups: Groups, words: int
) -> list[list[tf.Tensor]]:
    """For each group: cache rows, rows to update, `found`, and indices into the rows that follow,
    for the keys whose rows the card lacks. The others have -1.
    """
    outputs = library.mx_rec_mirror_fetch(
        batch, tf.constant(sizes, tf.int64), *map(list, zip(*groups))
    )
    return [
        [*(sized(vector, size) for vector in vectors), sized(stored, size + (size >= 0), words)]
        for size, *vectors, stored in zip(sizes, *outputs)
    ]


def mirror_gather(batch: tf.Tensor, field: int, rows: tf.Tensor, width: int) -> tf.Tensor:
    return shaped(library.mx_rec_mirror_gather(batch, field, rows), [None, width])


def mirror_begin(
    batch: tf.Tensor,
    widths: Mapping[int, int],
    rows: tf.Tensor,
    is_padded: bool,
    fused: tuple[int, bool, Sequence[tf.Tensor], tf.Tensor] | None,
) -> list[tf.Tensor]:
    """A lease, the rows to write under it, those of them that are outdated, and their records.

    `widths` is by field index. `fused` has a built-in optimizer's algorithm, skip_non_finite,
    parameters and gradients.
    """
    algorithm, skips, parameters, gradients = fused or (_NO_ALGORITHM, False, (), empty(tf.float32))
    numbers = tf.stack(list(parameters)) if parameters else empty(tf.float32)
    settings, width = [int(algorithm), int(skips), int(is_padded)], sum(widths.values())
    lease, leased, outdated, records = library.mx_rec_mirror_begin(
        batch, list(widths), rows, settings, numbers, gradients
    )
    if is_padded:
        leased = tf.reshape(leased, tf.shape(rows))
        outdated = tf.reshape(outdated, tf.shape(rows) + 1)
        records = tf.reshape(records, tf.concat([tf.shape(rows) + 1, [width]], 0))
    leased, outdated = shaped(leased, rows.shape), shaped(outdated, [None])
    return [shaped(lease, []), leased, outdated, shaped(records, [None, width])]


def mirror_finish(
    handle: tf.Tensor, lease: tf.Tensor, skipped: tf.Tensor | bool, records: tf.Tensor
) -> tf.Operation:
    return library.mx_rec_mirror_finish(handle, lease, skipped, records)

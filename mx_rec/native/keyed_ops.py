"""Typed functions for the ops that name rows by key. See ops/engine/table/keyed_table.h."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.config.table import Field
from mx_rec.native import ops
from mx_rec.native.library import as_bytes, library, shaped
from mx_rec.native.ops import Bags, Fetched, LookupGradient

tf.no_gradient("MxRecLookUp")

# The keys that hooks' gradients have given, by `id`. None of them repeats a key.
_distinct: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()


class SlotClaim(NamedTuple):
    """What an optimizer asks of the tables that it updates."""

    optimizer: int  # Names it in this process. Not 0.
    is_new: tf.Tensor  # It has made no update, so the slots of a checkpoint are not its own.
    slots: Sequence[Field]


class KeyedUpdate(NamedTuple):
    handle: tf.Tensor
    keys: tf.Tensor  # Distinct.
    gradients: tf.Tensor
    decay: tf.Tensor | float  # The rows lose this part of themselves first.


def look_up(
    groups: Sequence[Sequence[tf.Tensor]], dims: Sequence[int], preallocate: bool
) -> list[Fetched]:
    """A group is a handle, keys, counts and times. Each one's `rows` are places in its keys."""
    outputs = library.mx_rec_look_up(*map(list, zip(*groups)), preallocate)
    return [
        Fetched(shaped(values, [None, dim]), shaped(found, [None]), shaped(targets, [None]))
        for dim, values, targets, found in zip(dims, *outputs)
    ]


def update(
    algorithm: int, parameters: Sequence[tf.Tensor], claim: SlotClaim, tables: Sequence[KeyedUpdate]
) -> None:
    handles, keys, gradients, decays = map(list, zip(*tables))
    library.mx_rec_update_by_key(
        tf.constant([int(algorithm), claim.optimizer], tf.int64),
        claim.is_new,
        tf.stack(list(parameters)),
        tf.stack(decays),
        as_bytes(" ".join(slot.name for slot in claim.slots)),
        tf.constant([slot.initial_value for slot in claim.slots], tf.float32),
        handles,
        keys,
        gradients,
    )


def hook_gradient(
    token: tf.Tensor,
    keys: tf.Tensor,
    targets: tf.Tensor,
    lookups: Sequence[tuple[tf.Tensor, tf.Tensor, Bags | None]],
) -> list[tf.Tensor]:
    """The lookups' results, whose gradients reach `token` [0, dim] as one `IndexedSlices` by key.

    A lookup is its result, its inverse indices and its bags. `targets` [keys] has each key's own
    place, or -1 if it takes no gradient.
    """
    results, inverse_indices, bags = map(list, zip(*lookups))
    no_bags, no_weights = ops.empty(tf.int32), ops.empty(tf.float32)
    hooked = library.mx_rec_hook_gradient(
        token,
        keys,
        targets,
        results,
        inverse_indices,
        [no_bags if each is None else each.of_keys for each in bags],
        [no_weights if each is None or each.weights is None else each.weights for each in bags],
    )
    return [shaped(same, result.shape) for same, result in zip(hooked, results)]


@tf.RegisterGradient("MxRecHookGradient")
def _gradient_by_key(op: tf.Operation, *of_results: Any) -> list[Any]:
    (token, keys, targets, *lists), count = op.inputs, len(of_results)
    _, inverse_indices, bags, weights = (lists[i : i + count] for i in range(0, len(lists), count))
    dim = token.shape.as_list()[1]
    reached = [
        LookupGradient(indices, tf.convert_to_tensor(gradient), *pooling)
        for indices, gradient, *pooling in zip(inverse_indices, of_results, bags, weights)
        if gradient is not None
    ]
    places, sums = ops.sum_gradients(targets, reached, dim)
    with tf.device(places.device):
        distinct = tf.gather(keys, places)
    _distinct[id(distinct)] = distinct
    slices = tf.IndexedSlices(sums, distinct, tf.constant([0, dim]))
    return [slices, None, None, *of_results, *[None] * (3 * count)]


def summed_by_key(keys: tf.Tensor, gradients: tf.Tensor, dim: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The distinct keys and their sums. It builds no op for the keys of one hook's gradient."""
    gradients = tf.cast(gradients, tf.float32)
    if _distinct.get(id(keys)) is keys:
        return keys, gradients
    distinct, inverse_indices = ops.unique(tf.cast(keys, tf.int64))
    every = tf.range(tf.size(distinct))
    return distinct, ops.sum_gradients(every, [LookupGradient(inverse_indices, gradients)], dim)[1]

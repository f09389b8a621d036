"""Typed functions for the ops of tables that keep strings. See ops/engine/table/key_strings.h."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.native.library import as_bytes, library, shaped


class KeyStrings(NamedTuple):
    """Keys, and the strings that they are fingerprints of. Both have one shape."""

    keys: tf.Tensor
    strings: tf.Tensor


class Packed(NamedTuple):
    """Distinct keys with their strings, grouped by the rank that owns them."""

    words: tf.Tensor  # int64
    sizes: tf.Tensor  # How many words each rank has.


def pack(parts: Sequence[KeyStrings], ranks: int) -> Packed:
    keys, strings = (tf.concat([tf.reshape(t, [-1]) for t in each], 0) for each in zip(*parts))
    joined = as_bytes(tf.strings.reduce_join(strings, axis=0))
    words, sizes = library.mx_rec_pack_strings(keys, tf.strings.length(strings), joined, ranks)
    return Packed(shaped(words, [None]), shaped(sizes, [ranks]))


def offer(handle: tf.Tensor, words: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """`keys`, once the table has these strings for whichever keys it holds or admits next."""
    return shaped(library.mx_rec_offer_strings(handle, words, keys), keys.shape)


def parsed(proto: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """The strings that an op gave as the bytes of a TensorProto, in the shape of their `keys`."""
    # No op casts bytes to a string, but a serialized tensor ends with its bytes.
    whole, size = tf.io.serialize_tensor(proto), tf.size(proto)
    content = tf.strings.substr(whole, tf.strings.length(whole) - size, size)
    return tf.reshape(tf.io.parse_tensor(content, tf.string), tf.shape(keys))

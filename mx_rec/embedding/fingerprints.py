"""From strings to the int64 keys that tables and their files hold."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import tf
from mx_rec.compat.eager import eagerly
from mx_rec.config.strings import encoded
from mx_rec.native.ops import NO_KEY


def fingerprint(strings: Any) -> Any:
    """Gives the int64 keys under which a table with string keys holds these strings.

    They are FarmHash's Fingerprint64, which never changes. The empty string gives -1, "no key".

    Args:
        strings: A `str`, which counts as UTF-8, or `bytes`; a list or an array of them; or a string
            tensor, which may be sparse or ragged.

    Returns:
        The same shape: a tensor for a tensor, and else a NumPy array or scalar.

    Raises:
        TypeError: One of them is not a string.

    Example:
        >>> fingerprint(["cat", b"cat", ""]).tolist()
        [-3328278619729588520, -3328278619729588520, -1]
    """
    if isinstance(strings, tf.RaggedTensor):
        return strings.with_flat_values(fingerprint(strings.flat_values))
    if isinstance(strings, tf.SparseTensor):
        return tf.SparseTensor(strings.indices, fingerprint(strings.values), strings.dense_shape)
    if tf.is_tensor(strings):
        if strings.dtype.base_dtype != tf.string:
            raise TypeError(f"fingerprint takes strings, not a tensor of {strings.dtype.name}.")
        return _of_tensor(tf.convert_to_tensor(strings))
    texts = encoded("fingerprint's strings", strings)
    with eagerly(), tf.device("/cpu:0"):
        keys = _of_tensor(tf.constant(texts.reshape(-1), tf.string)).numpy()
    return keys.reshape(texts.shape)[()]


def _of_tensor(texts: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(texts, [-1])
    # Fingerprint divides by its batch size in some releases, so the batch is never left empty.
    padded = tf.concat([flat, [""]], 0)
    hashes = tf.bitcast(tf.fingerprint(padded), tf.int64)[:-1]
    # One text in 2**64 has the fingerprint -1, and takes the next one down.
    hashes -= tf.cast(tf.equal(hashes, NO_KEY), tf.int64)
    keys = tf.where_v2(tf.equal(flat, ""), tf.constant(NO_KEY, tf.int64), hashes)
    keys = tf.reshape(keys, tf.shape(texts))
    keys.set_shape(texts.shape)
    return keys

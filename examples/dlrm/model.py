"""DLRM (Naumov et al., 2019), over any embedding lookup."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf


def dlrm(
    numbers: tf.Tensor,
    keys: tf.Tensor,
    lookup: Callable[[tf.Tensor], tf.Tensor],
    bottom_widths: Sequence[int] = (64,),
    top_widths: Sequence[int] = (128, 64),
) -> tf.Tensor:
    """Click logits [batch], from float32 `numbers` [batch, n] and int64 `keys` [batch, fields].

    `lookup(keys)` gives [batch, fields, dim]. A second call in one graph shares the dense weights.
    """
    rows = lookup(keys)
    with tf.variable_scope("bottom_mlp", reuse=tf.AUTO_REUSE):
        dense = _mlp(numbers, [*bottom_widths, int(rows.shape[-1])])
    with tf.name_scope("interaction"):
        vectors = tf.concat([dense[:, None], rows], axis=1)
        count = int(keys.shape[1]) + 1
        products = tf.reshape(tf.matmul(vectors, vectors, transpose_b=True), [-1, count * count])
        # A mask is cheaper than a gather of each pair, whose gradient is a transposed scatter.
        each_pair_once = np.tri(count, k=-1, dtype=np.float32).reshape(-1)
        features = tf.concat([dense, products * each_pair_once], axis=1)
    with tf.variable_scope("top_mlp", reuse=tf.AUTO_REUSE):
        return _linear(_mlp(features, top_widths), 1, "logit")[:, 0]


def _mlp(inputs: tf.Tensor, widths: Sequence[int]) -> tf.Tensor:
    for index, width in enumerate(widths):
        inputs = tf.nn.relu(_linear(inputs, width, f"layer_{index}"))
    return inputs


def _linear(inputs: tf.Tensor, width: int, name: str) -> tf.Tensor:
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", [int(inputs.shape[1]), width])
        bias = tf.get_variable("bias", [width], initializer=tf.zeros_initializer())
        return tf.nn.bias_add(tf.matmul(inputs, kernel), bias)

"""Tensors that a model is built on before the ops that compute them exist."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mx_rec.compat import graphs, tf

if TYPE_CHECKING:
    from typing import TypeAlias

# The output of an Identity op, whose input `bind` replaces.
DeferredTensor: TypeAlias = tf.Tensor


def defer(until_bound: tf.Tensor, shape: object, name: str) -> DeferredTensor:
    deferred = tf.identity(until_bound, name)
    deferred.set_shape(shape)
    return deferred


def bind(deferred: DeferredTensor, tensor: tf.Tensor) -> None:
    before = deferred.op.inputs[0].op
    graphs.replace_input(deferred.op, 0, tensor)
    if before.type == "MxRecRefuse":
        # `add_check_numerics_ops` runs it even if nothing else does. A message of zeros lets it pass.
        message = before.inputs[0]
        graphs.replace_constant(message.op, np.zeros(message.shape.as_list(), np.uint8))

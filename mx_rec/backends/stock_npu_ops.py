"""`npu_ops`: those that stock ops can do, and the emulated card's channels."""

from __future__ import annotations

import numbers
from typing import Any

from mx_rec import mode
from mx_rec.compat import tf

_OF_A_CARD = ("gen_npu_ops", "outfeed_enqueue_op", "outfeed_dequeue_op")


def dropout(
    x: Any,
    keep_prob: Any,
    noise_shape: Any = None,
    seed: int | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Zeroes elements at random, and scales up the others.

    Args:
        x: A tensor of floats.
        keep_prob: The chance that an element is kept, and then divided by this.
        noise_shape, seed, name: As for `tf.nn.dropout`.

    Returns:
        A tensor like `x`.

    Raises:
        ValueError: `x` holds no floats, or `keep_prob` is not above 0 and at most 1.

    Example:
        >>> np.unique(tf.Session().run(dropout(tf.ones([100]), keep_prob=0.5))).tolist()
        [0.0, 2.0]
    """
    x = tf.convert_to_tensor(x, name="x")
    if not x.dtype.is_floating:
        raise ValueError(f"dropout's x must hold floats, not {x.dtype.name}.")
    if isinstance(keep_prob, numbers.Real):
        if not 0 < float(keep_prob) <= 1:
            raise ValueError(f"dropout's keep_prob must be above 0 and at most 1, not {keep_prob}.")
        if keep_prob == 1:
            return x
        rate = 1 - float(keep_prob)
    else:
        rate = 1 - tf.cast(keep_prob, x.dtype)
    return tf.nn.dropout(x, noise_shape=noise_shape, seed=seed, name=name, rate=rate)


def initialize_system(name: str | None = None) -> tf.Operation:
    """MPI starts with the first collective, so there is nothing to do."""
    return tf.no_op(name or "NPUInit")


def shutdown_system(name: str | None = None) -> tf.Operation:
    return tf.no_op(name or "NPUShutdown")


NPUInit, NPUShutdown = initialize_system, shutdown_system


def __getattr__(name: str) -> Any:
    if name in _OF_A_CARD and mode.is_emulated():
        from mx_rec.emulator import channel_ops

        return channel_ops if name == "gen_npu_ops" else getattr(channel_ops, name)
    raise AttributeError(
        f"npu_ops.{name} needs npu_bridge, which is not installed. Off Ascend, use TensorFlow's own op."
    )

"""The emulated card's channels: `npu_ops` for them, over a stand-in for CANN's libraries."""

from __future__ import annotations

import math
import os
from typing import Any, Sequence

from mx_rec.compat import tf
from mx_rec.native import channel_ops, engine, library

LIBRARY = library.PATH.with_name("libmxrec_emulated_acl.so")
TIMEOUT_VARIABLE = "MXREC_EMULATE_TIMEOUT"
_DEFAULT_TIMEOUT_S = 450.0  # More than the host waits for a peer, whose error names the cause.
_MOST_NAME_BYTES = 127


def use_library() -> None:
    """Channels that the host opens from now on are the emulated card's."""
    engine.use_acl([str(LIBRARY)])


def get_next(
    output_types: Sequence[Any],
    output_shapes: Sequence[Any],
    channel_name: str,
    name: str | None = None,
) -> list[tf.Tensor]:
    """Takes one message from the host. At the end of the sequence it raises `OutOfRangeError`."""
    specs = _specs(output_types, output_shapes)
    message = channel_ops.card_get_next(
        _settings(channel_name), channel_name, specs, name or "GetNext"
    )
    # The plug-in's op has its shapes as an attribute, so Grappler knows them.
    return [
        tf.reshape(each, each.shape.as_list()) if each.shape.is_fully_defined() else each
        for each in message
    ]


def outfeed_enqueue_op(
    channel_name: str, inputs: Sequence[Any], name: str | None = None
) -> tf.Operation:
    """Gives the host one message."""
    settings = _settings(channel_name)
    return channel_ops.card_outfeed_enqueue(
        settings, channel_name, inputs, name or "OutfeedEnqueueOp"
    )


def outfeed_dequeue_op(
    channel_name: str,
    output_types: Sequence[Any],
    output_shapes: Sequence[Any],
    name: str | None = None,
) -> list[tf.Tensor]:
    """On the host, takes one message from the card. Its first run creates the channel."""
    specs, settings = _specs(output_types, output_shapes), _settings(channel_name)
    return channel_ops.outfeed_dequeue(settings, channel_name, specs, name or "OutfeedDequeueOp")


def _specs(types: Sequence[Any], shapes: Sequence[Any]) -> list[tf.TensorSpec]:
    if len(types) != len(shapes):
        raise ValueError(
            f"output_types has {len(types)} entries and output_shapes {len(shapes)}. Give one of "
            "each for every tensor of the message."
        )
    return [tf.TensorSpec(shape, dtype) for dtype, shape in zip(types, shapes)]


def _settings(channel: str) -> channel_ops.CardSettings:
    if not isinstance(channel, str) or not 0 < len(channel.encode()) <= _MOST_NAME_BYTES:
        raise ValueError(
            f"channel_name must be 1 to {_MOST_NAME_BYTES} bytes of text: {channel!r}."
        )
    use_library()
    card = os.environ.get("ASCEND_DEVICE_ID") or os.environ.get("DEVICE_ID") or "0"
    if not card.strip().isdecimal():
        raise ValueError(f"ASCEND_DEVICE_ID, or else DEVICE_ID, must be a number, not {card!r}.")
    return channel_ops.CardSettings(int(card), _timeout_s())


def _timeout_s() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        seconds = float(text) if text else _DEFAULT_TIMEOUT_S
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}.")
    return seconds

"""Placing ops, and asking a session for its settings."""

from __future__ import annotations

import contextlib
from typing import Callable, ContextManager, Iterator

from mx_rec.compat import tf

HOST = "/device:CPU:0"

# 1.15 copies what a function-style `cond` or `while` captures to the device of that op.
CAPTURES_STAY_ON_DEVICE = not tf.VERSION.startswith("1.")


@contextlib.contextmanager
def placed_on(device: str) -> Iterator[None]:
    """Like `tf.device`, and it also holds inside a `colocate_with`."""
    with tf.get_default_graph().colocate_with(None, ignore_existing=True), tf.device(device):
        yield


def flagged(
    name: str, unless: Callable[[tf.Operation], bool] = lambda op: False
) -> ContextManager[object]:
    """Ops that are built inside have this attribute, but for those that `unless` picks."""
    graph = tf.get_default_graph()

    def value(node: tf.NodeDef) -> tf.AttrValue | None:
        op = graph.get_operation_by_name(node.name)
        return None if unless(op) else tf.AttrValue(b=True)

    return graph._attr_scope({name: value})


def is_flagging(name: str) -> bool:
    """Whether this is inside `flagged(name)`."""
    return name in tf.get_default_graph()._attr_scope_map


def unflagged(name: str) -> ContextManager[object]:
    """Ops that are built inside lack this attribute."""
    if not is_flagging(name):
        return contextlib.nullcontext()
    return tf.get_default_graph()._attr_scope({name: None})


def config_of(session: tf.Session) -> tf.ConfigProto:
    return session._config or tf.ConfigProto()


def visible_gpus() -> int:
    return len(tf.config.experimental.get_visible_devices("GPU"))

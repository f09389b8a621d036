"""Who in TensorFlow is calling, where it tells neither a variable nor a hook."""

from __future__ import annotations

import inspect
import itertools
from types import FrameType
from typing import Any, Callable, Iterator

from mx_rec.compat import tf

_TENSORFLOW = ("tensorflow", "keras", "tf_keras")


def frames() -> Iterator[FrameType]:
    """From the nearest outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_tensorflows(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_TENSORFLOW)


def locals_of(function: str, within: int) -> dict[str, Any] | None:
    """The variables of TensorFlow's function of this name, if it is among the nearest frames."""
    for frame in itertools.islice(frames(), within):
        if frame.f_code.co_name == function and is_tensorflows(frame):
            return frame.f_locals
    return None


class _Watched(list):
    on_read: Callable[[], None]

    def __iter__(self) -> Iterator[Any]:
        self.on_read()
        return super().__iter__()


def watch_trainable_variables(graph: tf.Graph, on_read: Callable[[], None]) -> None:
    """Calls `on_read` whenever that collection is read, as each Saver and warm start reads it."""
    key = tf.GraphKeys.TRAINABLE_VARIABLES
    watched = graph._collections[key] = _Watched(graph.get_collection_ref(key))
    watched.on_read = on_read

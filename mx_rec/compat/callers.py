"""Who in TensorFlow is calling, where it tells neither a variable nor a hook."""

from __future__ import annotations

import inspect
import itertools
from types import FrameType
from typing import Any, Callable, Iterator, Sequence

from mx_rec.compat import tf

_TENSORFLOW = ("tensorflow", "keras", "tf_keras")
# The last is the wrapper around a deprecated function.
_LISTING = ("get_collection", "global_variables", "all_variables", "get_variables", "new_func")


def frames() -> Iterator[FrameType]:
    """From the nearest outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_tensorflows(frame: FrameType) -> bool:
    return module_of(frame).startswith(_TENSORFLOW)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def locals_of(function: str, within: int) -> dict[str, Any] | None:
    """The variables of TensorFlow's function of this name, if it is among the nearest frames."""
    for frame in itertools.islice(frames(), within):
        if frame.f_code.co_name == function and is_tensorflows(frame):
            return frame.f_locals
    return None


class _Watched(list):
    on_read: Callable[[], Sequence[Any]]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(super().__iter__(), self.on_read())


def watch_trainable_variables(graph: tf.Graph, on_read: Callable[[], Sequence[Any]]) -> None:
    """Calls `on_read` whenever that collection is read, as each Saver and warm start reads it.

    That one reader also gets the variables that `on_read` gives.
    """
    _watch(graph, tf.GraphKeys.TRAINABLE_VARIABLES, on_read)


def watch_global_variables(graph: tf.Graph, on_listed: Callable[[], None]) -> None:
    """Calls `on_listed` whenever the program itself asks for that collection."""

    def on_read() -> Sequence[Any]:
        outside = itertools.dropwhile(lambda frame: frame.f_globals is globals(), frames())
        caller = next(frame for frame in outside if not _only_lists(frame))
        if not is_tensorflows(caller) and not module_of(caller).startswith("mx_rec."):
            on_listed()
        return ()

    _watch(graph, tf.GraphKeys.GLOBAL_VARIABLES, on_read)


def _only_lists(frame: FrameType) -> bool:
    return is_tensorflows(frame) and frame.f_code.co_name in _LISTING


def _watch(graph: tf.Graph, key: str, on_read: Callable[[], Sequence[Any]]) -> None:
    watched = graph._collections[key] = _Watched(graph.get_collection_ref(key))
    watched.on_read = on_read

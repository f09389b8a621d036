"""Rec SDK's `Saver.save` and `Saver.restore`, as functions. `mx-rec run` makes them the methods."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Iterator

from mx_rec.compat import tf
from mx_rec.config import arguments, settings
from mx_rec.log import warn_once
from mx_rec.native import engine

__all__ = ["restore", "save"]

_STOCK_SAVE = tf.train.Saver.save
_STOCK_RESTORE = tf.train.Saver.restore
_scheduled = threading.local()


def save(
    self: tf.train.Saver,
    sess: tf.Session,
    save_path: str,
    global_step: Any = None,
    latest_filename: str | None = None,
    meta_graph_suffix: str = "meta",
    write_meta_graph: bool = True,
    write_state: bool = True,
    strip_default_attrs: bool = False,
    save_debug_info: bool = False,
    is_incremental_checkpoint: bool = False,
    save_delta: bool = False,
) -> str | None:
    """Saves as the Saver `self` does, in full or as a delta. Either restores by itself.

    Args:
        self, sess, save_path, global_step, latest_filename, meta_graph_suffix, write_meta_graph,
            write_state, strip_default_attrs, save_debug_info: A Saver, and the arguments of its `save`.
        is_incremental_checkpoint: Makes the save a full one, unless `save_delta` is given.
        save_delta: The tables write only what has changed since their last save. That needs
            `init(is_incremental_checkpoint=True)`, under which every other save is a full one.

    Returns:
        The checkpoint's prefix.

    Example:
        >>> (table, loss, train), saver = small_model(), tf.train.Saver()
        >>> with tf.train.SingularMonitoredSession([GraphModifierHook()]) as session:
        ...     save(saver, session.raw_session(), "run/model", 2)
        'run/model-2'
    """
    current = settings.current()
    is_delta = arguments.flag("save's save_delta", save_delta or False)
    is_delta |= getattr(_scheduled, "is_delta", False)
    chooses = arguments.flag("save's is_incremental_checkpoint", is_incremental_checkpoint or False)
    if is_delta and not current.incremental_saves:
        warn_once(
            "A save with save_delta=True is a full one here: tables keep track of their changes only "
            "after init(is_incremental_checkpoint=True)."
        )
    engine.set_saves_in_full((chooses or current.is_incremental_checkpoint) and not is_delta)
    names = (save_path, global_step, latest_filename, meta_graph_suffix)
    contents = (write_meta_graph, write_state, strip_default_attrs, save_debug_info)
    try:
        path = _STOCK_SAVE(self, sess, *names, *contents)
    finally:
        engine.set_saves_in_full(False)
    if path is not None and tf.io.gfile.isdir(f"{path}.sparse"):
        # For what max_to_keep has just deleted. The next save tries again, and reports a failure.
        with contextlib.suppress(engine.EngineError):
            engine.collect_orphans(os.fsencode(path))
    return path


def restore(self: tf.train.Saver, sess: tf.Session, save_path: str) -> None:
    """Restores as the Saver `self` does, which reads Rec SDK's checkpoints too.

    Args:
        self, sess, save_path: A Saver, and the arguments of its `restore`.

    Example:
        >>> table = create_table(tf.int64, 2, "items", tf.ones_initializer(), 100)
        >>> restore(tf.train.Saver(), tf.Session(), "run/model-1")
    """
    _STOCK_RESTORE(self, sess, save_path)


@contextlib.contextmanager
def saving_delta(is_delta: bool) -> Iterator[None]:
    """Sets `save_delta` for code on this thread that does not know of it."""
    _scheduled.is_delta = is_delta
    try:
        yield
    finally:
        _scheduled.is_delta = False

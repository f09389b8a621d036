"""`Saver.save`'s further arguments, and `init`'s timers in place of a CheckpointSaverHook's own."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.saver import patch, schedule


def install() -> None:
    _patch_saver(tf.train.Saver)
    _patch_hook(tf.train.CheckpointSaverHook)


def _patch_saver(saver: Any) -> None:
    stock_init = saver.__init__

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, fid_version: Any = 0, **kwargs: Any) -> None:
        arguments.without_meaning("Saver", {"fid_version": fid_version != 0})
        stock_init(self, *args, **kwargs)

    saver.__init__, saver.save = init, patch.save


def _patch_hook(hook: Any) -> None:
    stock_begin, stock_start, stock_after = hook.begin, hook.after_create_session, hook.after_run
    schedules: weakref.WeakKeyDictionary[Any, schedule.Schedule] = weakref.WeakKeyDictionary()

    def begin(self: Any) -> None:
        stock_begin(self)
        schedules.pop(self, None)
        if schedule.is_on():
            schedules[self] = schedule.Schedule(getattr(self, "is_on_every_rank", False))

    def after_create_session(self: Any, session: tf.Session, coord: Any) -> None:
        stock_start(self, session, coord)
        if self in schedules:
            schedules[self].start()

    def after_run(self: Any, run_context: Any, run_values: Any) -> None:
        if self in schedules:
            schedules[self].after_run(self, run_context)
        else:
            stock_after(self, run_context, run_values)

    hook.begin, hook.after_create_session, hook.after_run = begin, after_create_session, after_run

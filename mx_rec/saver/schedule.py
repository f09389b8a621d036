"""`init`'s two timers, which tell a CheckpointSaverHook when to save, and whether in full."""

from __future__ import annotations

import math
import time
from typing import Any

from mx_rec.compat import savers, tf
from mx_rec.config import settings
from mx_rec.distributed import collectives
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.saver import patch

_NONE, _DELTA, _FULL = range(3)


def is_on() -> bool:
    current = settings.current()
    timers = (current.save_checkpoint_due_time, current.save_delta_checkpoints_secs)
    return current.is_incremental_checkpoint and any(timers)


class Schedule:
    """For one session. Rank 0's clock decides. With `is_on_every_rank`, all follow it in step."""

    def __init__(self, is_on_every_rank: bool) -> None:
        current = settings.current()
        self._full_seconds = current.save_checkpoint_due_time or math.inf
        self._delta_seconds = current.save_delta_checkpoints_secs or math.inf
        self._last_full = self._last = math.inf
        self._agreed = None
        if is_on_every_rank and get_rank_size() > 1:
            self._own = tf.placeholder(tf.int32, [])
            self._agreed = collectives.broadcast(self._own)

    def start(self) -> None:
        self._last_full = self._last = time.time()

    def after_run(self, hook: tf.train.CheckpointSaverHook, run_context: Any) -> None:
        kind = self._due()
        if self._agreed is not None:
            kind = run_context.session.run(self._agreed, {self._own: kind})
        if kind == _NONE:
            return
        with patch.saving_delta(bool(kind == _DELTA)):
            if not savers.save_by_hook(hook, run_context):
                return
        self._last = time.time()
        if kind == _FULL:
            self._last_full = self._last

    def _due(self) -> int:
        now = time.time()
        if get_rank_id() != 0:
            return _NONE
        if now - self._last_full >= self._full_seconds:
            return _FULL
        return _DELTA if now - self._last >= self._delta_seconds else _NONE

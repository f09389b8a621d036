"""The lock under which one rank at a time saves."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.distributed.job import Job
from mx_rec.distributed.waits import Work
from mx_rec.native import rank_ops


class SaveLock:
    """One Saver holds it from its first table until its run ends."""

    def __init__(self, job: Job) -> None:
        self._saves = job.saves
        self.is_held = False
        self.listener = job.runs.listen(self._on_run_end)
        with tf.control_dependencies(None):
            self.sentinel = rank_ops.sentinel(self.listener.id, until_run_ends=True)

    def acquire(self) -> Work:
        yield from self._saves.lock()
        self.is_held = True

    def _on_run_end(self, run: int, was_consumed: bool) -> None:
        if self.is_held:
            self.is_held = False
            self._saves.unlock()

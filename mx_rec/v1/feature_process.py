"""The hook that evicts old keys."""

from __future__ import annotations

from time import monotonic, time
from typing import NamedTuple

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.config.table import OFF
from mx_rec.log import logger
from mx_rec.native import engine
from mx_rec.v1.model import graph_model

__all__ = ["EvictHook"]

_NEVER = -(2**63)
_SECOND = 10**9
_BOOTED_AT = int((time() - monotonic()) * _SECOND)


def _now() -> int:
    """Nanoseconds since 1970. Setting the system's clock does not move them in this process."""
    return _BOOTED_AT + int(monotonic() * _SECOND)


class _Notes(NamedTuple):
    """What the hook keeps with a table's keys, and so in its checkpoints. See table/schedule.h."""

    step: int
    checked_at: int
    evicted_at: int
    is_behind: bool


class EvictHook(tf.train.SessionRunHook):
    """Drops the keys with `clock - stamp >= eviction_threshold`, and their counts if not yet admitted.

    A key that returns starts afresh. The schedule is saved with the table, so the seconds count across
    `train` calls and restarts, the time between them included. A checkpoint from just before the hook
    fires, as under Estimator, still has the old keys, and the hook evicts them when training resumes.

    Args:
        evict_enable: Unless it is true, the hook does nothing.
        evict_time_interval: It fires after this many seconds.
        evict_step_interval: It also fires at multiples of this many global steps.

    Raises:
        ValueError: An interval is not above 0.
        RuntimeError: `evict_step_interval` is given, and the session's graph has no global step.

    Example:
        >>> from mx_rec.constants import ASCEND_TIMESTAMP
        >>> from mx_rec.optimizers import create_hash_optimizer
        >>> key, time = tf.placeholder(tf.int64, []), tf.placeholder(tf.int64, [])
        >>> tf.add_to_collection(ASCEND_TIMESTAMP, time)
        >>> table = create_table(tf.int64, 1, "items", tf.ones_initializer(), device_vocabulary_size=8)
        >>> row = sparse_lookup(table, key, access_and_evict_config={"eviction_threshold": 60})
        >>> train = create_hash_optimizer().minimize(row, tf.train.get_or_create_global_step())
        >>> hooks = [GraphModifierHook(), EvictHook(evict_enable=True, evict_step_interval=2)]
        >>> with tf.train.MonitoredSession(hooks=hooks) as session:
        ...     session.run(train, {key: 7, time: 1000})
        ...     session.run(train, {key: 8, time: 1060})
        ...     table.size(), table.stats()["evicted"]
        (1, 1)
    """

    def __init__(
        self,
        evict_enable: bool = False,
        evict_time_interval: float = 86400,
        evict_step_interval: int | None = None,
    ) -> None:
        self._is_enabled = arguments.flag("evict_enable", evict_enable)
        self._interval = arguments.positive("evict_time_interval", evict_time_interval) * _SECOND
        self._steps = evict_step_interval
        if evict_step_interval is not None:
            self._steps = arguments.integer("evict_step_interval", evict_step_interval, 1)
        self._evictions: dict[str, tf.Tensor] = {}
        self._handle_tensors: dict[str, tf.Tensor] = {}
        self._handles: dict[str, int] = {}
        self._replacements: list[int] = []

    def begin(self) -> None:
        if not self._is_enabled:
            return
        self._global_step = tf.train.get_global_step()
        if self._steps is not None and self._global_step is None:
            raise RuntimeError(
                "EvictHook's evict_step_interval counts global steps, and this graph has none. Call "
                "tf.train.get_or_create_global_step(), and pass it to an optimizer."
            )
        self._evictions, self._handle_tensors = {}, {}
        for name, table in graph_model.of().tables.items():
            if table.config.eviction_threshold != OFF and not table.config.read_only:
                self._handle_tensors[name] = table.handle
                with table.building():
                    self._evictions[name] = table.sharding.evict(table.shard())
        if not self._evictions:
            logger.warning(
                "EvictHook has nothing to do: no trained table has an eviction_threshold."
            )

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._handles = session.run(self._handle_tensors) if self._evictions else {}
        self._replacements = []
        self._catch_up(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._catch_up(run_context.session)

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if self._handles:
            self._evict_if_due(run_context.session, is_restored=False)

    def end(self, session: tf.Session) -> None:
        # A hook outlives its graph under Estimator, and must not keep it alive.
        self._evictions, self._handle_tensors, self._handles, self._global_step = {}, {}, {}, None

    def _catch_up(self, session: tf.Session) -> None:
        replacements = [engine.replacements(handle) for handle in self._handles.values()]
        if replacements != self._replacements and all(replacements):
            self._replacements = replacements
            self._evict_if_due(session, is_restored=True)

    def _evict_if_due(self, session: tf.Session, is_restored: bool) -> None:
        # Fetched with the step itself, it could be from before or after the increment.
        step = _NEVER if self._steps is None else int(session.run(self._global_step))
        now, due, notes = _now(), {}, {}
        for name, handle in self._handles.items():
            last = _Notes(*engine.eviction_notes(handle))
            since = now if last.evicted_at == _NEVER else min(last.evicted_at, now)
            is_time = now - since >= self._interval and (last.is_behind or not is_restored)
            if is_time or self._passed_a_multiple(last.step, step):
                due[name] = self._evictions[name]
                # After a long stop, the first step brings a later timestamp to evict by.
                if not is_restored or now - last.checked_at < self._interval:
                    since = now
            notes[handle] = _Notes(step, now, since, False)
        for name, count in (session.run(due) if due else {}).items():
            logger.info("Evicted %d keys from table '%s'.", count, name)
        for handle, new in notes.items():
            engine.set_eviction_notes(handle, new)

    def _passed_a_multiple(self, last_step: int, step: int) -> bool:
        if self._steps is None or last_step == _NEVER:
            return False
        return step // self._steps > last_step // self._steps

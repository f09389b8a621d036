"""The hook that evicts old keys."""

from __future__ import annotations

from time import monotonic

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.config.table import OFF
from mx_rec.embedding.eviction import Evict, EvictionSchedule, ReadStep
from mx_rec.log import logger
from mx_rec.v1.model import graph_model

__all__ = ["EvictHook"]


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
        self._schedule = EvictionSchedule(evict_time_interval, evict_step_interval, monotonic)
        self._evictions: dict[str, tf.Tensor] = {}
        self._handle_tensors: dict[str, tf.Tensor] = {}

    def begin(self) -> None:
        if not self._is_enabled:
            return
        self._global_step = tf.train.get_global_step()
        if self._schedule.counts_steps and self._global_step is None:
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
        self._schedule.follow(session.run(self._handle_tensors) if self._evictions else {})
        self._schedule.before_step(*self._ways(session))

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._schedule.before_step(*self._ways(run_context.session))

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        self._schedule.after_step(*self._ways(run_context.session))

    def end(self, session: tf.Session) -> None:
        # A hook outlives its graph under Estimator, and must not keep it alive.
        self._evictions, self._handle_tensors, self._global_step = {}, {}, None
        self._schedule.follow({})

    def _ways(self, session: tf.Session) -> tuple[ReadStep, Evict]:
        # Fetched with the step itself, the global step could be from before or after the increment.
        return (
            lambda: int(session.run(self._global_step)),
            lambda names: session.run({name: self._evictions[name] for name in names}),
        )

"""The hook that evicts old keys."""

from __future__ import annotations

from time import monotonic

from mx_rec.compat import tf
from mx_rec.core import arguments, graph_state
from mx_rec.core.options import OFF
from mx_rec.log import logger


class EvictHook(tf.train.SessionRunHook):
    """Drops the keys that are older than their table's `eviction_threshold`.

    It fires after `evict_time_interval` seconds, and when the global step is a multiple of
    `evict_step_interval`.
    """

    def __init__(
        self,
        evict_enable: bool = False,
        evict_time_interval: float = 86400,
        evict_step_interval: int | None = None,
    ) -> None:
        self._is_enabled = arguments.flag("evict_enable", evict_enable)
        self._seconds = arguments.positive("evict_time_interval", evict_time_interval)
        self._steps = evict_step_interval
        if evict_step_interval is not None:
            arguments.integer("evict_step_interval", evict_step_interval, 1)
        self._evictions: dict[str, tf.Tensor] = {}

    def begin(self) -> None:
        if not self._is_enabled:
            return
        self._global_step = tf.train.get_global_step()
        if self._steps is not None and self._global_step is None:
            raise RuntimeError(
                "EvictHook's evict_step_interval counts global steps, and this graph has none. Call "
                "tf.train.get_or_create_global_step(), and pass it to an optimizer."
            )
        tables = graph_state.of().tables.values()
        self._evictions = {}
        for table in tables:
            if table.options.eviction_threshold != OFF and not table.options.read_only:
                with table.building():
                    self._evictions[table.table_name] = table.route.evict(table)
        if not self._evictions:
            logger.warning(
                "EvictHook has nothing to do: no trained table has an eviction_threshold."
            )

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._last_time = monotonic()
        if self._evictions and self._steps is not None:
            self._last_step = session.run(self._global_step)

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if not self._evictions:
            return
        is_due = monotonic() - self._last_time >= self._seconds
        if self._steps is not None:
            # Fetched with the step itself, it could be from before or after the increment.
            step = run_context.session.run(self._global_step)
            is_due |= step // self._steps > self._last_step // self._steps
            self._last_step = step
        if is_due:
            for name, count in run_context.session.run(self._evictions).items():
                logger.info("Evicted %d keys from table '%s'.", count, name)
            self._last_time = monotonic()

    def end(self, session: tf.Session) -> None:
        # A hook outlives its graph under Estimator, and must not keep it alive.
        self._evictions, self._global_step = {}, None

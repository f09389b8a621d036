"""The guard against hardware that corrupts numbers without failing."""

from __future__ import annotations

import time
from typing import Any, Callable

from mx_rec.compat import inspection, tf
from mx_rec.config import arguments
from mx_rec.guard.events import FaultEvent
from mx_rec.guard.policy import FaultPolicy, SilentFaultError, SpikeRule
from mx_rec.guard.strikes import Strikes
from mx_rec.monitor import checksums
from mx_rec.monitor.hook import MonitorHook
from mx_rec.monitor.watching import Watcher
from mx_rec.v1.model import graph_model

__all__ = ["FaultEvent", "SilentFaultError", "SilentFaultHook"]


class SilentFaultHook(MonitorHook):
    """Watches gradients for values that no healthy step gives: the sign of faulty hardware.

    A sample is a gradient's largest magnitude, squared. See docs/monitoring.md#the-silent-fault-guard.

    Args:
        action: "log" only logs an event. "refuse_checkpoint" also makes saves fail after one. "stop"
            does that too, and raises `SilentFaultError` after the step.
        sample_interval: It watches every table, and every n-th dense variable.
        loss_scale, skipping: A scale that gradients still carry when they are applied, and whether a
            loss scaler skips this step by other means than a `cond`. Each may be a tensor, a
            variable, or a function that gives one. TensorFlow's own loss scaler needs neither.
        decay: Of each gradient's bias-corrected moving average. Zeros are not samples.
        warmup_samples: Until then only a NaN or an infinity is an event, and all join the average.
        threshold, jump_threshold: A sample is an event when it, and its distance from the last, pass
            these multiples of the average.
        outlier_ratio: A sample above this multiple stays out of the average.
        strike_minutes: Events this soon after a strike's first belong to it. The log shows ten.
        strike_limit, strike_window_minutes: So many strikes in so long, over all ranks, start checksums.
        checksums: Builds the ops that verify matrix products.
        checksum_minutes, checksum_cooldown_minutes: How long they run; the least time between starts.
        checksum_tolerance: The relative error of one multiplication. By default twice the type's
            epsilon, or float16's for a float32 product that may run on an accelerator.
        clock: Gives seconds.

    Attributes:
        events: The `FaultEvent`s of all ranks: the first and the last 5,000.

    Example:
        >>> (table, loss, train), hook = small_model(), SilentFaultHook("stop")
        >>> with tf.train.MonitoredSession(hooks=[hook, GraphModifierHook()]) as session:
        ...     session.run(train)
        >>> hook.watched, hook.events
        (['items'], [])
    """

    def __init__(
        self,
        action: str = "log",
        *,
        sample_interval: int = 3,
        loss_scale: Any = 1.0,
        skipping: Any = False,
        decay: float = 0.99,
        warmup_samples: int = 10,
        threshold: float = 1e6,
        jump_threshold: float = 1e6,
        outlier_ratio: float = 100.0,
        strike_minutes: float = 5.0,
        strike_limit: int = 3,
        strike_window_minutes: float = 480.0,
        checksums: bool = False,
        checksum_minutes: float = 15.0,
        checksum_cooldown_minutes: float = 180.0,
        checksum_tolerance: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        if not _is_in_graph(loss_scale):
            loss_scale = arguments.positive("loss_scale", loss_scale)
        if not _is_in_graph(skipping):
            skipping = arguments.flag("skipping", skipping)
        self._loss_scale, self._skipping = loss_scale, skipping
        self._has_checksums = arguments.flag("checksums", checksums)
        if checksum_tolerance is not None:
            checksum_tolerance = arguments.number("checksum_tolerance", checksum_tolerance, 0)
        self._tolerance = checksum_tolerance
        self._policy = FaultPolicy(
            action,
            sample_interval,
            SpikeRule(decay, warmup_samples, threshold, jump_threshold, outlier_ratio),
            Strikes.parse(
                strike_minutes,
                strike_limit,
                strike_window_minutes,
                checksum_minutes,
                checksum_cooldown_minutes,
            ),
            clock,
            self._has_checksums,
        )
        self.events: list[FaultEvent] = self._policy.events

    @property
    def strikes(self) -> int:
        """How many there have been, over all ranks."""
        return self._policy.strikes.total

    @property
    def watched(self) -> list[str]:
        """The tables and variables whose gradients it watches."""
        return self._policy.watched

    @property
    def is_verifying(self) -> bool:
        """Whether the next step verifies its matrix products."""
        return self._policy.is_verifying

    def clear(self) -> None:
        """Accepts this rank's state, so that it can be saved, and restarts the averages."""
        self._policy.clear()

    def check(self, session: tf.Session) -> None:
        """Acts on what the last run found. Call it after each step of a plain `Session`.

        Args:
            session: One that was made after this hook's `begin()`.
        """
        if self._policy.guard is None:
            raise RuntimeError("Call SilentFaultHook.begin() first, before the session is made.")
        self._runs += 1
        self._policy.check(lambda: self._step(session))

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        # Its state is new, or comes from a checkpoint.
        self.clear()

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        self.check(run_context.session)

    def end(self, session: tf.Session) -> None:
        self._policy.guard.rest()

    def _install(self, graph: tf.Graph) -> None:
        state = graph_model.of(graph)
        state.check_editable("add a SilentFaultHook")
        for table in state.tables.values():
            state.rewire(table, "add a SilentFaultHook to")
        watcher = Watcher(graph, self._policy.new_guard())
        watcher.watch_gradients(self._policy.sample_interval, self._loss_scale, self._skipping)
        if self._has_checksums:
            checksums.verify_products(watcher, self._tolerance)
        if self._policy.refuses_saves:
            watcher.gate_saves()
        self._policy.follow(watcher.guard, watcher.channels)


def _is_in_graph(value: Any) -> bool:
    return isinstance(value, inspection.TENSOR_OR_VARIABLE) or callable(value)

"""The guard against hardware that corrupts numbers without failing."""

from __future__ import annotations

import time
from typing import Any, Callable

from mx_rec.compat import inspection, tf
from mx_rec.config import arguments
from mx_rec.distributed import ranks
from mx_rec.log import logger
from mx_rec.monitor import checksums
from mx_rec.monitor.events import FaultEvent, Peers
from mx_rec.monitor.hook import MonitorHook
from mx_rec.monitor.strikes import Strikes
from mx_rec.monitor.watching import Watcher
from mx_rec.native import engine
from mx_rec.v1.model import graph_model

_MOST_EVENTS = 10_000
_MOST_LOGGED_IN_A_STRIKE = 10


class SilentFaultError(RuntimeError):
    """Raised by a `SilentFaultHook` whose action is "stop"."""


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
        self._action = arguments.choice("action", action, ("log", "refuse_checkpoint", "stop"))
        self._sample_interval = arguments.integer("sample_interval", sample_interval, 1)
        if not _is_in_graph(loss_scale):
            loss_scale = arguments.positive("loss_scale", loss_scale)
        if not _is_in_graph(skipping):
            skipping = arguments.flag("skipping", skipping)
        self._loss_scale, self._skipping = loss_scale, skipping
        if arguments.number("decay", decay, 0, 1) == 1:
            raise ValueError("decay must be below 1, or the average would never move.")
        self._spike_rule = (
            float(decay),
            arguments.integer("warmup_samples", warmup_samples, 1),
            arguments.positive("threshold", threshold),
            arguments.number("jump_threshold", jump_threshold, 0),
            arguments.number("outlier_ratio", outlier_ratio, 1),
        )
        cooldown = arguments.number("checksum_cooldown_minutes", checksum_cooldown_minutes, 0)
        self._strikes = Strikes(
            merge=60 * arguments.number("strike_minutes", strike_minutes, 0),
            limit=arguments.integer("strike_limit", strike_limit, 1, 2**20),
            window=60 * arguments.positive("strike_window_minutes", strike_window_minutes),
            verify=60 * arguments.positive("checksum_minutes", checksum_minutes),
            cooldown=60 * cooldown,
        )
        self._has_checksums = arguments.flag("checksums", checksums)
        if checksum_tolerance is not None:
            checksum_tolerance = arguments.number("checksum_tolerance", checksum_tolerance, 0)
        self._tolerance = checksum_tolerance
        if not callable(clock):
            raise TypeError(f"clock must be a function that gives seconds, not {clock!r}.")
        self._clock = clock

        self.events: list[FaultEvent] = []
        self._is_verifying = False
        self._guard: Any = None
        self._channels: list[tuple[str, str]] = []

    @property
    def strikes(self) -> int:
        """How many there have been, over all ranks."""
        return self._strikes.total

    @property
    def watched(self) -> list[str]:
        """The tables and variables whose gradients it watches."""
        return list(dict.fromkeys(name for kind, name in self._channels if kind == "gradient"))

    @property
    def is_verifying(self) -> bool:
        """Whether the next step verifies its matrix products."""
        return self._is_verifying

    def clear(self) -> None:
        """Accepts this rank's state, so that it can be saved, and restarts the averages."""
        if self._guard is not None:
            self._guard.clear()

    def check(self, session: tf.Session) -> None:
        """Acts on what the last run found. Call it after each step of a plain `Session`.

        Args:
            session: One that was made after this hook's `begin()`.
        """
        if self._guard is None:
            raise RuntimeError("Call SilentFaultHook.begin() first, before the session is made.")
        self._runs += 1
        events = self._new_events(session)
        if not events and not self._is_verifying:
            return
        now = self._clock()
        for event in events:
            self._count(event, now)
        is_verifying = self._has_checksums and self._strikes.calls_for_verification(now)
        if self._is_verifying and not is_verifying:
            logger.info("SilentFaultHook has stopped verifying matrix products.")
        self._is_verifying = is_verifying
        self._guard.verify_products(is_verifying)
        if events and self._action == "stop":
            raise SilentFaultError(
                f"Training stopped on a suspected silent fault: {events[0]}. Check that rank's "
                "hardware, and restart from the last checkpoint."
            )

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        # Its state is new, or comes from a checkpoint.
        self.clear()

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        self.check(run_context.session)

    def end(self, session: tf.Session) -> None:
        self._guard.rest()

    def _install(self, graph: tf.Graph) -> None:
        state = graph_model.of(graph)
        state.check_editable("add a SilentFaultHook")
        for table in state.tables.values():
            state.rewire(table, "add a SilentFaultHook to")
        watcher = Watcher(graph, engine.Guard(*self._spike_rule))
        watcher.watch_gradients(self._sample_interval, self._loss_scale, self._skipping)
        if self._has_checksums:
            checksums.verify_products(watcher, self._tolerance)
        if self._action != "log":
            watcher.gate_saves()
        self._guard, self._channels = watcher.guard, watcher.channels
        self._guard.verify_products(self._is_verifying)
        self._peers = Peers(self._guard)

    def _new_events(self, session: tf.Session) -> list[FaultEvent]:
        found = sorted(self._guard.take_events())
        events = []
        if found:
            step, rank = self._step(session), ranks.get_rank_id()
            for channel, value in found:
                kind, name = self._channels[channel]
                events.append(FaultEvent(step, rank, name, value, kind))
            self._peers.tell(events)
        return events + self._peers.take()

    def _count(self, event: FaultEvent, now: float) -> None:
        self.events.append(event)
        del self.events[_MOST_EVENTS // 2 : -_MOST_EVENTS // 2]
        escalates = self._strikes.add_event(now)
        if self._strikes.events_in_last <= _MOST_LOGGED_IN_A_STRIKE:
            logger.warning("Suspected silent fault, strike %d: %s.", self.strikes, event)
        if escalates:
            rule = self._strikes
            logger.error(
                "%d strikes within %g minutes. %s",
                rule.limit,
                rule.window / 60,
                f"Verifying matrix products for {rule.verify / 60:g} minutes."
                if self._has_checksums
                else "With checksums=True, SilentFaultHook would now verify matrix products.",
            )


def _is_in_graph(value: Any) -> bool:
    return isinstance(value, inspection.TENSOR_OR_VARIABLE) or callable(value)

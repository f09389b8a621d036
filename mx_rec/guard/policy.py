"""What follows from a guard's findings: events, strikes, verification and the end of training."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from mx_rec.config import arguments
from mx_rec.distributed import ranks
from mx_rec.guard.events import FaultEvent, Peers
from mx_rec.guard.strikes import Strikes
from mx_rec.log import logger
from mx_rec.native import engine

_MOST_EVENTS = 10_000
_MOST_LOGGED_IN_A_STRIKE = 10


class SilentFaultError(RuntimeError):
    """Raised by a `SilentFaultHook` or `SilentFaultCallback` whose action is "stop"."""


class SpikeRule(NamedTuple):
    decay: float
    warmup_samples: int
    threshold: float
    jump_threshold: float
    outlier_ratio: float

    def checked(self) -> SpikeRule:
        if arguments.number("decay", self.decay, 0, 1) == 1:
            raise ValueError("decay must be below 1, or the average would never move.")
        return SpikeRule(
            float(self.decay),
            arguments.integer("warmup_samples", self.warmup_samples, 1),
            arguments.positive("threshold", self.threshold),
            arguments.number("jump_threshold", self.jump_threshold, 0),
            arguments.number("outlier_ratio", self.outlier_ratio, 1),
        )


class FaultPolicy:
    """It outlives the guards that it follows. `SilentFaultHook` documents the arguments."""

    def __init__(
        self,
        action: str,
        sample_interval: int,
        spikes: SpikeRule,
        strikes: Strikes,
        clock: Callable[[], float],
        has_checksums: bool = False,
    ) -> None:
        self._action = arguments.choice("action", action, ("log", "refuse_checkpoint", "stop"))
        self.refuses_saves = self._action != "log"
        self.sample_interval = arguments.integer("sample_interval", sample_interval, 1)
        if not callable(clock):
            raise TypeError(f"clock must be a function that gives seconds, not {clock!r}.")
        self._spikes, self.strikes, self._clock = spikes.checked(), strikes, clock
        self._has_checksums = has_checksums
        self.events: list[FaultEvent] = []
        self.is_verifying = False
        self.guard: Any = None
        self._channels: list[tuple[str, str]] = []

    def new_guard(self) -> Any:
        return engine.Guard(*self._spikes)

    def follow(self, guard: Any, channels: list[tuple[str, str]]) -> None:
        """`channels` has the kind and the tensor's name of each of the guard's, and may grow."""
        self.guard, self._channels = guard, channels
        guard.verify_products(self.is_verifying)
        self._peers = Peers(guard)

    @property
    def watched(self) -> list[str]:
        return list(dict.fromkeys(name for kind, name in self._channels if kind == "gradient"))

    def clear(self) -> None:
        if self.guard is not None:
            self.guard.clear()

    def check(self, read_step: Callable[[], int]) -> None:
        """Acts on what has been found since the last call, here or on another rank."""
        events = self._new_events(read_step)
        if not events and not self.is_verifying:
            return
        now = self._clock()
        for event in events:
            self._count(event, now)
        is_verifying = self._has_checksums and self.strikes.calls_for_verification(now)
        if self.is_verifying and not is_verifying:
            logger.info("SilentFaultHook has stopped verifying matrix products.")
        self.is_verifying = is_verifying
        self.guard.verify_products(is_verifying)
        if events and self._action == "stop":
            raise SilentFaultError(
                f"Training stopped on a suspected silent fault: {events[0]}. Check that rank's "
                "hardware, and restart from the last checkpoint."
            )

    def _new_events(self, read_step: Callable[[], int]) -> list[FaultEvent]:
        found = sorted(self.guard.take_events())
        events = []
        if found:
            step, rank = read_step(), ranks.get_rank_id()
            for channel, value in found:
                kind, name = self._channels[channel]
                events.append(FaultEvent(step, rank, name, value, kind))
            self._peers.tell(events)
        return events + self._peers.take()

    def _count(self, event: FaultEvent, now: float) -> None:
        self.events.append(event)
        del self.events[_MOST_EVENTS // 2 : -_MOST_EVENTS // 2]
        rule = self.strikes
        escalates = rule.add_event(now)
        if rule.events_in_last <= _MOST_LOGGED_IN_A_STRIKE:
            logger.warning("Suspected silent fault, strike %d: %s.", rule.total, event)
        if escalates:
            logger.error(
                "%d strikes within %g minutes. %s",
                rule.limit,
                rule.window / 60,
                f"Verifying matrix products for {rule.verify / 60:g} minutes."
                if self._has_checksums
                else "With checksums=True, SilentFaultHook would now verify matrix products.",
            )

"""When tables evict, for `EvictHook` and `EvictCallback`."""

from __future__ import annotations

from time import monotonic, time
from typing import Callable, Mapping, NamedTuple, Sequence

from mx_rec.config import arguments
from mx_rec.log import logger
from mx_rec.native import engine

ReadStep = Callable[[], int]
Evict = Callable[[Sequence[str]], Mapping[str, int]]  # Gives how many keys each table dropped.

_NEVER = -(2**63)
_SECOND = 10**9
_BOOTED_AT = int((time() - monotonic()) * _SECOND)


class _Notes(NamedTuple):
    """What it keeps with a table's keys, and so in its checkpoints. See table/schedule.h."""

    step: int
    checked_at: int
    evicted_at: int
    is_behind: bool


class EvictionSchedule:
    """What is due is kept with each table, so it counts across training calls and restarts."""

    def __init__(
        self,
        evict_time_interval: float,
        evict_step_interval: int | None,
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock  # As `time.monotonic`.
        self._interval = arguments.positive("evict_time_interval", evict_time_interval) * _SECOND
        self._steps = evict_step_interval
        if evict_step_interval is not None:
            self._steps = arguments.integer("evict_step_interval", evict_step_interval, 1)
        self.counts_steps = self._steps is not None
        self.follow({})

    def _now(self) -> int:
        """Nanoseconds since 1970. Setting the system's clock does not move them in this process."""
        return _BOOTED_AT + int(self._clock() * _SECOND)

    def follow(self, handles: Mapping[str, int]) -> None:
        """From now on it is for these open tables, by name."""
        self._handles = handles
        self._replacements: list[int] = []

    def before_step(self, read_step: ReadStep, evict: Evict) -> None:
        """Catches up, if the tables have been initialized or restored."""
        replacements = [engine.replacements(handle) for handle in self._handles.values()]
        if replacements != self._replacements and all(replacements):
            self._replacements = replacements
            self._evict_if_due(read_step, evict, is_restored=True)

    def after_step(self, read_step: ReadStep, evict: Evict) -> None:
        if self._handles:
            self._evict_if_due(read_step, evict, is_restored=False)

    def _evict_if_due(self, read_step: ReadStep, evict: Evict, is_restored: bool) -> None:
        step = read_step() if self.counts_steps else _NEVER
        now, due, notes = self._now(), [], {}
        for name, handle in self._handles.items():
            last = _Notes(*engine.eviction_notes(handle))
            since = now if last.evicted_at == _NEVER else min(last.evicted_at, now)
            is_time = now - since >= self._interval and (last.is_behind or not is_restored)
            if is_time or self._passed_a_multiple(last.step, step):
                due.append(name)
                # After a long stop, the first step brings a later timestamp to evict by.
                if not is_restored or now - last.checked_at < self._interval:
                    since = now
            notes[handle] = _Notes(step, now, since, False)
        for name, count in (evict(due) if due else {}).items():
            logger.info("Evicted %d keys from table '%s'.", count, name)
        for handle, new in notes.items():
            engine.set_eviction_notes(handle, new)

    def _passed_a_multiple(self, last_step: int, step: int) -> bool:
        if self._steps is None or last_step == _NEVER:
            return False
        return step // self._steps > last_step // self._steps

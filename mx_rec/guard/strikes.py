"""When events become strikes, and strikes turn on verification."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from mx_rec.config import arguments


@dataclass
class Strikes:
    """Times are in seconds. See `SilentFaultHook`."""

    merge: float
    limit: int
    window: float
    verify: float
    cooldown: float

    @classmethod
    def parse(
        cls,
        minutes: float,
        limit: int,
        window_minutes: float,
        checksum_minutes: float = 15.0,
        cooldown_minutes: float = 180.0,
    ) -> Strikes:
        return cls(
            merge=60 * arguments.number("strike_minutes", minutes, 0),
            limit=arguments.integer("strike_limit", limit, 1, 2**20),
            window=60 * arguments.positive("strike_window_minutes", window_minutes),
            verify=60 * arguments.positive("checksum_minutes", checksum_minutes),
            cooldown=60 * arguments.number("checksum_cooldown_minutes", cooldown_minutes, 0),
        )

    def __post_init__(self) -> None:
        self._times: collections.deque[float] = collections.deque(maxlen=self.limit)
        self._last_escalation = -math.inf
        self.total = self.events_in_last = 0

    def add_event(self, now: float) -> bool:
        """Whether this event is the one that calls for verification."""
        times = self._times
        if not times or now - times[-1] > self.merge:
            times.append(now)
            self.total, self.events_in_last = self.total + 1, 0
        self.events_in_last += 1
        has_enough = len(times) == self.limit and now - times[0] <= self.window
        if not has_enough or now - self._last_escalation < self.cooldown:
            return False
        self._last_escalation = now
        return True

    def calls_for_verification(self, now: float) -> bool:
        return now - self._last_escalation < self.verify

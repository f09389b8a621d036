"""When events become strikes, and strikes turn on verification."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass


@dataclass
class Strikes:
    """Times are in seconds. See `SilentFaultHook`."""

    merge: float
    limit: int
    window: float
    verify: float
    cooldown: float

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

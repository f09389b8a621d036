"""When events become strikes, and strikes turn on verification."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class StrikeRule:
    """Times are in seconds. See `SilentFaultHook`."""

    merge: float
    limit: int
    window: float
    verify: float
    cooldown: float


class Strikes:
    def __init__(self, rule: StrikeRule) -> None:
        self._rule = rule
        self._times: collections.deque[float] = collections.deque(maxlen=rule.limit)
        self._last_escalation = -math.inf
        self.total = 0

    def add_event(self, now: float) -> bool:
        """Whether this event is the one that calls for verification."""
        rule, times = self._rule, self._times
        if not times or now - times[-1] > rule.merge:
            times.append(now)
            self.total += 1
        has_enough = len(times) == rule.limit and now - times[0] <= rule.window
        if not has_enough or now - self._last_escalation < rule.cooldown:
            return False
        self._last_escalation = now
        return True

    def calls_for_verification(self, now: float) -> bool:
        return now - self._last_escalation < self._rule.verify

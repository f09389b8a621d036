"""Seeded pauses before the card's channel ops, so that independent ones run in every order."""

from __future__ import annotations

import random
import time
from typing import Any

from mx_rec.compat import sessions

_LONGEST_SECONDS = 0.002


class Delays:
    """An op's pauses depend only on the seed and its name. Half of them are of no length."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._draws: dict[bytes, random.Random] = {}
        self.function = sessions.PyFunction(self._pause)

    def _pause(self, op: Any) -> None:
        name = bytes(op)
        if name not in self._draws:
            self._draws[name] = random.Random(b"%d %s" % (self._seed, name))
        time.sleep(max(0.0, self._draws[name].uniform(-_LONGEST_SECONDS, _LONGEST_SECONDS)))

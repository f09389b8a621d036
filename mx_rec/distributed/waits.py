"""What one rank waits for from the others."""

from __future__ import annotations

import abc
from typing import Any, Callable, Collection, Generator, Sequence


class PeerError(RuntimeError):
    """Another rank failed, or the ranks disagree."""


class Wait(abc.ABC):
    """Something that other ranks must do. Its methods are called with the communicator's lock."""

    what: str
    needs_trainers = True  # A rank that has finished its program will never do it.

    @abc.abstractmethod
    def missing(self) -> Collection[int]:
        """The ranks still waited for. It may raise, to end the wait."""

    def result(self) -> Any:
        return None

    def hint(self) -> str:
        """What else is known of the missing ranks."""
        return ""


# A coroutine: it yields what it waits for, is sent that wait's result, and returns its outputs.
Work = Generator[Wait, Any, Any]


class Until(Wait):
    """A wait that is over once `missing()` is empty."""

    def __init__(
        self,
        what: str,
        missing: Callable[[], Collection[int]],
        needs_trainers: bool = True,
        hint: Callable[[], str] = str,
    ) -> None:
        self._hint = hint
        self.what, self._missing, self.needs_trainers = what, missing, needs_trainers

    def missing(self) -> Collection[int]:
        return self._missing()

    def hint(self) -> str:
        return self._hint()


def named(ranks: Collection[int], hosts: Sequence[str] = ()) -> str:
    """With each one's host, if the job's `hosts` are not all the same."""
    has_several = len(set(hosts)) > 1
    names = (f"{rank} ({hosts[rank]})" if has_several else str(rank) for rank in sorted(ranks)[:8])
    listed = ", ".join(names) + (" and more" if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"

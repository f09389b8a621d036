"""`iterations_per_loop`: the cluster of `IterationOp` runs several times in one launch.

The run itself makes the last iteration. Just before that, one of its ops makes the others, as runs
of the same ops in which the cluster's inputs are fed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mx_rec.compat import sessions, tf


@dataclasses.dataclass(frozen=True)
class Loop:
    """The names of a repeated cluster's parts."""

    ticket: str  # Fed with the number of the `Launch`.
    gate: str  # Fed in place of all that the cluster waits for,
    inputs: Mapping[str, int]  # and these, each of its type, in place of what it takes.
    work: Sequence[str]


@dataclasses.dataclass
class Launch:
    number: int
    loop: Loop | None
    options: Any
    iterations: int = 1
    error: tf.errors.OpError | None = None


class Repeater:
    def __init__(self, session: sessions.BareSession, iterations: int) -> None:
        self._session, self._iterations = session, iterations
        self._numbers = itertools.count()
        self._launches: dict[int, Launch] = {}
        self.function = sessions.PyFunction(self._repeat)

    @contextlib.contextmanager
    def launch(self, loop: Loop | None, options: Any) -> Iterator[Launch]:
        """Around a run. The error of an early iteration is raised as it was."""
        launch = Launch(next(self._numbers), loop, options)
        self._launches[launch.number] = launch
        try:
            yield launch
        except tf.errors.OpError as error:
            raise launch.error or error from None
        finally:
            del self._launches[launch.number]

    def _repeat(self, ticket: np.ndarray, loaded: np.ndarray, *values: Any) -> None:
        """`loaded` is the card's count of further iterations, or negative if it was given none."""
        launch, session = self._launches[int(ticket)], self._session
        loop = launch.loop
        assert loop is not None
        launch.iterations = self._iterations if loaded < 0 else int(loaded) + 1
        feeds = {session.tensor(f"{loop.gate}:0"): np.zeros([], np.int64)}
        for (name, dtype), value in zip(loop.inputs.items(), values):
            feeds[session.tensor(f"{name}:0")] = np.array(value, tf.as_dtype(dtype).as_numpy_dtype)
        work = [session.op(name) for name in loop.work]
        try:
            for _ in range(launch.iterations - 1):
                session.run(feeds, [], work, launch.options, None)
        except tf.errors.OpError as error:
            launch.error = type(error)(None, None, error.message)
            # Of the errors that end a run, this is the one that TensorFlow does not log.
            raise StopIteration from None

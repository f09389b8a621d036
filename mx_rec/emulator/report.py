"""What ran where."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import sys
from typing import Iterator, Mapping

_recordings: dict[object, list[Run]] = {}


@dataclasses.dataclass(frozen=True)
class Run:
    """One `Session.run` on an emulated card. Ops are those that Grappler left, by name and type.

    Attributes:
        clusters: The ops of each cluster, in an order in which they can be launched.
        host_ops: The other ops.
        launches: How many clusters ran. One in a branch that was not taken did not.
        bytes_to_card: The size of those clusters' inputs, strings aside.
        bytes_to_host: The same for their outputs. From cluster to cluster, a tensor counts in both.
        iterations: How many times the cluster of `IterationOp` ran in its one launch.
    """

    clusters: tuple[Mapping[str, str], ...]
    host_ops: Mapping[str, str]
    launches: int = 0
    bytes_to_card: int = 0
    bytes_to_host: int = 0
    iterations: int = 1

    @property
    def card_ops(self) -> dict[str, str]:
        """The ops of all the clusters."""
        return {name: op for cluster in self.clusters for name, op in cluster.items()}


@contextlib.contextmanager
def recording() -> Iterator[list[Run]]:
    """Gives a list, which gets a `Run` for each run on an emulated card that succeeds meanwhile.

    Example:
        >>> with recording() as runs:  # `install` has an example with a card.
        ...     tf.Session().run(tf.no_op())
        >>> runs
        []
    """
    key = object()
    _recordings[key] = []
    try:
        yield _recordings[key]
    finally:
        del _recordings[key]


def is_recording() -> bool:
    return bool(_recordings)


def record(run: Run) -> None:
    for runs in list(_recordings.values()):
        runs.append(run)


class Printer:
    """Writes one session's runs to stderr, and each distinct run's ops the first time."""

    def __init__(self) -> None:
        self._described: set[int] = set()
        self._runs = itertools.count(1)

    def print(self, graph: int, wanted: str, run: Run) -> None:
        lines = []
        if graph not in self._described:
            self._described.add(graph)
            lines.append(f"graph {graph}, for {wanted}")
            lines += [f"  GeOp_{n}: {_counted(ops)}" for n, ops in enumerate(run.clusters)]
            lines.append(f"  host: {_counted(run.host_ops)}")
        lines.append(
            f"run {next(self._runs)}, graph {graph}: launches {run.launches}, bytes to the card "
            f"{run.bytes_to_card}, bytes to the host {run.bytes_to_host}"
            + (f", iterations {run.iterations}" if run.iterations > 1 else "")
        )
        sys.stderr.write("".join(f"[mx_rec card] {line}\n" for line in lines))


def _counted(ops: Mapping[str, str]) -> str:
    counts = collections.Counter(ops.values()).most_common()
    return ", ".join(op if count == 1 else f"{op} x{count}" for op, count in counts) or "nothing"

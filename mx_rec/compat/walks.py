"""The breadth-first walk that the searches of a graph share. It visits each node once."""

from __future__ import annotations

from typing import Callable, Hashable, Iterable, TypeVar

from mx_rec.compat import tf

Node = TypeVar("Node", bound=Hashable)


def reach(
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]
) -> dict[Node, Node | None]:
    """Each node that can be reached, nearest first, with the one that it was reached from."""
    found: dict[Node, Node | None] = dict.fromkeys(starts)
    queue = list(found)
    for node in queue:
        for other in neighbours(node):
            if other not in found:
                found[other] = node
                queue.append(other)
    return found


def before(op: tf.Operation) -> list[tf.Operation]:
    """The ops that `op` waits for: those of its inputs, and then its control inputs."""
    return [tensor.op for tensor in op.inputs] + list(op.control_inputs)


def ancestors(op: tf.Operation) -> list[tf.Operation]:
    """`op` and all that runs before it."""
    return list(reach([op], before))

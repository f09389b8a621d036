"""Finds the iterators behind a GetNext op, and the datasets behind those."""

from __future__ import annotations

from typing import Sequence

from mx_rec.compat import datasets, functions, graphs, tf
from mx_rec.compat.walks import ancestors

GET_NEXT = ("IteratorGetNext", "IteratorGetNextSync", "IteratorGetNextAsOptional")
ONE_SHOT = "OneShotIterator"
FROM_HANDLE = ("IteratorFromStringHandle", "IteratorFromStringHandleV2")
_PLAIN = ("Iterator", "IteratorV2", ONE_SHOT)


class Iterators:
    """The iterators that a graph has at one moment."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._all: list[tf.Operation] | None = None

    def behind(self, get_next: tf.Operation) -> list[tf.Operation]:
        """Those that `get_next` can read. A string handle can name any that fits it."""
        op = get_next.inputs[0].op
        while op.type in ("Enter", "Switch", "Identity"):
            op = op.inputs[0].op
        if op.type in FROM_HANDLE:
            return self.like(get_next, _PLAIN)
        return [op] if op.type in _PLAIN else []

    def like(self, op: tf.Operation, types: Sequence[str]) -> list[tf.Operation]:
        """The ops of these types whose batches fit those of `op`."""
        if self._all is None:
            wanted = {*_PLAIN, *FROM_HANDLE}
            self._all = [other for other in self._graph.get_operations() if other.type in wanted]
        return [other for other in self._all if other.type in types and _fits(other, op)]


def _fits(one: tf.Operation, other: tf.Operation) -> bool:
    left, right = datasets.specs_of(one), datasets.specs_of(other)
    if not left or not right:
        return True  # A handle need not say what it gives.
    return len(left) == len(right) and all(a.is_compatible_with(b) for a, b in zip(left, right))


def users(iterator: tf.Operation, *types: str) -> list[tf.Operation]:
    """The ops of these types, or of any, that take `iterator`."""
    found = dict.fromkeys(iterator.outputs[0].consumers())
    return sorted((op for op in found if not types or op.type in types), key=lambda op: op.name)


def initializers(iterator: tf.Operation) -> list[tf.Operation]:
    return users(iterator, "MakeIterator")


def one_shot_dataset(iterator: tf.Operation, factory: functions.Function = None) -> tf.Tensor:
    """What its own factory makes, or one that is to replace that."""
    factory = factory or functions.attribute(iterator, "dataset_factory")
    return tf.raw_ops.StatefulPartitionedCall(args=[], Tout=[tf.variant], f=factory)[0]


def factory_of(dataset: tf.Tensor) -> functions.Function:
    """A function with no inputs that makes `dataset`, as a one-shot iterator needs."""
    ops = ancestors(dataset.op)
    for op in ops:
        # The function has its own copy of a vocabulary table's op, which finds the table by name.
        if op.type == "HashTableV2" and not op.get_attr("shared_name"):
            graphs.set_text(op, "shared_name", op.name)
    return functions.define("mx_rec_dataset", ops, [], [dataset])

"""Where a profiler can put its marks in a pipeline. With no probe, a pipeline has no extra op."""

from __future__ import annotations

from typing import Callable, List

from mx_rec.compat import tf
from mx_rec.v1 import graph_model

Tensors = List[tf.Tensor]


class Probe:
    """`name` is that of the program's own GetNext op. Each method keeps the structure it gets."""

    def source(self, name: str, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """The program's dataset, with flat tuples as its elements."""
        return dataset

    def before_cut(self, name: str, tensors: Tensors) -> Tensors:
        """Builds in the map function, which cannot use tensors of the program's graph."""
        return tensors

    def after_cut(self, name: str, tensors: Tensors) -> Tensors:
        """As `before_cut`. The batch enters the prefetch queue next."""
        return tensors

    def in_step(self, name: str, get_next: Callable[[], Tensors]) -> Tensors:
        """`get_next` builds the ops that take a batch from the queue."""
        return get_next()


class Probes:
    def __init__(self) -> None:
        self.added: list[Probe] = []
        self.get_next_ops: list[tf.Operation] = []


def of(graph: tf.Graph) -> Probes:
    return graph_model.of(graph).attached(Probes)


def add(graph: tf.Graph, probe: Probe) -> bool:
    """False if it is too late, because the graph's pipelines are built."""
    of(graph).added.append(probe)
    return not of(graph).get_next_ops

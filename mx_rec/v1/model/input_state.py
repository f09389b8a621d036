"""What has been asked of one graph's input pipelines, and what has been done to them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, List, NamedTuple

from mx_rec.compat import tf

Tensors = List[tf.Tensor]


class Probe:
    """Where a profiler can put its timing ops in a rewritten pipeline.

    `name` is that of the program's own GetNext op. Each method keeps the structure it gets.
    """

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

    def leave_step(self) -> None:
        """Takes out of the step what `in_step` has put there."""


class SlicerRequest(NamedTuple):
    """What the slicer hooks ask of the rewrite."""

    op_types: frozenset[str] = frozenset()
    adopts_orphans: bool = False
    wants_dump: bool = False


@dataclass
class InputState:
    request: SlicerRequest = field(default_factory=SlicerRequest)
    probe: Probe | None = None  # With none, a pipeline has no extra op.
    capped: set[tf.Operation] = field(default_factory=set)  # Iterators that have their step cap.
    rewritten: set[tf.Operation] = field(default_factory=set)  # GetNext ops, old and new.
    # For each initializer that needs no feed: whether its iterator has started.
    has_started: dict[tf.Operation, tf.Tensor] = field(default_factory=dict)
    mapped_modes: set[bool] = field(default_factory=set)  # Of each `get_asc_insert_func` so far.
    sessions_checked: int = 0  # How many the process had made, when this graph's were last checked.
    # These three are by `is_train`. The last two are what ConfigInitializer gives.
    make_iterators: dict[bool, list[tf.Operation]] = field(default_factory=dict)
    initializers: dict[bool, tf.Operation] = field(default_factory=dict)
    target_batches: dict[bool, Callable[[], Any]] = field(default_factory=dict)

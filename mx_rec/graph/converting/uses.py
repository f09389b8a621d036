"""Sorts the ops that touch a variable by what they do with it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Collection, Iterable

from mx_rec.compat import graphs, sources, tf, walks
from mx_rec.graph.walk import Op

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
GATHERS = ("Gather", "GatherV2", "ResourceGather")
POOLS = re.compile(r"SparseSegment(Sum|Mean|SqrtN)(WithNumSegments)?$")
ASSIGNS = ("Assign", "AssignVariableOp")
IS_INITIALIZED = ("IsVariableInitialized", "VarIsInitializedOp")

_VIEWS = ("Identity", "ReadVariableOp", "DisableCopyOnRead")
_MEASURES = ("Shape", "VariableShape", "Size", *IS_INITIALIZED)
_WRITES = re.compile(r"(Resource)?(Assign|Scatter|Apply|SparseApply|StridedSliceAssign)")


class Stays(Exception):
    """The variable cannot be converted exactly. The text says why, as a phrase that follows "it"."""


def described(op: Op) -> str:
    return f"'{op.name}' ({op.type})"


def consumers(op: Op) -> list[Op]:
    return [later for tensor in op.outputs for later in tensor.consumers()]


def behind(tensor: tf.Tensor) -> Op:
    """The op that gives its values."""
    while tensor.op.type in _VIEWS:
        tensor = tensor.op.inputs[0]
    return tensor.op


@dataclass(eq=False)
class Uses:
    variable: tf.Variable
    views: list[Op]  # The variable's op, and those that only hand it on.
    lookups: list[Op] = field(default_factory=list)  # Gathers, and ops that pool rows by their ids.
    measures: list[Op] = field(default_factory=list)  # They need none of its values.
    initializer: Op | None = None  # The one that it was made with.
    restores: list[Op] = field(default_factory=list)
    saves: list[Op] = field(default_factory=list)
    writers: list[Op] = field(default_factory=list)
    summaries: list[Op] = field(default_factory=list)  # Of statistics of all its rows.
    readers: list[Op] = field(default_factory=list)  # Any other op.

    def initial_tensors(self) -> list[tf.Tensor]:
        """Its initial value, which programs feed to give it pretrained rows."""
        given = [] if self.initializer is None else [self.initializer.inputs[1]]
        return [*given, *(behind(tensor).outputs[0] for tensor in given)]


class Survey:
    """Of one graph. `fetched` are ops that the program is known to run."""

    def __init__(self, graph: tf.Graph, fetched: Collection[Op]) -> None:
        self.fetched = fetched
        self.order = {op: index for index, op in enumerate(graph.get_operations())}
        listed = graph.get_collection_ref(tf.GraphKeys.GLOBAL_VARIABLES)[:]
        self.variables = {
            v.op: v for v in listed if isinstance(v.op, tf.Operation) and v.op.type in VARIABLES
        }
        starts = [op for op in self.order if sources.is_source(op)]
        self._from_data = walks.reach(starts, consumers)

    def sorted(self, ops: Iterable[Op]) -> list[Op]:
        return sorted(set(ops), key=self.order.__getitem__)

    def uses_of(self, variable: tf.Variable) -> Uses:
        def views_of(op: Op) -> list[Op]:
            return [
                view for view in consumers(op) if view.type in _VIEWS and view not in self.fetched
            ]

        views = walks.reach([variable.op], views_of)
        uses = Uses(variable, list(views))
        for op in self.sorted(op for view in views for op in consumers(view) if op not in views):
            is_first = [tensor.op in views for tensor in op.inputs] == _only_first(op)
            if is_first and _picks_rows(op):
                uses.lookups.append(op)
            elif op.type in _MEASURES:
                uses.measures.append(op)
            elif op.type in ("SaveV2", "SaveSlices"):
                uses.saves.append(op)
            elif is_first and op.type in ASSIGNS and uses.initializer is None:
                uses.initializer = op
            elif is_first and op.type in ASSIGNS and behind(op.inputs[1]).type == "RestoreV2":
                uses.restores.append(op)
            elif _WRITES.match(op.type) and _holds(op, variable):
                uses.writers.append(op)
            else:
                summaries = self._summaries_after(op)
                uses.summaries += summaries
                uses.readers += [] if summaries else [op]
        uses.summaries = self.sorted(uses.summaries)
        return uses

    def _summaries_after(self, reader: Op) -> list[Op]:
        """None, unless nothing else comes of `reader`."""

        def onwards(op: Op) -> list[Op]:
            is_last = _is_summary(op) or op in self._from_data
            return [] if is_last else [*consumers(op), *graphs.control_consumers(op)]

        later = walks.reach([reader], onwards)
        if any(
            op in self._from_data or op in self.fetched or _WRITES.match(op.type) for op in later
        ):
            return []
        return [op for op in later if _is_summary(op)]


def _only_first(op: Op) -> list[bool]:
    return [index == 0 for index in range(len(op.inputs))]


def _holds(op: Op, variable: tf.Variable) -> bool:
    """Whether it takes the variable itself, and not its value."""
    return any(
        behind(tensor) is variable.op and (argument.is_ref or tensor.dtype == tf.resource)
        for argument, tensor in zip(op.op_def.input_arg, op.inputs)
    )


def _is_summary(op: Op) -> bool:
    return "Summary" in op.type and len(op.outputs) == 1 and op.outputs[0].dtype == tf.string


def _picks_rows(op: Op) -> bool:
    if op.type not in GATHERS:
        return bool(POOLS.match(op.type))
    attributes = op.node_def.attr
    if "batch_dims" in attributes and attributes["batch_dims"].i != 0:
        return False
    return op.type != "GatherV2" or tf.get_static_value(op.inputs[2]) == 0

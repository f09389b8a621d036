"""Finds the gradients that a graph's optimizers apply."""

from __future__ import annotations

import collections
import dataclasses
import enum
import re
from dataclasses import dataclass
from typing import Iterator

from mx_rec.compat import inspection, tf, walks
from mx_rec.v1.model import graph_model

_APPLY = re.compile("(Resource)?(Sparse)?Apply")
_SCATTER = re.compile("(Resource)?Scatter(Add|Sub)$")
_ASSIGN = re.compile("Assign(Add|Sub)(VariableOp)?$")
_FORWARDS = {"Identity", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter"}
# What a gradient may pass through between a cond's edge and the update inside it.
_KEEPS_A_FAULT = _FORWARDS | {
    *("Cast", "Neg", "Mul", "RealDiv", "Add", "AddV2", "Sub", "Select", "SelectV2"),
    *("Minimum", "Maximum", "ClipByValue", "Reshape", "ConcatV2", "UnsortedSegmentSum"),
    *("ReadVariableOp", "AssignVariableOp", "MxRecAccumulate", "MxRecSumGradients"),
    "MxRecSortGradients",
}


class Kind(enum.IntEnum):
    """How a gradient was found. For one variable, a lower kind is preferred."""

    TABLE = 0
    APPLY = 1
    SCATTER = 2
    ASSIGN = 3


@dataclass(frozen=True, eq=False)
class Gradient:
    kind: Kind
    owner: str | tf.Tensor  # Its table's or variable's name. Until that is known, the variable.
    values: tf.Tensor | None  # None if it exists only inside a function.
    user: tf.Operation  # Runs when it is applied, or is the cond that decides so.
    conditions: tuple[tuple[tf.Tensor, bool], ...] = ()  # What they are when it is applied.


def find(graph: tf.Graph) -> tuple[list[Gradient], list[list[Gradient]]]:
    """The tables' gradients, and those of each dense variable in the order of their updates."""
    tables = graph_model.of(graph).tables.values()
    caches = {field.op.name for table in tables for field in table.fields + table.stand_ins}
    trainable = {v.op.name for v in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
    of_tables, by_variable = [], collections.defaultdict(list)
    for gradient in _in_graph(graph):
        if isinstance(gradient.owner, str):
            of_tables.append(gradient)
            continue
        written = _source(gradient.owner).op.name
        name = written if gradient.kind == Kind.APPLY else _trained(written, trainable)
        if name is not None and written not in caches:
            by_variable[name].append(dataclasses.replace(gradient, owner=name))
    return of_tables, [_one_per_update(found) for found in by_variable.values()]


def _one_per_update(found: list[Gradient]) -> list[Gradient]:
    """Each Apply op is one update. An optimizer without one writes several times for each."""
    applied = [gradient for gradient in found if gradient.kind == Kind.APPLY]
    return applied or [min(found, key=lambda gradient: (gradient.values is None, gradient.kind))]


def _trained(written: str, trainable: set[str]) -> str | None:
    """The trainable variable that `written` is, or is a slot of."""
    if written in trainable:
        return written
    owners = [name for name in trainable if f"/{name}/" in f"/{written}"]
    return max(owners, key=len, default=None)


def _in_graph(graph: tf.Graph) -> Iterator[Gradient]:
    for op in graph.get_operations():
        yield from applied_by(op)


def applied_by(op: tf.Operation) -> Iterator[Gradient]:
    table = inspection.label_of(op, inspection.GRADIENT_OF) if op.type == "Identity" else None
    if table is not None:
        if not _is_labelled(_unscaled(op.inputs[0])):
            yield Gradient(Kind.TABLE, table, op.inputs[0], op)
    elif _APPLY.match(op.type):
        for argument, tensor in zip(op.op_def.input_arg, op.inputs):
            if argument.name in ("grad", "delta"):
                yield Gradient(Kind.APPLY, op.inputs[0], tensor, op)
    elif _SCATTER.match(op.type) and op.inputs[2].dtype.is_floating:
        yield Gradient(Kind.SCATTER, op.inputs[0], _unscaled(op.inputs[2]), op)
    elif _ASSIGN.match(op.type) and op.inputs[1].dtype.is_floating:
        yield Gradient(Kind.ASSIGN, op.inputs[0], _unscaled(op.inputs[1]), op)
    for condition, body in inspection.branches_of(op):
        yield from _in_branch(op, condition, body)


def _in_branch(cond: tf.Operation, condition: bool, body: tf.Graph) -> Iterator[Gradient]:
    """A function cannot be edited, so these are watched where they enter it."""
    outside = {inner.name: outer for inner, outer in zip(body.inputs, list(cond.inputs)[1:])}
    for gradient in _in_graph(body):
        owner = gradient.owner
        if not isinstance(owner, str):
            owner = outside.get(_source(owner).name, owner)
        conditions = [(cond.inputs[0], condition)]
        for inner, value in gradient.conditions:
            if _source(inner).name in outside:
                conditions.append((outside[_source(inner).name], value))
        values = None if gradient.values is None else _entering(gradient.values, outside)
        yield Gradient(gradient.kind, owner, values, cond, tuple(conditions))


def _entering(values: tf.Tensor, outside: dict[str, tf.Tensor]) -> tf.Tensor | None:
    """The nearest argument of the function from which `values` comes."""
    for op in walks.reach([values.op], _faulty_before):
        outer = outside.get(f"{op.name}:0")
        if outer is None or not outer.dtype.is_floating:
            continue
        if outer.shape.is_compatible_with(values.shape):
            return outer
    return None


def _faulty_before(op: tf.Operation) -> list[tf.Operation]:
    """The ops whose fault would show in the result of `op`."""
    return walks.before(op) if op.type in _KEEPS_A_FAULT else []


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _FORWARDS or tensor.op.type == "Squeeze":
        tensor = tensor.op.inputs[0]
    return tensor


def _unscaled(update: tf.Tensor) -> tf.Tensor:
    """What an update is a multiple of, so that a learning rate's schedule does not show."""
    factors = [tensor for tensor in update.op.inputs if tensor.shape.rank != 0]
    return factors[0] if update.op.type == "Mul" and len(factors) == 1 else update


def _is_labelled(tensor: tf.Tensor) -> bool:
    """Whether it is a table's gradient that is already watched, as in a wrapped optimizer."""
    return inspection.label_of(tensor.op, inspection.GRADIENT_OF) is not None

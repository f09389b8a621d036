"""Reads an optimizer's update of a variable from its ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf
from mx_rec.graph.converting.uses import ASSIGNS, Stays, Survey, behind, described
from mx_rec.graph.walk import Op

_SCATTERS = {
    "ScatterSub": 1.0,
    "ScatterAdd": -1.0,
}  # Each with the learning rate that it amounts to.
# As mx_rec.optimizers names them, so that a model that is written with tables takes the checkpoint.
_SLOT_NAMES = {
    "Adagrad_accum": "Adagrad_accumulator",
    "Ftrl_accum": "ftrl_accum",
    "Ftrl_linear": "ftrl_linear",
}


@dataclass(frozen=True, eq=False)
class Rule:
    """One update. With no `algorithm`, the optimizer's own op runs on the table's cache."""

    ops: Sequence[Op]  # What it replaces. The first writes the variable.
    ids: tf.Tensor
    gradient: tf.Tensor
    slots: Mapping[str, Op]  # By their names in a table's checkpoint, in the order of the inputs.
    algorithm: Algorithm | None = None
    parameters: Sequence[Any] = ()

    @property
    def kind(self) -> str:
        """The type of the op that does this to a ref variable."""
        return self.ops[0].type.replace("Resource", "")


def rule_of(op: Op, survey: Survey, lazy_adam: bool) -> Rule:
    kind = op.type.replace("Resource", "")
    if kind in _SCATTERS and op.inputs[2].shape.ndims != 0:
        return Rule([op], op.inputs[1], op.inputs[2], {}, Algorithm.SGD, [_SCATTERS[kind], 0.0])
    if kind.startswith("SparseApply"):
        return _sparse_apply(op, kind)
    if kind.startswith("Apply"):
        raise Stays(f"gets a gradient for every row, which {described(op)} applies")
    adam = _adam(op, survey) if kind.startswith("AssignSub") else None
    if adam is None:
        raise Stays(f"is written by {described(op)}, which is no sparse update that a table has")
    if not lazy_adam:
        raise Stays(
            "is trained by Adam, which moves every row in each step. Pass lazy_adam=True to move "
            "only the rows of each batch"
        )
    return adam


def inputs_of(op: Op) -> dict[str, tf.Tensor]:
    return {argument.name: tensor for argument, tensor in zip(op.op_def.input_arg, op.inputs)}


def slot_inputs(op: Op) -> list[str]:
    """They lie between the variable and the first input that is a value."""
    resource = tf.resource.as_datatype_enum
    return [each.name for each in op.op_def.input_arg[1:] if each.is_ref or each.type == resource]


def _sparse_apply(op: Op, kind: str) -> Rule:
    given, attributes = inputs_of(op), op.node_def.attr
    if not hasattr(tf.raw_ops, kind):
        raise Stays(f"is trained by {described(op)}, which cannot run on a table")
    ids = behind(given["indices"])
    if ids.type != "Unique" or given["indices"].value_index != 0:
        raise Stays(f"is trained by {described(op)}, which may get a row more than once")
    family = kind[len("SparseApply") :].replace("V2", "")
    slots = {
        _SLOT_NAMES.get(f"{family}_{name}", f"{family}_{name}"): behind(given[name])
        for name in slot_inputs(op)
    }
    found = [op], given["indices"], given["grad"], slots
    if kind == "SparseApplyAdagrad" and op.get_attr("update_slots"):
        return Rule(*found, Algorithm.ADAGRAD, [given["lr"]])
    is_scaled = "multiply_linear_by_lr" in attributes and attributes["multiply_linear_by_lr"].b
    if family == "Ftrl" and not is_scaled:
        rest = [given.get(name, 0.0) for name in ("lr", "lr_power", "l1", "l2", "l2_shrinkage")]
        return Rule(*found, Algorithm.FTRL, rest)
    return Rule(*found)


def _adam(op: Op, survey: Survey) -> Rule | None:
    """`variable -= rate * m / (sqrt(v) + epsilon)`, where `rate` has the bias correction in it."""
    quotient = op.inputs[1].op
    if quotient.type != "RealDiv":
        return None
    product, total = (tensor.op for tensor in quotient.inputs)
    if product.type != "Mul" or total.type not in ("Add", "AddV2"):
        return None
    root = total.inputs[0].op
    if root.type != "Sqrt":
        return None
    m, v = _moment(product.inputs[1], survey), _moment(root.inputs[0], survey)
    if m is None or v is None:
        return None
    square = v.added.op
    if square.type != "Mul" or any(t is not m.added for t in square.inputs) or m.ids is not v.ids:
        return None
    return Rule(
        [op, quotient, product, total, root, *m.ops, *v.ops],
        m.ids,
        m.added,
        {"LazyAdam_momentum": m.slot, "LazyAdam_velocity": v.slot},
        Algorithm.ADAM,
        [product.inputs[0], m.decay, v.decay, total.inputs[1]],
    )


@dataclass(frozen=True, eq=False)
class _Moment:
    """`slot *= decay`, and then `slot[ids] += added * (1 - decay)`."""

    slot: Op
    decay: tf.Tensor
    ids: tf.Tensor
    added: tf.Tensor
    ops: Sequence[Op]


def _moment(updated: tf.Tensor, survey: Survey) -> _Moment | None:
    slot = behind(updated)
    if slot.type == "ScatterAdd":
        slot = behind(slot.inputs[0])
    writers = survey.uses_of(survey.variables[slot]).writers if slot in survey.variables else []
    if len(writers) != 2 or writers[0].type not in ASSIGNS or "ScatterAdd" not in writers[1].type:
        return None
    decayed, scaled = writers[0].inputs[1].op, writers[1].inputs[2].op
    if decayed.type != "Mul" or scaled.type != "Mul" or behind(decayed.inputs[0]) is not slot:
        return None
    decay, rest = decayed.inputs[1], scaled.inputs[1].op
    if (
        rest.type != "Sub"
        or rest.inputs[1] is not decay
        or tf.get_static_value(rest.inputs[0]) != 1
    ):
        return None
    return _Moment(slot, decay, writers[1].inputs[1], scaled.inputs[0], [*writers, decayed])

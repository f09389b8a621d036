"""Ref variables, which a kernel can update in place. A write to a resource variable is lost."""

from __future__ import annotations

from tensorflow.python.training.optimizer import _var_key

from mx_rec.compat import tf

try:
    from tensorflow.python.ops.ref_variable import RefVariable
except ImportError:
    from tensorflow.python.ops.variables import RefVariable

__all__ = [
    "RefVariable",
    "buffer_of",
    "counter_of",
    "holds_variable",
    "register_counter",
    "register_slot",
    "set_initializer",
]

_VARIABLES = ("VariableV2", "VarHandleOp")


def buffer_of(variable: RefVariable) -> tf.Tensor:
    """The tensor through which an op that is being built reaches the variable's memory."""
    # A function cannot capture a ref, but it is handed the same memory.
    return variable._ref() if tf.get_default_graph() is variable.graph else variable.value()


def holds_variable(op: tf.Operation) -> bool:
    """Whether `op` is a variable, or takes one itself and not its value."""
    return op.type in _VARIABLES or any(
        dtype._is_ref_dtype or (dtype == tf.resource and _is_variable_handle(tensor))
        for dtype, tensor in zip(op._input_types, op.inputs)
    )


def _is_variable_handle(tensor: tf.Tensor) -> bool:
    while tensor.op.type in ("Identity", "Switch", "Enter"):
        tensor = tensor.op.inputs[0]
    return tensor.op.type in _VARIABLES


def set_initializer(variable: tf.Variable, op: tf.Operation) -> None:
    variable._initializer_op = op


def register_slot(
    optimizer: tf.train.Optimizer, primary: tf.Variable, name: str, slot: tf.Variable
) -> None:
    """Makes `slot` what `optimizer.get_slot(primary, name)` gives."""
    optimizer._slot_dict(name)[_var_key(primary)] = slot


def register_counter(optimizer: tf.train.Optimizer, name: str, variable: tf.Variable) -> None:
    """Puts `variable` among `optimizer.variables()`."""
    optimizer._non_slot_dict[name, variable.graph] = variable


def counter_of(optimizer: tf.train.Optimizer, name: str, graph: tf.Graph) -> tf.Variable | None:
    return optimizer._non_slot_dict.get((name, graph))

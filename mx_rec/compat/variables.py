"""Ref variables, which a kernel can update in place. A write to a resource variable is lost."""

from __future__ import annotations

from typing import Sequence

from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.python.training.optimizer import _var_key

from mx_rec.compat import tf
from mx_rec.compat.walks import before, reach

try:
    from tensorflow.python.ops.ref_variable import RefVariable
except ImportError:
    from tensorflow.python.ops.variables import RefVariable

_VARIABLES = ("VariableV2", "VarHandleOp")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")


class StandIn(RefVariable):
    """A variable that lasts for one run, and that an optimizer updates in the place of `original`."""

    original: tf.Variable
    _peers: Sequence[StandIn]

    @classmethod
    def for_each(
        cls, originals: Sequence[tf.Variable], values: Sequence[tf.Tensor]
    ) -> list[StandIn]:
        """They start with these matrices, of any number of rows."""
        made: list[StandIn] = []
        for original, value in zip(originals, values):
            shape = [0, value.shape.as_list()[1]]
            temporary = tf.raw_ops.TemporaryVariable(shape=shape, dtype=value.dtype)
            filled = tf.raw_ops.Assign(ref=temporary, value=value, validate_shape=False)
            definition = VariableDef(
                variable_name=filled.name,
                initializer_name=filled.op.name,
                snapshot_name=tf.identity(filled).name,
            )
            made.append(cls(variable_def=definition))
            made[-1].original, made[-1]._peers = original, made
        return made

    @property
    def name(self) -> str:
        return self.original.name  # Optimizers choose by name, as for weight decay.

    def take(self) -> tf.Tensor:
        """Its last value. Nothing may use it after this op."""
        temporary = self.op.inputs[0].op
        return tf.raw_ops.DestroyTemporaryVariable(ref=self._ref(), var_name=temporary.name)


def beside(weights: tf.Variable, slot: tf.Variable | None) -> tf.Variable | None:
    """What to update for `slot`: itself, or its stand-in if `weights` is one."""
    peers = weights._peers if isinstance(weights, StandIn) else ()
    return next((peer for peer in peers if peer.original is slot), slot)


def buffer_of(variable: RefVariable) -> tf.Tensor:
    """The tensor through which an op that is being built reaches the variable's memory."""
    # A function cannot capture a ref, but it is handed the same memory.
    return variable._ref() if tf.get_default_graph() is variable.graph else variable.value()


def holds_variable(op: tf.Operation) -> bool:
    """Whether `op` is a variable, or takes one itself and not its value."""
    return op.type in _VARIABLES or bool(_variables_taken(op))


def _variables_taken(op: tf.Operation) -> list[tf.Operation]:
    taken = []
    for dtype, tensor in zip(op._input_types, op.inputs):
        if dtype._is_ref_dtype or dtype == tf.resource:
            while tensor.op.inputs and tensor.op.inputs[0].dtype == tensor.dtype:
                tensor = tensor.op.inputs[0]
            taken.append(tensor.op)
    return [source for source in taken if source.type in _VARIABLES]


def readers_since(variable: RefVariable, start: tf.Operation) -> list[tuple[tf.Operation, int]]:
    """The ops built after `start` that take the variable's value, each with its input's index."""
    sources = (variable._ref(), variable.value())
    later = {op for source in sources for op in source.consumers() if op._id > start._id}
    return [
        (op, index)
        for op in sorted(later, key=lambda op: op._id)
        for index, (dtype, tensor) in enumerate(zip(op._input_types, op.inputs))
        if not dtype._is_ref_dtype and any(tensor is source for source in sources)
    ]


def written_between(first: tf.Operation, last: tf.Operation) -> list[tf.Operation]:
    """The variables that may be changed by `last`, or by its ancestors since `first`."""
    found = reach([last], lambda op: before(op) if op._id > first._id else ())
    seen = [op for op in found if op._id > first._id]
    written = {v for op in seen if op.type not in _READS for v in _variables_taken(op)}
    return sorted(written, key=lambda op: op._id)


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

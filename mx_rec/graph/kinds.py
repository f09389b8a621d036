"""Which ops may run ahead of the step, judged one at a time, and which cannot be parted."""

from __future__ import annotations

import functools
from typing import AbstractSet, Any, NamedTuple, Sequence

from mx_rec.compat import functions, graphs, tf, walks
from mx_rec.compat.graph_defs import functions_called

VOCABULARY = "HashTableV2"
NOT_NAMED = ", and no LookupSubgraphSlicerHook names that type"
OPAQUE = (tf.variant.as_datatype_enum, tf.resource.as_datatype_enum)

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp", "TemporaryVariable")
_CALLS = ("If", "While", "Case", "StatefulPartitionedCall")
# Marked as stateful, though their result depends on their inputs alone. A variable, or a table
# that can change, is stateful itself, and so holds back the ops that read it.
_READS = ("LookupTableFindV2", "LookupTableSizeV2", "ReadVariableOp", "ResourceGather")
_REPEATABLE = ("Assert", VOCABULARY, *_READS, *_CALLS)


class Kind(NamedTuple):
    stays_because: str | None = None
    has_effects: bool = False  # It moves only because a slicer hook named it.


_PURE = Kind()


class Kinds:
    """All that a `Walk` asks about an op. The graph tool answers the same from a file."""

    def __init__(self, graph: tf.Graph, named_types: AbstractSet[str]) -> None:
        self._graph = graph
        self._named_types = named_types
        self._types: dict[str, tuple[Kind, bool]] = {}
        self._functions: dict[str, Kind] = {}

    def of(self, op: tf.Operation) -> Kind:
        op_type = op.type
        if op_type in ("Switch", "Enter") and not any(
            map(graphs.has_context, [op, *op.outputs[0].consumers()])
        ):
            return Kind("is control flow that was imported, or built by hand")
        kind, calls = self._of_type(op_type)
        return self._of_node(op.node_def) if calls else kind

    def before(self, op: tf.Operation) -> list[tf.Operation]:
        return walks.before(op)

    def bound_to(self, op: tf.Operation) -> list[tf.Operation]:
        """The consumers of those outputs of `op` that cannot ride in a batch."""
        if graphs.is_guarded(op):
            consumers = [later for tensor in op.outputs for later in tensor.consumers()]
            return consumers + graphs.control_consumers(op)
        opaque = [tensor for tensor in op.outputs if tensor.dtype.as_datatype_enum in OPAQUE]
        if not opaque or op.type == VOCABULARY:
            return []
        return [later for tensor in opaque for later in tensor.consumers()]

    def _body(self, name: str) -> Sequence[tf.NodeDef] | None:
        return functions.body(self._graph, name)

    def _op_def(self, op_type: str) -> Any:
        return functions.op_def(self._graph, op_type)

    def _of_type(self, op_type: str) -> tuple[Kind, bool]:
        """Also gives whether it has an attribute that names a function."""
        if op_type not in self._types:
            if self._body(op_type) is not None:
                self._types[op_type] = self._of_function(op_type), False
            else:
                definition = self._op_def(op_type)
                calls = any(a.type in ("func", "list(func)") for a in definition.attr)
                self._types[op_type] = self._of_definition(definition), calls
        return self._types[op_type]

    def _of_definition(self, definition: Any) -> Kind:
        name = definition.name
        if name in _VARIABLES:
            return Kind("reads a variable")
        if name.startswith("Placeholder"):
            return Kind("is a placeholder")
        if name in _REPEATABLE or (name.startswith("TensorArray") and name.endswith("V3")):
            return _PURE
        if not definition.is_stateful and "PyFunc" not in name:
            return _PURE
        if name.startswith("MxRec"):
            return Kind("reads a table")
        resource = tf.resource.as_datatype_enum
        if any(output.is_ref or output.type == resource for output in definition.output_arg):
            return Kind(f"holds state that can change ({name})")
        if name in self._named_types:
            return Kind(has_effects=True)
        what = "calls Python" if "PyFunc" in name else "is random or stateful"
        return Kind(f"{what} ({name}){NOT_NAMED}")

    def _of_node(self, node: tf.NodeDef) -> Kind:
        kind, calls = self._of_type(node.op)
        called = functions_called(node) if calls else ()
        return functools.reduce(_both, map(self._of_function, called), kind)

    def _of_function(self, name: str) -> Kind:
        if name not in self._functions:
            self._functions[name] = kind = Kind("calls a function that cannot be inspected")
            nodes = self._body(name)
            if nodes is not None:
                kind = functools.reduce(_both, map(self._of_node, nodes), _PURE)
                if kind.stays_because and not kind.stays_because.startswith("calls a function"):
                    kind = Kind(f"calls a function with an op that {kind.stays_because}")
            self._functions[name] = kind
        return self._functions[name]


def _both(one: Kind, other: Kind) -> Kind:
    return Kind(one.stays_because or other.stays_because, one.has_effects or other.has_effects)

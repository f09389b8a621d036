"""Reading the nodes of a GraphDef or a FunctionDef, which name their inputs and functions in text."""

from __future__ import annotations

from typing import Any, Container

from mx_rec.compat import tf


def node_of(reference: str) -> str:
    """The node, or function argument, that an input names."""
    return reference.lstrip("^").partition(":")[0]


def functions_called(node: tf.NodeDef) -> list[str]:
    """Those that its attributes name."""
    named = (f for value in node.attr.values() for f in (value.func, *value.list.func))
    return [function.name for function in named if function.name]


def functions_used(node: tf.NodeDef, library: Container[str]) -> list[str]:
    """Those of `library` that it calls, through an attribute or as its op."""
    return [name for name in (node.op, *functions_called(node)) if name in library]


def library_of(graph_def: tf.GraphDef) -> dict[str, Any]:
    """Its FunctionDefs, by name."""
    return {function.signature.name: function for function in graph_def.library.function}

"""A GraphDef as nodes and typed edges, with the loops and branches that each node is in."""

from __future__ import annotations

import collections
import dataclasses
import functools
import heapq
from typing import Any, Collection, FrozenSet, Iterable, Mapping, Tuple, TypeVar

from mx_rec.compat import functions, tf
from mx_rec.compat.graph_defs import functions_used, library_of
from mx_rec.compat.walks import reach

CONTROL = -1
FETCH = "_Retval"
VARIABLES = ("VariableV2", "VarHandleOp")
SWITCHES = ("Switch", "RefSwitch")
MERGES = ("Merge", "RefMerge")
ENTERS = ("Enter", "RefEnter")
RESOURCE = tf.resource.as_datatype_enum
STRING = tf.string.as_datatype_enum
VARIANT = tf.variant.as_datatype_enum
NOT_NUMBERS = (RESOURCE, STRING, VARIANT)

_EXITS = ("Exit", "RefExit")
_BACK_EDGES = ("NextIteration", "RefNextIteration")
_T = TypeVar("_T")
_REF = 100  # What a ref adds to the number of its type.

# The outputs of v1 Switch ops that must be taken: each one's predicate, and which output.
Branches = FrozenSet[Tuple[Tuple[str, int], int]]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    definition: tf.NodeDef
    name: str
    op: str
    is_stateful: bool
    input_types: list[int]
    output_types: list[int]
    inputs: list[Edge] = dataclasses.field(default_factory=list)
    outputs: list[Edge] = dataclasses.field(default_factory=list)
    loops: tuple[str, ...] = ()
    branches: Branches = frozenset()

    def text(self, name: str) -> bytes:
        return self.definition.attr[name].s if name in self.definition.attr else b""


@dataclasses.dataclass(eq=False, repr=False)
class Edge:
    source: Node
    port: int
    target: Node
    index: int

    @property
    def is_control(self) -> bool:
        return self.port == CONTROL

    @property
    def is_back_edge(self) -> bool:
        return self.source.op in _BACK_EDGES

    @property
    def name(self) -> str:
        return self.source.name if self.is_control else f"{self.source.name}:{self.port}"

    @property
    def dtype(self) -> int:
        """As the enum, with no ref. 0 for a control edge."""
        return 0 if self.is_control else self.source.output_types[self.port] % _REF

    @property
    def gives_ref(self) -> bool:
        return not self.is_control and self.source.output_types[self.port] > _REF

    @property
    def takes_ref(self) -> bool:
        return not self.is_control and self.target.input_types[self.index] > _REF

    @property
    def is_by_reference(self) -> bool:
        return self.takes_ref or self.dtype == RESOURCE

    @property
    def loops(self) -> tuple[str, ...]:
        return self.source.loops[:-1] if self.source.op in _EXITS else self.source.loops

    @property
    def branches(self) -> Branches:
        """The edge is dead unless all these are taken."""
        if self.source.op not in SWITCHES or self.is_control:
            return self.source.branches
        predicate = self.source.inputs[1]
        while predicate.source.op == "Identity":
            predicate = predicate.source.inputs[0]
        if predicate.source.op == "LoopCond":
            return self.source.branches
        return self.source.branches | {((predicate.source.name, predicate.port), self.port)}


def has_flag(definition: tf.NodeDef, name: str) -> bool:
    return name in definition.attr and definition.attr[name].b


def split(tensor: str) -> tuple[str, int]:
    """An input of a NodeDef, as a node's name and a port."""
    if tensor.startswith("^"):
        return tensor[1:], CONTROL
    name, _, port = tensor.partition(":")
    return name, int(port or 0)


def called_from(definitions: Iterable[tf.NodeDef], library: Mapping[str, Any]) -> list[Any]:
    """The FunctionDefs that these nodes reach."""

    def used(body: Iterable[tf.NodeDef]) -> list[str]:
        return [name for definition in body for name in functions_used(definition, library)]

    found = reach(used(definitions) if library else (), lambda name: used(library[name].node_def))
    return [library[name] for name in found]


@functools.lru_cache(maxsize=None)
def op_def(op: str) -> Any:
    """Of a registered op, be it TensorFlow's own or from a library."""
    return functions.op_def(tf.Graph(), op)


def signature_of(op: str, library: Mapping[str, Any]) -> Any:
    return library[op].signature if op in library else op_def(op)


def types_of(arguments: Iterable[Any], definition: tf.NodeDef, signature: Any) -> list[int]:
    def value(name: str) -> Any:
        if name in definition.attr:
            return definition.attr[name]
        return next(each.default_value for each in signature.attr if each.name == name)

    types: list[int] = []
    for argument in arguments:
        if argument.type_list_attr:
            listed = list(value(argument.type_list_attr).list.type)
        else:
            listed = [value(argument.type_attr).type if argument.type_attr else argument.type]
            listed *= value(argument.number_attr).i if argument.number_attr else 1
        types += [dtype + _REF for dtype in listed] if argument.is_ref else listed
    return types


def parse(graph_def: tf.GraphDef) -> list[Node]:
    """The nodes in the order in which TensorFlow numbers them, each after its inputs."""
    library = library_of(graph_def)
    nodes = {each.name: _node(each, library) for each in graph_def.node}
    for node in nodes.values():
        for index, tensor in enumerate(node.definition.input):
            name, port = split(tensor)
            node.inputs.append(Edge(nodes[name], port, node, index))
            nodes[name].outputs.append(node.inputs[-1])
    ordered = in_order(
        {node: [e.source for e in node.inputs if not e.is_back_edge] for node in nodes.values()}
    )
    if len(ordered) < len(nodes):
        raise invalid(f"{len(nodes) - len(ordered)} nodes in a cycle")
    for node in ordered:
        _locate(node)
    return ordered


def _node(definition: tf.NodeDef, library: Mapping[str, Any]) -> Node:
    signature = signature_of(definition.op, library)
    return Node(
        definition,
        definition.name,
        definition.op,
        signature.is_stateful,
        types_of(signature.input_arg, definition, signature),
        types_of(signature.output_arg, definition, signature),
    )


def in_order(waits: Mapping[_T, Collection[_T]]) -> list[_T]:
    """Each after those that it waits for, and else as listed. What a cycle holds up is left out."""
    items = list(waits)
    left = [len(waits[item]) for item in items]
    followers = collections.defaultdict(list)
    for place, item in enumerate(items):
        for earlier in waits[item]:
            followers[earlier].append(place)
    ready = [place for place, count in enumerate(left) if not count]
    ordered = []
    while ready:
        ordered.append(items[heapq.heappop(ready)])
        for place in followers[ordered[-1]]:
            left[place] -= 1
            if not left[place]:
                heapq.heappush(ready, place)
    return ordered


def _locate(node: Node) -> None:
    inputs = [edge for edge in node.inputs if not edge.is_back_edge]
    if not inputs:
        return
    node.loops = inputs[0].loops
    if node.op in ENTERS:
        node.loops += (node.text("frame_name").decode(),)
    if node.op in MERGES:
        node.branches = frozenset.intersection(*(e.branches for e in inputs if not e.is_control))
    else:
        node.branches = frozenset.union(*(edge.branches for edge in inputs))


def invalid(message: str) -> Exception:
    return tf.errors.InvalidArgumentError(None, None, message)

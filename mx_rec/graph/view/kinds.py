"""Lets the rewrite's own walk run over a file's ops, joined as they were before their edges moved."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

from mx_rec.compat import functions, tf
from mx_rec.compat.walks import reach
from mx_rec.graph.kinds import NOT_NAMED, OPAQUE, VOCABULARY, Kind, Kinds
from mx_rec.graph.view.cuts import Cut
from mx_rec.graph.view.nodes import Graph, Node, feeders, tag_of
from mx_rec.graph.walk import Walk


class NodeKinds(Kinds):
    def __init__(self, graph: Graph, cuts: Sequence[Cut]) -> None:
        super().__init__(tf.Graph(), frozenset())
        self._library = graph.functions
        self._in_cuts = {node for cut in cuts for node in cut.originals.values()}
        origins = {read: nodes for cut in cuts for read, nodes in cut.origins.items()}
        self._before = {
            node: [old for read in node.inputs for old in origins.get(read, [read.node])]
            for node in graph.nodes
        }
        self._after: dict[Node, list[Node]] = defaultdict(list)
        for node, earlier in self._before.items():
            for other in earlier:
                self._after[other].append(node)

        def within(node: Node) -> list[Node]:
            return [later for later in self._after[node] if not _leaves_control_flow(later)]

        self._guarded = reach((n for n in graph.nodes if n.type in ("Switch", "Enter")), within)

    def of(self, op: Node) -> Kind:
        reason = self._of_node(op.definition).stays_because
        if op in self._in_cuts:
            return Kind(has_effects=bool(reason))
        # A graph does not say which types a slicer hook named.
        return Kind(reason and reason.replace(NOT_NAMED, ""))

    def before(self, op: Node) -> list[Node]:
        return self._before[op]

    def bound_to(self, op: Node) -> list[Node]:
        outputs = [] if op.type == VOCABULARY else self._op_def(op.type).output_arg
        is_bound = op in self._guarded or any(output.type in OPAQUE for output in outputs[:1])
        return self._after[op] if is_bound else []

    def moved_by(self, cut: Cut) -> list[Node]:
        """The cut's other ops are copies: they give the same in every step."""
        ops = list(cut.originals.values())
        walk = Walk(ops, [cut.get_next], {}, self)
        # Keys that no batch feeds are in a cut only if a slicer hook moved them.
        keys = [node for node in ops if tag_of(node).get("role") == "keys"]
        varying = {*walk.reader, *walk.after([*walk.with_effects, *keys])}
        return [node for node in ops if node in varying]

    def _body(self, name: str) -> Sequence[tf.NodeDef] | None:
        return self._library[name].node_def if name in self._library else None

    def _op_def(self, op_type: str) -> Any:
        # An op that this TensorFlow does not know counts as pure.
        is_known = op_type.isalnum() and functions.is_op_type(self._graph, op_type)
        return super()._op_def(op_type if is_known else "NoOp")


def _leaves_control_flow(node: Node) -> bool:
    is_in_loop = any(source.type == "NextIteration" for source in feeders(node))
    return node.type == "Exit" or (node.type == "Merge" and not is_in_loop)

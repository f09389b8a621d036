"""Sorts a graph's ops into the stages of a step, which the page groups and colours them by."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable

from mx_rec.graph.report import Report
from mx_rec.graph.view import nodes, pipelines
from mx_rec.graph.view.inference import mark_of
from mx_rec.graph.view.nodes import Graph, Node


@dataclass(frozen=True)
class Stage:
    id: str
    label: str
    help: str
    # How far it is unfolded at first: with the whole graph in view, and with one lookup.
    boxes_shown: tuple[int, int] = (0, 0)
    is_hidden: bool = False


INPUT = Stage("input", "Input", "Datasets, iterators and placeholders.")
MOVED = Stage(
    "moved", "In the dataset", "Key ops that now run in tf.data, ahead of the step.", (9, 14)
)
QUEUE = Stage("queue", "New iterator", "The map, prefetch and iterator that the rewrite added.")
STAYED = Stage("stayed", "Stays in the step", "Key ops that did not move.", (6, 12))
SWAP = Stage("swap", "Table and swap", "The table, and the ops that find its rows.", (3, 8))
LOOKUP = Stage("lookup", "Lookup", "From the unique rows to the lookup's result.", (4, 8))
MODEL = Stage("model", "Model", "The rest of the forward pass.", (8, 4))
GRADIENT = Stage("gradient", "Gradients", "The backward pass.")
UPDATE = Stage("update", "Update", "Optimizers, with their slots.")
SETUP = Stage("setup", "Set-up", "Ops that no batch reaches: initializers, savers.", is_hidden=True)
UNUSED = Stage("unused", "Bypassed", "Ops that the step ran before the rewrite.", is_hidden=True)
# In the order of a step.
STAGES = (INPUT, MOVED, QUEUE, STAYED, SWAP, LOOKUP, MODEL, GRADIENT, UPDATE, SETUP, UNUSED)

_IS_GRADIENT = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/").search
_IS_UPDATE = re.compile(r"^(Resource)?(Sparse)?Apply|^MxRecUpdate$").search
_SWAP_TYPES = frozenset({"MxRecTable", "MxRecPrepare", "MxRecFetch", "MxRecRead", "MxRecRefuse"})


def assign(graph: Graph, report: Report, is_rewritten: bool) -> dict[Node, Stage]:
    """Each op's stage. It also adds to `graph` what `pipelines` draws out."""
    stages: dict[Node, Stage] = {}

    def put(stage: Stage, members: Iterable[Node]) -> None:
        for node in members:
            stages.setdefault(node, stage)

    def named(names: Iterable[str | None]) -> list[Node]:
        return [graph.named[name] for name in names if name in graph.named]

    moved = named(name for pipeline in report.pipelines for name in pipeline.moved)
    if is_rewritten:
        unused = [*moved, *pipelines.bypassed(graph, report)]
        moved, queue = pipelines.unfold_cuts(graph)
        put(QUEUE, [*queue, *named(pipeline.new_get_next for pipeline in report.pipelines)])
        put(UNUSED, unused)
    put(MOVED, moved)
    pipelines.add_implied_edges(graph, report)

    put(INPUT, (n for n in graph.nodes if n.type in nodes.SOURCE_TYPES or pipelines.is_input_op(n)))
    put(STAYED, named(stay.op for lookup in report.lookups for stay in lookup.stayed))
    put(SWAP, named(name for lookup in report.lookups for name in lookup.swap_ops))
    put(SWAP, (n for n in graph.nodes if n.type in _SWAP_TYPES))
    _put_live(graph, report, stages)
    tables = [node for node in graph.nodes if mark_of(node).get("role") == "plane"]
    put(
        SWAP,
        nodes.walk(tables, lambda n: [c for c in n.consumers if _passes_on(c) and c not in stages]),
    )
    # An op that no batch reaches, such as a variable or a constant, goes with its earliest user.
    for stage in (*STAGES[: STAGES.index(SETUP)], UNUSED):
        members = [node for node, own in stages.items() if own is stage]
        put(
            stage,
            nodes.walk(members, lambda n: [p for p in nodes.predecessors(n) if p not in stages]),
        )
    put(SETUP if stages else MODEL, graph.nodes)
    return stages


def _passes_on(node: Node) -> bool:
    return node.type in ("Identity", "IdentityN")


def _put_live(graph: Graph, report: Report, stages: dict[Node, Stage]) -> None:
    """Gives a stage to the ops that depend on a batch or on a lookup."""
    outputs = {lookup.output for lookup in report.lookups}
    scopes = {lookup.name for lookup in report.lookups}
    scopes |= {name.rpartition("/")[0] for name in outputs} - {""}
    starts = nodes.SOURCE_TYPES | {"MxRecRefuse"}
    sources = [
        node
        for node in graph.nodes
        if (node.type in starts and stages[node] is not UNUSED) or node.name in outputs
    ]
    live = nodes.walk(sources, lambda n: [c for c in n.consumers if stages.get(c) is not UNUSED])
    backward = [node for node in live if _IS_GRADIENT(node.name) or _IS_UPDATE(node.type)]
    later = nodes.walk(backward, nodes.consumers)
    for node in live:
        if _IS_GRADIENT(node.name):
            stages.setdefault(node, GRADIENT)
        elif node in later:
            stages.setdefault(node, UPDATE)
        elif node.name.rpartition("/")[0] in scopes:
            stages.setdefault(node, LOOKUP)
        else:
            stages.setdefault(node, MODEL)

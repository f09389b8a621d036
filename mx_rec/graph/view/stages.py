"""Sorts a graph's ops into the stages of a step, which the page groups and colours them by."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable, Mapping

from mx_rec.compat.walks import reach
from mx_rec.graph.report import Report
from mx_rec.graph.view.channels import PLANNER, Channel
from mx_rec.graph.view.nodes import Graph, Node, feeders, is_input_op, scope_of, tag_of
from mx_rec.graph.view.pipelines import Unfolded
from mx_rec.v1.inputs.iterators import GET_NEXT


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
CHANNELS = Stage(
    "channels", "Channels", "The planner, and the queues between it and a staged step.", (10, 10)
)
SWAP = Stage("swap", "Table and swap", "The table, and the ops that find its rows.", (4, 8))
LOOKUP = Stage("lookup", "Lookup", "From the unique rows to the lookup's result.", (4, 8))
MODEL = Stage("model", "Model", "The rest of the forward pass.", (6, 4))
GRADIENT = Stage("gradient", "Gradients", "The backward pass.")
UPDATE = Stage("update", "Update", "Optimizers, with their slots.")
SETUP = Stage("setup", "Set-up", "Ops that no batch reaches: initializers, savers.", is_hidden=True)
UNUSED = Stage("unused", "Bypassed", "Ops that the step ran before the rewrite.", is_hidden=True)
# In the order of a step.
STAGES = (
    INPUT,
    MOVED,
    QUEUE,
    STAYED,
    CHANNELS,
    SWAP,
    LOOKUP,
    MODEL,
    GRADIENT,
    UPDATE,
    SETUP,
    UNUSED,
)

_IS_GRADIENT = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/").search
_IS_OURS = re.compile(r"(^|/)mx_rec/").search
_IS_UPDATE = re.compile(r"^(Resource)?(Sparse)?Apply|^MxRecUpdate$").search
_SOURCE_TYPES = frozenset({*GET_NEXT, "Placeholder", "PlaceholderV2"})
_SWAP_TYPES = frozenset(
    [
        "MxRecTable",
        "MxRecBatch",
        "MxRecPrepare",
        "MxRecFetch",
        "MxRecFetchInPlace",
        "MxRecMirrorFetch",
        "MxRecRead",
        "MxRecRefuse",
    ]
)


def assign(
    graph: Graph, report: Report, unfolded: Unfolded, channels: Mapping[Node, Channel]
) -> dict[Node, Stage]:
    """Each op's stage."""
    sorter = _Sorter(graph, report)
    sorter.put_inputs(unfolded)
    sorter.put_channels(channels)
    sorter.put_keys_and_tables()
    sorter.put_live()
    sorter.put_rest()
    return sorter.stages


class _Sorter:
    """An op keeps the first stage that it is given."""

    def __init__(self, graph: Graph, report: Report) -> None:
        self._graph, self._report = graph, report
        self.stages: dict[Node, Stage] = {}
        self._outputs = self._named(lookup.output for lookup in report.lookups)
        self._scopes = {lookup.name for lookup in report.lookups}
        self._scopes |= {scope_of(node) for node in self._outputs} - {""}
        self._roles = {node: tag_of(node).get("role") for node in graph.nodes}

    def _put(self, stage: Stage, members: Iterable[Node]) -> None:
        for node in members:
            self.stages.setdefault(node, stage)

    def _named(self, names: Iterable[str | None]) -> list[Node]:
        return [self._graph.named[name] for name in names if name in self._graph.named]

    def _tagged(self, *roles: str) -> list[Node]:
        return [node for node, role in self._roles.items() if role in roles]

    def _is_in_lookup(self, node: Node) -> bool:
        return scope_of(node) in self._scopes

    def put_inputs(self, unfolded: Unfolded) -> None:
        graph = self._graph
        self._put(UNUSED, unfolded.unused)
        self._put(QUEUE, unfolded.queue)
        self._put(MOVED, [*unfolded.moved, *unfolded.copies])
        # In the graph from before the rewrite, these are still where they were.
        self._put(
            MOVED, self._named(name for each in self._report.pipelines for name in each.moved)
        )
        self._put(INPUT, (node for node in graph.nodes if node.type in _SOURCE_TYPES))
        self._put(INPUT, filter(is_input_op, graph.nodes))

    def put_channels(self, channels: Mapping[Node, Channel]) -> None:
        planners = [node for node in self._graph.nodes if node.type == PLANNER]
        self._put(CHANNELS, [*channels, *planners])

    def put_keys_and_tables(self) -> None:
        def passing_on(node: Node) -> list[Node]:
            found = (other for other in node.consumers if other.type in ("Identity", "IdentityN"))
            return [n for n in found if not (self._is_in_lookup(n) or _IS_GRADIENT(n.name))]

        def within_lookup(node: Node) -> list[Node]:
            return [
                n for n in node.consumers if self._is_in_lookup(n) and self._roles.get(n) != "keys"
            ]

        # These first, since a lookup whose result is another's key is also among those that stayed.
        lookups = self._report.lookups
        self._put(SWAP, self._named(name for lookup in lookups for name in lookup.swap_ops))
        self._put(SWAP, (node for node in self._graph.nodes if node.type in _SWAP_TYPES))
        self._put(SWAP, reach(self._tagged("plane"), passing_on))
        self._put(LOOKUP, reach(self._tagged("positions", "rows", "found"), within_lookup))
        self._put(STAYED, self._named(stay.op for lookup in lookups for stay in lookup.stayed))

    def put_live(self) -> None:
        """The ops that depend on a batch or on a lookup."""
        sources = [node for node in self._graph.nodes if node.type in _SOURCE_TYPES]
        # Until a training lookup is bound, all its deferred tensors read one op, which fails.
        deferred = [
            node
            for inverse_indices in self._tagged("positions")
            for source in feeders(inverse_indices)
            if source.type == "MxRecRefuse"
            for node in source.consumers
        ]
        live = reach(
            [*sources, *deferred, *self._outputs],
            lambda node: [] if self.stages.get(node) is UNUSED else node.consumers,
        )
        gradients = [node for node in live if _IS_GRADIENT(node.name)]
        updates = [node for node in live if _IS_UPDATE(node.type)]
        self._put(GRADIENT, gradients)
        self._put(UPDATE, reach([*gradients, *updates], lambda node: node.consumers))
        self._put(LOOKUP, filter(self._is_in_lookup, live))
        if CHANNELS in self.stages.values():  # A staged swap is made of stock ops.
            self._put(SWAP, (node for node in live if _IS_OURS(node.name)))
        self._put(MODEL, live)

    def put_rest(self) -> None:
        """An op that no batch reaches, such as a variable, goes with its earliest user."""
        stages = self.stages
        earliest = [stage for stage in STAGES[: STAGES.index(SETUP)] if stage is not CHANNELS]
        for stage in (*earliest, UNUSED):
            members = [node for node, own in stages.items() if own is stage]
            self._put(stage, reach(members, lambda n: [s for s, _ in n.inputs if s not in stages]))
        self._put(SETUP if stages else MODEL, self._graph.nodes)

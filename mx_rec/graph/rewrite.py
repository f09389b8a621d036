"""One rewrite of one graph: its passes, in order. See docs/rewrite.md."""

from __future__ import annotations

import contextlib
import gc
import weakref
from typing import Iterator

from mx_rec.compat import graphs, tf
from mx_rec.graph import passes
from mx_rec.graph.dumps import Dump
from mx_rec.graph.hoisting import Hoist
from mx_rec.graph.passes import Context, Pass
from mx_rec.graph.report import Report
from mx_rec.graph.startup import Start
from mx_rec.log import logger
from mx_rec.v1 import graph_model
from mx_rec.v1.inputs import caps
from mx_rec.v1.lookups import lowering


class Lower(Pass):
    """Gives each group of lookups its deduplication and its swap."""

    def __init__(self, context: Context) -> None:
        existing = set(context.graph.get_operations())
        self._plan = context.lowered = lowering.plan(context.graph)
        context.added = set(context.graph.get_operations()) - existing

    def __str__(self) -> str:
        return f"bind {[lookup.name for group in self._plan.groups for lookup in group.lookups]}"

    def apply(self) -> None:
        self._plan.apply()


class Cap(Pass):
    """Ends the iterators after `max_steps` or `eval_steps` batches."""

    def __init__(self, context: Context) -> None:
        self._plan = context.capped = caps.plan(context.lowered.groups)

    def __str__(self) -> str:
        return f"cap {[(op.name, steps) for op, steps in self._plan.steps.items()]}"

    def apply(self) -> None:
        self._plan.apply()


PASSES: list[type[Pass]] = [Lower, Cap, Hoist, Start]

# The latest report on each graph. It holds names only, so it does not keep its graph alive.
reports: weakref.WeakKeyDictionary[tf.Graph, Report] = weakref.WeakKeyDictionary()


def rewrite(graph: tf.Graph, dump_graph: bool, moves: bool) -> Report:
    """Without `moves` it only lowers the lookups, and applies the step caps."""
    model = graph_model.of(graph)
    dump_graph = dump_graph or model.inputs.request.wants_dump
    groups = [group for group in model.groups if group.lookups]
    if all(group.is_lowered for group in groups):
        if not groups:
            logger.warning("This graph has no sparse_lookup, so there is nothing to rewrite.")
        elif dump_graph:
            logger.warning("This graph is already rewritten, so there is nothing to dump.")
        return reports.get(graph, Report())
    context = Context(graph, moves, Dump(graph) if dump_graph else None)
    with graphs.top_level(graph), tf.device(None), graph.colocate_with(None, ignore_existing=True):
        with tf.name_scope("mx_rec/"), _without_collection():
            passes.run(PASSES, context)
    reports[graph] = context.report
    logger.info("%s", context.report)
    if context.dump is not None:
        context.dump.finish(context.report)
    return context.report


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The walks make many lists and no garbage, and each full collection scans the whole graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""One rewrite of one graph: its passes, in order. See docs/rewrite.md."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import weakref
from typing import Iterator

from mx_rec.compat import graphs, tf
from mx_rec.config.conversion import ConversionReport
from mx_rec.graph import passes
from mx_rec.graph.dumps import Dump
from mx_rec.graph.hoisting import held, hoist
from mx_rec.graph.passes import Context, Pass, Plan
from mx_rec.graph.report import Report
from mx_rec.graph.startup import start
from mx_rec.log import logger
from mx_rec.v1.inputs import caps
from mx_rec.v1.lookups import lowering, orphans, staging
from mx_rec.v1.model import graph_model


def lower(context: Context) -> Plan:
    """Gives each group of lookups its deduplication and its swap."""
    model = graph_model.of(context.graph)
    if context.moves and model.inputs.request.adopts_orphans:
        orphans.adopt(model)
    existing = set(context.graph.get_operations())
    plan = context.lowered = lowering.plan(context.graph, held if context.moves else None)
    context.added = set(context.graph.get_operations()) - existing
    names = [lookup.name for group in plan.groups for lookup in group.lookups]
    return Plan(f"bind {names}", plan.apply)


def cap(context: Context) -> Plan:
    """Ends the iterators after `max_steps` or `eval_steps` batches."""
    plan = context.capped = caps.plan(context.lowered.groups)
    return Plan(f"cap {[(op.name, steps) for op, steps in plan.steps.items()]}", plan.apply)


def offload(context: Context) -> Plan:
    """Gives a card the rest of a step whose swaps are staged."""
    return Plan("offload", functools.partial(staging.offload, graph_model.of(context.graph)))


PASSES: list[Pass] = [lower, cap, hoist, start, offload]

# The latest report on each graph. It holds names only, so it does not keep its graph alive.
reports: weakref.WeakKeyDictionary[tf.Graph, Report] = weakref.WeakKeyDictionary()
# What `graph.converting` has made of each graph's variables, before its rewrite.
conversions: weakref.WeakKeyDictionary[tf.Graph, ConversionReport] = weakref.WeakKeyDictionary()


def rewrite(graph: tf.Graph, dump_graph: bool, moves: bool) -> Report:
    """Without `moves` it only lowers the lookups, and applies the step caps."""
    model = graph_model.of(graph)
    dump_graph = dump_graph or model.inputs.request.wants_dump
    groups = [group for group in model.groups if group.lookups]
    has_news = graph in conversions and graph not in reports
    if all(group.is_lowered for group in groups) and not has_news:
        if not groups and graph not in conversions:
            logger.warning("This graph has no sparse_lookup, so there is nothing to rewrite.")
        elif dump_graph:
            logger.warning("This graph is already rewritten, so there is nothing to dump.")
        return reports.get(graph, Report())
    context = Context(graph, moves, Dump(graph) if dump_graph else None)
    with graphs.top_level(graph), tf.device(None), graph.colocate_with(None, ignore_existing=True):
        with tf.name_scope("mx_rec/"), _without_collection():
            passes.run(PASSES, context)
    logger.info("%s", context.report)
    if graph in conversions:
        context.report = dataclasses.replace(context.report, variables=conversions[graph].variables)
    reports[graph] = context.report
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

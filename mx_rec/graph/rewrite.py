"""One rewrite of one graph: walk, plan, build, and only then move the edges."""

from __future__ import annotations

import contextlib
import gc
import weakref
from typing import Iterator

from mx_rec.compat import graphs, tf
from mx_rec.embedding import route
from mx_rec.graph import cuts, describe, inputs, rewire, startup
from mx_rec.graph.dumps import Dump
from mx_rec.graph.kinds import Kinds
from mx_rec.graph.pipeline import Pipeline
from mx_rec.graph.report import Edge, PipelineReport, Report
from mx_rec.graph.walk import Op, Walk
from mx_rec.log import logger
from mx_rec.v1 import graph_model
from mx_rec.v1.inputs import caps, iterators
from mx_rec.v1.lookups import lowering

# The latest report on each graph. It holds names only, so it does not keep its graph alive.
reports: weakref.WeakKeyDictionary[tf.Graph, Report] = weakref.WeakKeyDictionary()


def rewrite(graph: tf.Graph, dump_graph: bool, moves: bool) -> Report:
    """Without `moves` it only lowers the lookups, and applies the step caps."""
    request = graph_model.of(graph).inputs.request
    old_graph = graph.as_graph_def() if dump_graph or request.wants_dump else None
    existing = set(graph.get_operations())
    plan = lowering.plan(graph)
    if not plan.groups:
        if not any(group.lookups for group in graph_model.of(graph).groups):
            logger.warning("This graph has no sparse_lookup, so there is nothing to rewrite.")
        elif old_graph is not None:
            logger.warning("This graph is already rewritten, so there is nothing to dump.")
        return reports.get(graph, Report())
    dump = None if old_graph is None else Dump(graph, old_graph)
    with _building(graph), _without_collection():
        report = reports[graph] = _Rewrite(graph, plan, existing, moves).run(dump)
    logger.info("%s", report)
    if dump is not None:
        dump.finish(report)
    return report


@contextlib.contextmanager
def _building(graph: tf.Graph) -> Iterator[None]:
    with graphs.top_level(graph), tf.device(None), graph.colocate_with(None, ignore_existing=True):
        with tf.name_scope("mx_rec/"):
            yield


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


class _Rewrite:
    def __init__(self, graph: tf.Graph, plan: lowering.Plan, old: set[Op], moves: bool) -> None:
        self._graph, self._plan, self._moves = graph, plan, moves
        self._state = graph_model.of(graph).inputs
        self._on_host = route.of(graph_model.of(graph)).backend.host_scope
        self._added = set(graph.get_operations()) - old
        self._modes = caps.readers_of(plan.groups)
        self._inputs: dict[Op, inputs.Input] = {}
        self._left: dict[Op, str] = {}
        self._initializers: dict[Op, dict[Op, Op]] = {}
        known = iterators.Iterators(graph)
        for get_next in self._modes:
            is_done = get_next in self._state.rewritten
            behind = [] if is_done else known.behind(get_next)
            self._initializers[get_next] = startup.sole_initializers(behind)
            if is_done or not moves:
                found: inputs.Input | str = (
                    "an earlier call rewrote it" if is_done else "modify_graph is False"
                )
            else:
                found = inputs.examine(get_next, known)
            if isinstance(found, str):
                self._left[get_next] = found
            else:
                self._inputs[get_next] = found

    def run(self, dump: Dump | None) -> Report:
        walk, planned = self._analyse()
        step_caps = caps.apply(self._plan.groups)
        pipelines = self._build(planned)
        moved = {op for pipeline in pipelines.values() for op in pipeline.cut.moved}
        lookups = describe.Describer(self._plan, self._added, walk, moved).lookups()
        if dump is not None:
            dump.write_cuts(list(pipelines.values()))

        self._plan.apply()
        with self._on_host():
            rewired = {get_next: self._switch(get_next, pipelines) for get_next in self._modes}
            if self._moves:
                startup.publish(self._graph, self._modes, self._initializers)

        reports = []
        for get_next, changed in rewired.items():
            made = pipelines.get(get_next)
            reports.append(
                PipelineReport(
                    get_next=get_next.name,
                    new_get_next=made.get_next.name if made else None,
                    left_because=self._left.get(get_next),
                    moved=describe.names(made.cut.moved if made else ()),
                    copied=describe.names(made.cut.copied if made else ()),
                    rewired=tuple(changed),
                    step_cap=step_caps.get(get_next),
                    dump=dump.cut_files.get(get_next.name) if dump else None,
                )
            )
        return Report(lookups, tuple(reports))

    def _analyse(self) -> tuple[Walk, dict[Op, cuts.Cut]]:
        groups, types = self._plan.groups, self._state.request.op_types
        targets = [t for group in groups if group.prepared for t in group.prepared.tensors]
        keys = [lookup.keys.op for group in groups for lookup in group.lookups]
        named = [op for op in self._graph.get_operations() if op.type in types] if types else []
        ends = dict.fromkeys([*self._left, *self._state.rewritten], describe.NOT_REWRITTEN)
        for group in graph_model.of(self._graph).groups:
            for lookup in group.lookups:
                fetched = lookup.fetched
                for anchor in (lookup.inverse_indices, fetched.values, fetched.found, fetched.rows):
                    if anchor is not None:
                        ends[anchor.op] = describe.ANOTHER_LOOKUP
        starts = [*(tensor.op for tensor in targets), *keys, *named]
        walk = Walk(starts, self._inputs, ends, Kinds(self._graph, types))
        return walk, cuts.plan(walk, targets, named, self._orphans(walk))

    def _orphans(self, walk: Walk) -> dict[Op, Op]:
        """The last ops of keys that nothing feeds, each with the first iterator of the keys' mode."""
        adopted: dict[Op, Op] = {}
        for group in self._plan.groups if self._state.request.adopts_orphans else ():
            homes = [op for op in self._inputs if group.is_train in self._modes[op]]
            if group.prepared and homes and not any(op in self._modes for op in group.sources):
                ops = [tensor.op for tensor in group.prepared.tensors]
                if not any(op in walk.cause or op in walk.reader for op in ops):
                    ops += [lookup.keys.op for lookup in group.lookups]
                    adopted.update(dict.fromkeys(ops, homes[0]))
        return adopted

    def _build(self, planned: dict[Op, cuts.Cut]) -> dict[Op, Pipeline]:
        pipelines = {}
        for get_next, source in self._inputs.items():
            if get_next not in planned:
                self._left[get_next] = "nothing between it and its lookups can move"
                continue
            try:
                with tf.name_scope("pipeline"), self._on_host():
                    pipelines[get_next] = Pipeline(source, planned[get_next])
            except (ValueError, TypeError, tf.errors.OpError) as error:
                logger.warning(
                    "The pipeline of '%s' failed to build.", get_next.name, exc_info=True
                )
                self._left[get_next] = f"TensorFlow could not build its pipeline ({error})"
        return pipelines

    def _switch(self, get_next: Op, pipelines: dict[Op, Pipeline]) -> list[Edge]:
        pipeline = pipelines.get(get_next)
        if self._moves and get_next.type != "IteratorGetNextAsOptional":
            batch = pipeline.batch if pipeline else get_next.outputs
            startup.publish_batch(self._modes[get_next], get_next, batch)
        if pipeline is None:
            return []
        self._state.rewritten.update([get_next, pipeline.get_next, pipeline.done])
        self._state.rewritten.update(t.op for t in [*pipeline.batch, *pipeline.exports])
        return rewire.apply(pipeline)

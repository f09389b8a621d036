"""The pass that moves the work on keys into tf.data: it walks, cuts, builds, and then rewires."""

from __future__ import annotations

from typing import Sequence

from mx_rec.compat import tf
from mx_rec.graph import cuts, describe, inputs, rewire
from mx_rec.graph.kinds import Kinds
from mx_rec.graph.passes import Context, Plan
from mx_rec.graph.pipeline import Pipeline
from mx_rec.graph.report import PipelineReport, Report
from mx_rec.graph.walk import Op, Walk
from mx_rec.log import logger
from mx_rec.v1.inputs import caps, iterators
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.group import Group


def hoist(context: Context) -> Plan:
    """What cannot move is no error: it stays in the step, and the report says why."""
    model, known = graph_model.of(context.graph), iterators.Iterators(context.graph)
    modes = caps.readers_of(context.lowered.groups)
    if context.dump is not None:
        context.dump.start()
    examined = {get_next: _examine(get_next, known, context.moves) for get_next in modes}
    sources = {op: found for op, found in examined.items() if isinstance(found, inputs.Input)}
    # The GetNext ops that stay as they are, and why.
    left = {op: found for op, found in examined.items() if isinstance(found, str)}
    walk, planned = _analyse(context, modes, left)
    for get_next, source in sources.items():
        if get_next not in planned:
            left[get_next] = "nothing between it and its lookups can move"
            continue
        try:
            with tf.name_scope("pipeline"), model.backend.host_scope():
                context.pipelines[get_next] = Pipeline(source, planned[get_next], context.capped)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            logger.warning("The pipeline of '%s' failed to build.", get_next.name, exc_info=True)
            left[get_next] = f"TensorFlow could not build its pipeline ({error})"
    moved = {op for pipeline in context.pipelines.values() for op in pipeline.cut.moved}
    lookups = tuple(describe.lookups(context.lowered, context.added, walk, moved))
    if context.dump is not None:
        context.dump.write_cuts(context.pipelines.values())

    def apply() -> None:
        with model.backend.host_scope():
            context.report = Report(lookups, tuple(_switch(context, op, left) for op in modes))

    moving = {op.name: describe.names(made.cut.moved) for op, made in context.pipelines.items()}
    leaving = {op.name: reason for op, reason in left.items()}
    return Plan(f"move {moving}, and leave {leaving}", apply)


def held(groups: Sequence[Group]) -> dict[Group, str]:
    """Before lowering: the groups whose keys cannot be prepared in their dataset, and why."""
    graph = groups[0].table.graph
    model, known = graph_model.of(graph), iterators.Iterators(graph)
    left = {op: _examine(op, known, moves=True) for op in caps.readers_of(groups)}
    ends = {op: f"was not rewritten: {why}" for op, why in left.items() if isinstance(why, str)}
    keys = [lookup.keys.op for group in groups for lookup in group.lookups]
    kinds = Kinds(graph, model.inputs.request.op_types)
    walk = Walk(keys, (op for op in left if op not in ends), {**_lookup_ends(model), **ends}, kinds)
    return {
        group: f"has keys that need '{cause.name}', which {walk.reasons[cause]}"
        for group in groups
        for cause in (walk.cause.get(lookup.keys.op) for lookup in group.lookups)
        if cause is not None
    }


def _lookup_ends(model: graph_model.GraphModel) -> dict[Op, str]:
    return {
        deferred.op: describe.ANOTHER_LOOKUP
        for group in model.groups
        for lookup in group.lookups
        for deferred in (lookup.inverse_indices, *lookup.fetched)
        if deferred is not None
    }


def _examine(get_next: Op, known: iterators.Iterators, moves: bool) -> inputs.Input | str:
    if get_next in graph_model.of(get_next.graph).inputs.rewritten:
        return "an earlier call rewrote it"
    return inputs.examine(get_next, known) if moves else "modify_graph is False"


def _analyse(
    context: Context, modes: dict[Op, set[bool]], left: dict[Op, str]
) -> tuple[Walk, dict[Op, cuts.Cut]]:
    graph, groups, model = context.graph, context.lowered.groups, graph_model.of(context.graph)
    request = model.inputs.request
    types = request.op_types
    targets = [t for group in groups for t in group.batch.keys.tensors]
    keys = [lookup.keys.op for group in groups for lookup in group.lookups]
    named = [op for op in graph.get_operations() if op.type in types] if types else []
    ends = dict.fromkeys([*left, *model.inputs.rewritten], describe.NOT_REWRITTEN)
    ends.update(_lookup_ends(model))
    starts = [*(tensor.op for tensor in targets), *keys, *named]
    walk = Walk(starts, (op for op in modes if op not in left), ends, Kinds(graph, types))
    adopted = _orphans(context, modes, walk) if request.adopts_orphans else {}
    return walk, cuts.plan(walk, targets, named, adopted)


def _orphans(context: Context, modes: dict[Op, set[bool]], walk: Walk) -> dict[Op, Op]:
    """The last ops of keys that nothing feeds, each with the first iterator of the keys' mode."""
    adopted: dict[Op, Op] = {}
    model = graph_model.of(context.graph)
    for group in context.lowered.groups:
        homes = [op for op in walk.readers if group.is_train in modes[op]]
        feeding = [model.sources.of(lookup.keys) for lookup in group.lookups]
        if homes and not any(op in modes for sources in feeding for op in sources):
            ops = [tensor.op for tensor in group.batch.keys.tensors]
            if not any(op in walk.cause or op in walk.reader for op in ops):
                ops += [lookup.keys.op for lookup in group.lookups]
                adopted.update(dict.fromkeys(ops, homes[0]))
    return adopted


def _switch(context: Context, get_next: Op, left: dict[Op, str]) -> PipelineReport:
    made, cap = context.pipelines.get(get_next), context.capped.steps.get(get_next)
    if made is None:
        return PipelineReport(get_next.name, left_because=left[get_next], step_cap=cap)
    graph_model.of(context.graph).inputs.rewritten.update(
        [get_next, made.get_next, made.done, *(t.op for t in [*made.batch, *made.exports])]
    )
    return PipelineReport(
        get_next=get_next.name,
        new_get_next=made.get_next.name,
        moved=describe.names(made.cut.moved),
        copied=describe.names(made.cut.copied),
        rewired=tuple(rewire.apply(made)),
        step_cap=cap,
        dump=context.dump.cut_files[get_next.name] if context.dump else None,
    )

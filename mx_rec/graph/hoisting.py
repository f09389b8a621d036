"""The pass that moves the work on keys into tf.data: it walks, cuts, builds, and then rewires."""

from __future__ import annotations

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


def hoist(context: Context) -> Plan:
    """What cannot move is no error: it stays in the step, and the report says why."""
    hoisting = _Hoisting(context)
    moved = {op.name: describe.names(made.cut.moved) for op, made in context.pipelines.items()}
    left = {op.name: reason for op, reason in hoisting.left.items()}
    return Plan(f"move {moved}, and leave {left}", hoisting.apply)


class _Hoisting:
    def __init__(self, context: Context) -> None:
        self._context, self._groups = context, context.lowered.groups
        self._model = graph_model.of(context.graph)
        self._on_host = self._model.backend.host_scope
        self._modes = caps.readers_of(self._groups)
        self._inputs: dict[Op, inputs.Input] = {}
        self.left: dict[Op, str] = {}  # The GetNext ops that stay as they are, and why.
        if context.dump is not None:
            context.dump.start()
        self._examine()
        walk, planned = self._analyse()
        self._build(planned)
        moved = {op for pipeline in context.pipelines.values() for op in pipeline.cut.moved}
        self._lookups = tuple(describe.lookups(context.lowered, context.added, walk, moved))
        if context.dump is not None:
            context.dump.write_cuts(context.pipelines.values())

    def apply(self) -> None:
        with self._on_host():
            self._context.report = Report(self._lookups, tuple(map(self._switch, self._modes)))

    def _examine(self) -> None:
        known = iterators.Iterators(self._context.graph)
        for get_next in self._modes:
            if get_next in self._model.inputs.rewritten:
                self.left[get_next] = "an earlier call rewrote it"
            elif not self._context.moves:
                self.left[get_next] = "modify_graph is False"
            else:
                found = inputs.examine(get_next, known)
                if isinstance(found, str):
                    self.left[get_next] = found
                else:
                    self._inputs[get_next] = found

    def _analyse(self) -> tuple[Walk, dict[Op, cuts.Cut]]:
        graph, groups, state = self._context.graph, self._groups, self._model.inputs
        types = state.request.op_types
        targets = [t for group in groups for t in group.batch.keys.tensors]
        keys = [lookup.keys.op for group in groups for lookup in group.lookups]
        named = [op for op in graph.get_operations() if op.type in types] if types else []
        ends = dict.fromkeys([*self.left, *state.rewritten], describe.NOT_REWRITTEN)
        for group in self._model.groups:
            for lookup in group.lookups:
                fetched = lookup.fetched
                for deferred in (
                    lookup.inverse_indices,
                    fetched.values,
                    fetched.found,
                    fetched.rows,
                ):
                    if deferred is not None:
                        ends[deferred.op] = describe.ANOTHER_LOOKUP
        starts = [*(tensor.op for tensor in targets), *keys, *named]
        walk = Walk(starts, self._inputs, ends, Kinds(graph, types))
        return walk, cuts.plan(walk, targets, named, self._orphans(walk))

    def _orphans(self, walk: Walk) -> dict[Op, Op]:
        """The last ops of keys that nothing feeds, each with the first iterator of the keys' mode."""
        adopted: dict[Op, Op] = {}
        for group in self._groups if self._model.inputs.request.adopts_orphans else ():
            homes = [op for op in self._inputs if group.is_train in self._modes[op]]
            if homes and not any(op in self._modes for op in group.sources):
                ops = [tensor.op for tensor in group.batch.keys.tensors]
                if not any(op in walk.cause or op in walk.reader for op in ops):
                    ops += [lookup.keys.op for lookup in group.lookups]
                    adopted.update(dict.fromkeys(ops, homes[0]))
        return adopted

    def _build(self, planned: dict[Op, cuts.Cut]) -> None:
        pipelines, capped = self._context.pipelines, self._context.capped
        for get_next, source in self._inputs.items():
            if get_next not in planned:
                self.left[get_next] = "nothing between it and its lookups can move"
                continue
            try:
                with tf.name_scope("pipeline"), self._on_host():
                    pipelines[get_next] = Pipeline(source, planned[get_next], capped)
            except (ValueError, TypeError, tf.errors.OpError) as error:
                logger.warning(
                    "The pipeline of '%s' failed to build.", get_next.name, exc_info=True
                )
                self.left[get_next] = f"TensorFlow could not build its pipeline ({error})"

    def _switch(self, get_next: Op) -> PipelineReport:
        made, dump = self._context.pipelines.get(get_next), self._context.dump
        cap = self._context.capped.steps.get(get_next)
        if made is None:
            return PipelineReport(get_next.name, left_because=self.left[get_next], step_cap=cap)
        self._model.inputs.rewritten.update(
            [get_next, made.get_next, made.done, *(t.op for t in [*made.batch, *made.exports])]
        )
        return PipelineReport(
            get_next=get_next.name,
            new_get_next=made.get_next.name,
            moved=describe.names(made.cut.moved),
            copied=describe.names(made.cut.copied),
            rewired=tuple(rewire.apply(made)),
            step_cap=cap,
            dump=dump.cut_files[get_next.name] if dump else None,
        )

"""Chooses the variables of a graph that become tables, so that every graph of a model agrees."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Collection, Mapping

from mx_rec.backends.base import Algorithm
from mx_rec.compat import built_models, tf
from mx_rec.compat.warm_starts import Settings
from mx_rec.config import conversion
from mx_rec.config.conversion import ConversionOptions, ConversionReport, VariableReport
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.graph.converting import buckets, checkpoints, warm_starts
from mx_rec.graph.converting.candidates import CONTROL_FLOW, Candidate, Examiner
from mx_rec.graph.converting.uses import Stays, Survey, Uses
from mx_rec.graph.converting.warm_starts import WarmStart
from mx_rec.graph.walk import Op
from mx_rec.log import logger
from mx_rec.native.checkpoint_ops import entry_name
from mx_rec.v1.model import graph_model
from mx_rec.v1.variable import FieldVariable


@dataclass(frozen=True)
class Circumstances:
    """What is known of a graph, besides its ops."""

    checkpoint: str | None = None  # What its session will restore.
    fetched: Collection[Op] = ()
    scaffold: tf.train.Scaffold | None = None
    warm_start: Settings | None = None  # What an Estimator will apply to it.
    # It has no optimizer to show which variables training has to keep, and so follows the checkpoint.
    only_reads: bool = False
    stayed: Mapping[str, str] = field(default_factory=dict)  # In training, and why.


@dataclass(frozen=True, eq=False)
class Replacement:
    candidate: Candidate
    table: str
    sizes: conversion.TierSizes
    warm_start: WarmStart | None


@dataclass(frozen=True, eq=False)
class Conversion:
    survey: Survey
    replacements: list[Replacement]
    report: ConversionReport


def plan(graph: tf.Graph, options: ConversionOptions, known: Circumstances) -> Conversion:
    return _Planner(graph, options, known).plan()


class _Planner:
    def __init__(self, graph: tf.Graph, options: ConversionOptions, known: Circumstances) -> None:
        self._graph, self._options, self._known = graph, options, known
        self._survey = Survey(graph, known.fetched)
        self._examiner = Examiner(self._survey, options, known.only_reads)
        self._saved = checkpoints.names_in(known.checkpoint)
        self._warm_starts: dict[Candidate, WarmStart | None] = {}
        self._is_converted = any(map(self._saved_table, self._survey.variables.values()))

    def plan(self) -> Conversion:
        embeddings, candidates, reports = self._embeddings(), [], {}
        for parts in embeddings:
            try:
                candidates += [self._examine(uses) for uses in parts]
            except Stays as reason:
                reports.update({uses.variable.op: self._stay(uses, str(reason)) for uses in parts})
        self._choose_hashes(candidates)
        demands = [
            conversion.Demand(None if c.is_collision_free else c.shape[0], c.dim)
            for c in candidates
        ]
        sizes = conversion.choose_sizes(self._options, demands, get_rank_size())
        replacements = [self._replacement(*pair) for pair in zip(candidates, sizes)]
        reports.update({each.candidate.variable.op: _report(each) for each in replacements})
        in_order = tuple(reports[op] for op in self._survey.sorted(reports))
        return Conversion(self._survey, replacements, ConversionReport(in_order))

    def _embeddings(self) -> list[list[Uses]]:
        """The partitions of each variable that is worth a word in the report."""
        trainable = set(
            map(id, self._graph.get_collection_ref(tf.GraphKeys.TRAINABLE_VARIABLES)[:])
        )
        found = defaultdict(list)
        for variable in self._survey.variables.values():
            if isinstance(variable, FieldVariable) or not variable.shape.is_fully_defined():
                continue
            name, _, shape = built_models.saved_as(variable)
            is_saved = self._saved_table(variable) is not None
            if is_saved or (shape and shape[0] >= self._options.min_rows):
                uses = self._survey.uses_of(variable)
                is_inside = any(op.type in CONTROL_FLOW for op in uses.readers)
                if is_saved or uses.lookups or is_inside or id(variable) in trainable:
                    found[name].append(uses)
        for pattern in self._options.idle_patterns(found):
            logger.warning("exclude has %r, which is in no big variable's name.", pattern)
        return list(found.values())

    def _saved_table(self, variable: tf.Variable) -> str | None:
        names = (conversion.table_name(variable.op.name, is_free) for is_free in (False, True))
        own = graph_model.of(self._graph).tables
        return next((n for n in names if entry_name(n) in self._saved and n not in own), None)

    def _examine(self, uses: Uses) -> Candidate:
        variable, known = uses.variable, self._known
        name, is_saved = built_models.saved_as(variable).name, bool(self._saved_table(variable))
        if self._options.excludes(name):
            raise Stays("is excluded")
        if conversion.table_name(variable.op.name) in graph_model.of(self._graph).tables:
            raise Stays("has the name of one of the model's own tables")
        if known.only_reads and not is_saved and variable.op.name in known.stayed:
            raise Stays(known.stayed[variable.op.name])
        if known.only_reads and not is_saved and self._is_converted:
            raise Stays(f"stayed in the training that saved '{known.checkpoint}'")
        candidate = self._examiner.examine(uses, is_saved)
        for key in getattr(known.scaffold, "init_feed_dict", None) or ():
            name = getattr(key, "name", key)
            if any(name == t.name for each in candidate.fields for t in each.initial_tensors()):
                raise Stays(
                    f"is initialized by feeding '{name}', which a table cannot follow. Warm-start it "
                    "from a checkpoint"
                )
        self._warm_starts[candidate] = warm_starts.of(candidate, known.warm_start)
        return candidate

    def _stay(self, uses: Uses, reason: str) -> VariableReport:
        variable = uses.variable
        table = self._saved_table(variable)
        if table is not None:
            raise ValueError(
                f"Checkpoint '{self._known.checkpoint}' has '{variable.op.name}' as table '{table}', "
                f"but in this graph it {reason}. Convert the model as it was converted then, or start "
                "from another checkpoint."
            )
        return VariableReport(
            variable.op.name, tuple(variable.shape.as_list()), stays_because=reason
        )

    def _choose_hashes(self, candidates: list[Candidate]) -> None:
        """Rows by bucket and rows by key do not convert into each other, so a checkpoint decides."""
        saved = {each: self._saved_table(each.variable) for each in candidates}
        by_bucket = {each for each in candidates if saved[each] == conversion.table_name(each.name)}
        asked = [each for each in candidates if not (self._known.only_reads and each in by_bucket)]
        hashes, kept = buckets.find(
            asked if self._options.collision_free else [], self._known.fetched
        )
        for each in candidates:
            each.hashes = hashes.get(each, [])
            if each in kept:
                each.notes.append(f"It keeps its buckets: {kept[each]}.")
            has_keys = saved[each] is not None and each not in by_bucket
            if has_keys and each not in hashes:
                why = (
                    f"Here it cannot be: {kept[each]}"
                    if each in kept
                    else "Pass collision_free=True"
                )
                raise ValueError(
                    f"Checkpoint '{self._known.checkpoint}' has '{each.name}' converted with "
                    f"collision_free. {why}."
                )
            if each.hashes and self._saved and not has_keys:
                raise ValueError(_by_bucket(each, str(self._known.checkpoint)))
            each.is_collision_free = has_keys or bool(each.hashes)

    def _replacement(self, candidate: Candidate, sizes: conversion.TierSizes) -> Replacement:
        start, is_free = self._warm_starts[candidate], candidate.is_collision_free
        there = checkpoints.names_in(start.prefix) if start and is_free else ()
        if start and start.tensors[candidate.variable.op] in there:
            raise ValueError(_by_bucket(candidate, start.prefix))
        return Replacement(candidate, conversion.table_name(candidate.name, is_free), sizes, start)


def _by_bucket(candidate: Candidate, prefix: str) -> str:
    return (
        f"'{candidate.name}' cannot take its rows from '{prefix}' with collision_free=True: they are "
        "stored by bucket, and which values fell into a bucket is not known. Train in an empty "
        "directory, or pass collision_free=False."
    )


def _report(replacement: Replacement) -> VariableReport:
    candidate = replacement.candidate
    notes = list(candidate.notes)
    if candidate.is_collision_free:
        notes.append("Its hash buckets are gone.")
    if any(rule.algorithm == Algorithm.ADAM for rule in candidate.rules):
        notes.append("Its Adam is lazy.")
    if candidate.uses.readers:
        notes.append(f"All its rows are read whenever '{candidate.uses.readers[0].name}' runs.")
    summaries = (op.name for uses in candidate.fields for op in uses.summaries)
    notes += [f"The summary '{name}' is dropped." for name in summaries]
    shape, sizes = tuple(candidate.shape), tuple(replacement.sizes)
    return VariableReport(candidate.name, shape, replacement.table, None, sizes, tuple(notes))

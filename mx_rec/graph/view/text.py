"""A dump's report in words, for the terminal and the page, and as JSON."""

from __future__ import annotations

import json
from typing import Iterable, Iterator, NamedTuple, Sequence, Tuple, Union

from mx_rec.graph.report import Edge, LookupReport, PipelineReport, Stay, held_back, stay_of_keys
from mx_rec.graph.view import channels, cuts
from mx_rec.graph.view.dump import Dump

_MAX_LINES = 20


class Link(NamedTuple):
    kind: str  # "op" or "lookup".
    name: str


Line = Sequence[Union[str, Link]]
Facts = Sequence[Tuple[str, Sequence[Line]]]  # Titles, each with its lines.


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(dump: Dump) -> str:
    lookups, pipelines = dump.report.lookups, dump.report.pipelines
    if lookups:
        ahead = sum(lookup.is_prepared_ahead for lookup in lookups)
        moved = sum(len(pipeline.moved) for pipeline in pipelines)
        text = (
            f"{ahead:,} of {counted(len(lookups), 'lookup')} prepared in the dataset, and "
            f"{counted(moved, 'op')} moved there."
        )
        if dump.is_inferred:
            text += " With no report.json, rewired edges and step caps are not listed."
        elif dump.before and dump.cuts[dump.before]:
            text += " That leaves out an earlier rewrite of this graph."
    else:
        text = f"{counted(len(dump.after.named), 'op')}, and no mx_rec lookup."
    if dump.graphs_in_file > 1:
        text += f" This is the first of the file's {dump.graphs_in_file} graphs."
    return text


def lookup_summary(lookup: LookupReport) -> str:
    mode = "trains" if lookup.is_train else "reads"
    counts = f"{len(lookup.moved)} moved, {len(lookup.stayed)} stayed"
    return f"{mode} {lookup.table}; {counts}{', besides shared ops' if lookup.shares_with else ''}"


def pipeline_summary(pipeline: PipelineReport) -> str:
    if pipeline.new_get_next is None:
        text = f"Not rewritten: {pipeline.left_because or 'only report.json can say why'}."
    else:
        moved = counted(len(pipeline.moved), "op")
        text = f"Replaced by {pipeline.new_get_next}, with {moved} moved."
    if pipeline.step_cap is not None:
        text += f" It ends after {counted(pipeline.step_cap, 'step')}."
    return text


def why(stay: Stay) -> str:
    return f"It {stay.reason}."


class Teller:
    """All that is said of a lookup or an iterator. The terminal and the page both show it."""

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._held_back = held_back(dump.report)
        self._pipelines = {pipeline.get_next: pipeline for pipeline in dump.report.pipelines}
        self._datasets = {
            name: [node.name for node in cuts.datasets_of(get_next, dump.cuts[dump.after])]
            for name in self._pipelines
            for get_next in filter(None, [dump.after.named.get(name)])
        }

    def of_lookup(self, lookup: LookupReport) -> Facts:
        datasets = [name for source in lookup.sources for name in self._datasets.get(source, ())]
        stays = sorted(lookup.stayed, key=lambda stay: stay.cause != stay.op)
        if lookup.is_prepared_ahead:
            place: Line = ["in the dataset"]
        elif lookup.prepare:
            place = ["in the step, by ", _op(lookup.prepare)]
        else:
            place = ["nowhere yet: this graph is from before the rewrite"]
        return [
            ("dataset", _ops(datasets)),
            ("way", [["-> " if i else "", _op(name)] for i, name in enumerate(lookup.path)]),
            ("also from", _ops(name for name in lookup.sources if name not in lookup.path[:1])),
            ("prepared", [place]),
            ("because", list(self._why_in_step(lookup)) if is_in_step(lookup) else []),
            ("swaps", _swaps(lookup)),
            ("moved", _ops(lookup.moved)),
            ("stayed", [[_op(stay.op), f": {why(stay)}"] for stay in stays]),
            ("shares with", [[Link("lookup", name)] for name in lookup.shares_with]),
            ("swap ops", _ops(lookup.swap_ops)),
        ]

    def of_pipeline(self, pipeline: PipelineReport) -> Facts:
        return [
            ("dataset", _ops(self._datasets.get(pipeline.get_next, ()))),
            ("rewired", list(map(_edge, pipeline.rewired))),
        ]

    def _why_in_step(self, lookup: LookupReport) -> Iterator[Line]:
        other = self._held_back.get(lookup.name)
        if other:
            shared = (
                f"It shares table '{lookup.table}', and so its deduplication,"
                if other.table == lookup.table
                else f"Its keys are deduplicated with those of table '{other.table}', and so"
            )
            yield [f"{shared} with lookup ", Link("lookup", other.name), ", whose keys stay."]
        stay = stay_of_keys(other or lookup)
        if stay:
            yield [_op(stay.op), f" {stay.reason}."]
            if stay.cause in self._pipelines:
                yield [_op(stay.cause), f": {pipeline_summary(self._pipelines[stay.cause])}"]
        elif not lookup.sources:
            yield ["No iterator feeds its keys. OrphanLookupKeySlicerHook moves such keys."]
        else:
            yield ["The op that deduplicates its keys needs a value that stays in the step."]


def is_in_step(lookup: LookupReport) -> bool:
    return bool(lookup.prepare) and not lookup.is_prepared_ahead


def _swaps(lookup: LookupReport) -> list[Line]:
    if lookup.in_step_because:
        return [[f"in the step: the table {lookup.in_step_because}"]]
    if not lookup.is_staged:
        return []
    return [["staged, over channels" if lookup.is_train else "none: its rows come over channels"]]


def _op(name: str) -> Link:
    return Link("op", name)


def _ops(names: Iterable[str]) -> list[Line]:
    return [[_op(name)] for name in names]


def _edge(edge: Edge) -> Line:
    which = "control input" if edge.index < 0 else f"input {edge.index}"
    return [_op(edge.consumer), f", {which}: {edge.old} => {edge.new}"]


def as_json(dump: Dump) -> str:
    return json.dumps({**json.loads(dump.report.to_json()), "inferred": dump.is_inferred}, indent=1)


def as_lines(dump: Dump) -> list[str]:
    teller = Teller(dump)
    lines = [f"{dump.path}: {summary(dump)}"]
    if dump.report.variables:
        lines += ["", *(f"Variable {variable}" for variable in dump.report.variables)]
    for lookup in dump.report.lookups:
        lines += ["", f"Lookup {lookup.name}: {lookup_summary(lookup)}"]
        lines += _blocks(dump, teller.of_lookup(lookup))
    for pipeline in dump.report.pipelines:
        lines += ["", f"Iterator {pipeline.get_next}", f"  {pipeline_summary(pipeline)}"]
        lines += _blocks(dump, teller.of_pipeline(pipeline))
    for channel in channels.find(dump.after):
        lines += ["", f"Channel {channel.name}", f"  {channel.summary()}"]
        title = "read by" if channel.is_to_device else "written by"
        lines += _blocks(dump, [(title, _ops(user.name for user in channel.users))])
    return lines


def _blocks(dump: Dump, facts: Facts) -> Iterator[str]:
    def spelled(part: str | Link) -> str:
        if isinstance(part, str):
            return part
        node = dump.after.named.get(part.name) if part.kind == "op" else None
        return f"{part.name} ({node.type})" if node and node.type not in part.name else part.name

    for title, parts in facts:
        lines = ["".join(map(spelled, line)) for line in parts]
        if len(lines) > _MAX_LINES:
            hidden = len(lines) - _MAX_LINES + 1
            lines[_MAX_LINES - 2 : -1] = [f"... {hidden:,} more, which --json lists"]
        yield from (f"  {'' if index else title:<13}{line}" for index, line in enumerate(lines))

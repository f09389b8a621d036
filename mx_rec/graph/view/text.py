"""A dump's report in words, for the terminal and the page, and as JSON."""

from __future__ import annotations

import json
from typing import Iterable, Iterator

from mx_rec.graph.report import Edge, LookupReport, PipelineReport, Stay
from mx_rec.graph.view.dump import Dump

_MAX_LINES = 20


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(dump: Dump) -> str:
    lookups = dump.report.lookups
    if not lookups:
        return f"{counted(len(dump.after.named), 'op')}, and no mx_rec lookup."
    ahead = sum(lookup.is_prepared_ahead for lookup in lookups)
    moved = sum(len(pipeline.moved) for pipeline in dump.report.pipelines)
    text = (
        f"{ahead:,} of {counted(len(lookups), 'lookup')} prepared in the dataset, and "
        f"{counted(moved, 'op')} moved there."
    )
    if dump.is_inferred:
        text += " With no report.json, reasons and rewired edges are not listed."
    return text


def lookup_summary(lookup: LookupReport) -> str:
    mode = "trains" if lookup.is_train else "reads"
    return f"{mode} {lookup.table}; {len(lookup.moved)} moved, {len(lookup.stayed)} stayed"


def pipeline_summary(pipeline: PipelineReport) -> str:
    if pipeline.new_get_next is None:
        return f"Not rewritten: {pipeline.left_because}."
    cap = (
        "" if pipeline.step_cap is None else f" It ends after {counted(pipeline.step_cap, 'step')}."
    )
    return f"Replaced by {pipeline.new_get_next}, with {counted(len(pipeline.moved), 'op')} moved.{cap}"


def causes_first(lookup: LookupReport) -> list[Stay]:
    return sorted(lookup.stayed, key=lambda stay: stay.cause != stay.op)


def why(stay: Stay) -> str:
    return f"It {stay.reason}."


def as_json(dump: Dump) -> str:
    return json.dumps({**json.loads(dump.report.to_json()), "inferred": dump.is_inferred}, indent=1)


def as_lines(dump: Dump) -> list[str]:
    lines = [f"{dump.path}: {summary(dump)}"]
    for lookup in dump.report.lookups:
        lines += ["", *_lookup_lines(dump, lookup)]
    for pipeline in dump.report.pipelines:
        lines += ["", f"Iterator {pipeline.get_next}", f"  {pipeline_summary(pipeline)}"]
        lines += _block("rewired", map(_edge, pipeline.rewired))
    return lines


def _lookup_lines(dump: Dump, lookup: LookupReport) -> Iterator[str]:
    def typed(name: str) -> str:
        node = dump.after.named.get(name)
        return f"{name} ({node.type})" if node and node.type not in name else name

    yield f"Lookup {lookup.name}: {lookup_summary(lookup)}"
    yield from _block(
        "way", (f"{'-> ' if i else ''}{typed(op)}" for i, op in enumerate(lookup.path))
    )
    yield from _block(
        "also from", (typed(op) for op in lookup.sources if op not in lookup.path[:1])
    )
    yield from _block("moved", map(typed, lookup.moved))
    yield from _block("stayed", (f"{typed(stay.op)}: {why(stay)}" for stay in causes_first(lookup)))
    yield from _block("shares with", lookup.shares_with)
    if lookup.is_prepared_ahead or lookup.prepare:
        place = (
            "in the dataset" if lookup.is_prepared_ahead else f"in the step, by {lookup.prepare}"
        )
    else:
        place = "nowhere yet: this graph is from before the rewrite"
    yield from _block("prepared", [place])
    yield from _block("swap ops", map(typed, lookup.swap_ops))


def _edge(edge: Edge) -> str:
    which = "control input" if edge.index < 0 else f"input {edge.index}"
    return f"{edge.consumer}, {which}: {edge.old} => {edge.new}"


def _block(title: str, items: Iterable[str]) -> list[str]:
    lines = list(items)
    if len(lines) > _MAX_LINES:
        hidden = len(lines) - _MAX_LINES + 1
        lines[_MAX_LINES - 2 : -1] = [f"... {hidden:,} more, which --json lists"]
    return [f"  {'' if index else title:<13}{line}" for index, line in enumerate(lines)]

"""One HTML file that holds a dump's graphs, and the scripts beside this module that draw them."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import string
import zlib
from pathlib import Path
from typing import Any

from mx_rec.graph.view import attributes, channels, pipelines, stages, text
from mx_rec.graph.view.dump import Dump
from mx_rec.graph.view.nodes import Graph, Input, Node
from mx_rec.v1.inputs.iterators import ONE_SHOT

_SCRIPTS = (
    "folding.js",
    "layers.js",
    "layout.js",
    "pane.js",
    "sidebar.js",
    "graphs.js",
    "history.js",
    "page.js",
)
_COPY = "It gives the same in every step, so the dataset takes a copy, or its value."


def render(dump: Dump) -> str:
    def asset(name: str) -> str:
        return (Path(__file__).parent / name).read_text("utf-8")

    def digest(source: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    style, script = asset("page.css"), "\n".join(['"use strict";', *map(asset, _SCRIPTS)])
    return string.Template(asset("page.html")).substitute(
        # The browser then runs no other script, and fetches nothing.
        policy=f"default-src 'none'; style-src {digest(style)}; script-src {digest(script)}",
        style=style,
        script=script,
        # With no "<" in it, no name can end the element that holds the data.
        data=json.dumps(_Packer(dump).pack(), separators=(",", ":")).replace("<", "\\u003c"),
    )


class _Packer:
    """An op is a list, and a text that repeats is an index into "texts", to keep the page small."""

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._texts: dict[str, int] = {}
        lookups = dump.report.lookups
        self._reasons = {stay.op: text.why(stay) for lookup in lookups for stay in lookup.stayed}
        self._teller = text.Teller(dump)
        self._unfolded = {
            graph: pipelines.unfold(graph, dump.cuts[graph], dump.report) for graph in dump.graphs
        }
        self._channels = {graph: channels.draw(graph) for graph in dump.graphs}
        self._stages = {
            graph: stages.assign(graph, dump.report, unfolded, self._channels[graph])
            for graph, unfolded in self._unfolded.items()
        }

    def _text(self, value: str) -> int:
        return self._texts.setdefault(value, len(self._texts))

    def pack(self) -> dict[str, Any]:
        dump = self._dump
        graphs = [self._graph(graph) for graph in dump.graphs]
        return {
            "title": dump.path.resolve().name,
            "summary": text.summary(dump),
            "stamp": zlib.crc32(json.dumps(graphs).encode()),
            "stages": [dataclasses.asdict(stage) for stage in stages.STAGES],
            "graphs": graphs,
            "texts": list(self._texts),
            "lookups": [
                {
                    "name": lookup.name,
                    "table": lookup.table,
                    "keys": lookup.keys,
                    "output": lookup.output,
                    "sources": lookup.sources,
                    "is_in_step": text.is_in_step(lookup),
                    "summary": text.lookup_summary(lookup),
                    "facts": self._teller.of_lookup(lookup),
                }
                for lookup in dump.report.lookups
            ],
            "pipelines": [
                {
                    "get_next": pipeline.get_next,
                    "summary": text.pipeline_summary(pipeline),
                    "facts": self._teller.of_pipeline(pipeline),
                }
                for pipeline in dump.report.pipelines
            ],
            "variables": list(map(str, dump.report.variables)),
            "replacements": self._replacements(),
        }

    def _replacements(self) -> list[tuple[str, str]]:
        """The names of the ops that the rewrite bypassed, each with that of the op in its place."""
        dump = self._dump
        after, stage_of = dump.after, self._stages[dump.after]
        origins = self._unfolded[after].origins
        pairs = {cut.get_next.name: cut.new_get_next.name for cut in dump.cuts[after]}
        for cut in dump.cuts[after]:
            for source, holder in zip(cut.sources, cut.holders):
                if source.type == holder.type == ONE_SHOT:
                    pairs[source.name] = holder.name
        moved = {node.name for node in self._unfolded[after].moved}
        for name, old_user in dump.before.named.items() if dump.before else ():
            user = after.named.get(name)
            if user is None or stage_of[user] is stages.UNUSED:
                continue
            for (old, _), read in zip(old_user.inputs, user.inputs):
                kept = after.named.get(old.name)
                if kept and stage_of[kept] is stages.UNUSED and old.name not in moved:
                    new = (origins.get(read) or [read.node])[0]
                    if new is not kept:
                        pairs.setdefault(old.name, new.name)
        return list(pairs.items())

    def _graph(self, graph: Graph) -> dict[str, Any]:
        dump = self._dump
        is_after = graph is dump.after
        other = dump.before if is_after else dump.after
        stage_of, unfolded = self._stages[graph], self._unfolded[graph]
        moved = {name for pipeline in dump.report.pipelines for name in pipeline.moved}
        moved.update(node.name for node in unfolded.moved)
        copies = {n for n in graph.nodes if stage_of[n] is stages.MOVED and n.name not in moved}
        places = {node: index for index, node in enumerate(graph.nodes)}
        stage_places = {stage.id: index for index, stage in enumerate(stages.STAGES)}

        def edge(read: Input, is_rewired: bool) -> list[int]:
            output = -1 if read.output is None else self._text(read.output)
            origins = (places[node] for node in unfolded.origins.get(read, ()))
            return [places[read.node], output, int(is_rewired), *origins]

        def op(node: Node) -> list[Any]:
            is_own = graph.named.get(node.name) is node
            twin = other.named.get(node.name) if other and is_own else None
            rewired = _inputs_of(node) - _inputs_of(twin) if twin else set()
            return [
                node.name,
                self._text(node.type),
                stage_places[stage_of[node].id],
                [
                    edge(read, (index, read.node.name, read.output) in rewired)
                    for index, read in enumerate(node.inputs)
                ],
                self._text(node.definition.device),
                self._text(_COPY if node in copies else self._note(node, stage_of[node], is_after)),
                [self._text(line) for line in attributes.describe(node.definition)],
            ]

        return {
            "title": ("After" if is_after else "Before") if dump.before else "Graph",
            "file": graph.path.name,
            "size": len(graph.named),
            "copies": sorted(places[node] for node in copies),
            "stage_labels": {} if is_after else {stages.MOVED.id: "Can move"},
            "ops": [op(node) for node in graph.nodes],
        }

    def _note(self, node: Node, stage: stages.Stage, is_after: bool) -> str:
        before, after = self._dump.before, self._dump.after
        drawn = self._channels[after if is_after or before is None else before]
        if node in drawn:
            return drawn[node].summary()
        if node.type == channels.PLANNER:
            return "It starts the host's threads that plan each swap, from the dataset's keys."
        if stage is stages.MOVED:
            return (
                "It runs in the dataset, ahead of the step."
                if is_after
                else "The rewrite moves it into the dataset."
            )
        if stage is stages.UNUSED:
            return "The graph keeps it, but a step no longer runs it."
        twin = None if is_after else after.named.get(node.name)
        if twin is not None and self._stages[after].get(twin) is stages.UNUSED:
            return "After the rewrite, a step no longer runs it."
        if is_after and before and node.name not in before.named:
            return self._reasons.get(node.name, "The rewrite added it.")
        return self._reasons.get(node.name, "")


def _inputs_of(node: Node) -> set[tuple[int, str, str]]:
    inputs = enumerate(node.inputs)
    return {(index, source.name, output) for index, (source, output) in inputs if output}

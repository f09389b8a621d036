"""One HTML file that holds a dump's graphs, and the scripts beside this module that draw them."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import string
from pathlib import Path
from typing import Any

from mx_rec.graph.view import attributes, stages, text
from mx_rec.graph.view.dump import Dump
from mx_rec.graph.view.nodes import Graph, Node

_SCRIPTS = ("folding.js", "layers.js", "layout.js", "pane.js", "sidebar.js", "page.js")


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

    def _text(self, value: str) -> int:
        return self._texts.setdefault(value, len(self._texts))

    def pack(self) -> dict[str, Any]:
        dump = self._dump
        graphs = [self._graph(graph) for graph in dump.graphs]
        return {
            "title": dump.path.resolve().name,
            "summary": text.summary(dump),
            "stages": [dataclasses.asdict(stage) for stage in stages.STAGES],
            "graphs": graphs,
            "texts": list(self._texts),
            "lookups": [
                {
                    **vars(lookup),
                    "stayed": [[stay.op, text.why(stay)] for stay in text.causes_first(lookup)],
                    "summary": text.lookup_summary(lookup),
                }
                for lookup in dump.report.lookups
            ],
            "pipelines": [
                {"get_next": pipeline.get_next, "summary": text.pipeline_summary(pipeline)}
                for pipeline in dump.report.pipelines
            ],
        }

    def _graph(self, graph: Graph) -> dict[str, Any]:
        dump = self._dump
        is_after = graph is dump.after
        other = dump.before if is_after else dump.after
        stage_of = stages.assign(graph, dump.report, is_rewritten=is_after)
        places = {node: index for index, node in enumerate(graph.nodes)}
        stage_places = {stage.id: index for index, stage in enumerate(stages.STAGES)}

        def op(node: Node) -> list[Any]:
            twin = (
                other.named.get(node.name) if other and graph.named.get(node.name) is node else None
            )
            rewired = _inputs_of(node) - _inputs_of(twin) if twin else set()
            return [
                node.name,
                self._text(node.type),
                stage_places[stage_of[node].id],
                [
                    [
                        places[source],
                        -1 if output is None else self._text(output),
                        int((index, source.name, output) in rewired),
                    ]
                    for index, (source, output) in enumerate(node.inputs)
                ],
                self._text(node.definition.device),
                self._text(self._note(node, stage_of[node], is_after)),
                [self._text(line) for line in attributes.describe(node.definition)],
            ]

        return {
            "title": ("After" if is_after else "Before") if dump.before else "Graph",
            "file": graph.path.name,
            "stage_labels": {} if is_after else {stages.MOVED.id: "Can move"},
            "ops": [op(node) for node in graph.nodes],
        }

    def _note(self, node: Node, stage: stages.Stage, is_after: bool) -> str:
        before = self._dump.before
        if stage is stages.MOVED:
            return (
                "It runs in the dataset, ahead of the step."
                if is_after
                else "The rewrite moves it into the dataset."
            )
        if stage is stages.UNUSED:
            return "The graph keeps it, but a step no longer runs it."
        if is_after and before and node.name not in before.named:
            return self._reasons.get(node.name, "The rewrite added it.")
        return self._reasons.get(node.name, "")


def _inputs_of(node: Node) -> set[tuple[int, str, str]]:
    inputs = enumerate(node.inputs)
    return {(index, source.name, output) for index, (source, output) in inputs if output}

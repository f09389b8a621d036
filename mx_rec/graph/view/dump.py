"""The graphs and the report that a path holds."""

from __future__ import annotations

from dataclasses import dataclass

from mx_rec.files import AnyPath
from mx_rec.graph.report import Report
from mx_rec.graph.view import cuts, files, inference
from mx_rec.graph.view.nodes import Graph

# What a SavedModel and Estimator's model_dir keep their graph in, beside other files of its suffix.
_MAIN_FILES = ("saved_model.pb", "saved_model.pbtxt", "graph.pbtxt")


@dataclass(frozen=True)
class Dump:
    path: AnyPath
    before: Graph | None
    after: Graph  # Or the only one.
    report: Report
    is_inferred: bool  # There was no report.json, so `report` has only what `after` shows.
    cuts: dict[Graph, list[cuts.Cut]]
    graphs_in_file: int  # `after` is the first of them.

    @property
    def graphs(self) -> list[Graph]:
        return [self.before, self.after] if self.before else [self.after]


def load(path: AnyPath) -> Dump:
    """From the directory that `dump_graph=True` wrote, or from one graph."""
    if not path.exists():
        raise ValueError(
            f"{path} does not exist. A rewrite with dump_graph=True writes ./export_graph."
        )
    if not path.is_dir():
        return _dump(path, None, path, None)
    old, new, report = (
        path / name for name in ("old_graph.pbtxt", "new_graph.pbtxt", "report.json")
    )
    if new.exists():
        return _dump(path, old if old.exists() else None, new, report if report.exists() else None)
    found = sorted(file for file in path.iterdir() if file.suffix in files.SUFFIXES)
    found = [path / name for name in _MAIN_FILES if path / name in found][:1] or found
    if len(found) != 1:
        names = ", ".join(file.name for file in found[:5]) or ", ".join(files.SUFFIXES)
        raise ValueError(
            f"{path} has no new_graph.pbtxt. Give the directory that dump_graph=True wrote, or one "
            f"graph file ({names})."
        )
    return _dump(path, None, found[0], None)


def _dump(path: AnyPath, old: AnyPath | None, new: AnyPath, report_path: AnyPath | None) -> Dump:
    report = None
    if report_path:
        try:
            report = Report.from_json(report_path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{report_path}: {error}") from error
    before = Graph(old, files.read_graphs(old)[0]) if old else None
    definitions = files.read_graphs(new)
    after = Graph(new, definitions[0])
    found = {graph: cuts.find(graph) for graph in filter(None, (before, after))}
    is_inferred = report is None
    report = report or inference.infer(after, found[after])
    for graph in found:
        for lookup in report.lookups:
            if not {lookup.keys, lookup.output} <= graph.named.keys():
                raise ValueError(
                    f"{report_path or new} names lookup {lookup.name!r}, which is not in "
                    f"{graph.path}. The graph was cut short, or the files are from different runs: "
                    "dump them again."
                )
    return Dump(path, before, after, report, is_inferred, found, len(definitions))

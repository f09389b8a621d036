"""The files that `dump_graph=True` writes."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Iterable

from mx_rec.compat import functions, tf
from mx_rec.files import atomic_write
from mx_rec.graph.pipeline import Pipeline
from mx_rec.graph.report import Report

_FOLDER = "export_graph"


class Dump:
    def __init__(self, graph: tf.Graph) -> None:
        self._graph, self._folder = graph, Path(_FOLDER).absolute()
        self.cut_files: dict[str, str] = {}
        self._old_graph = graph.as_graph_def()

    def start(self) -> None:
        """Call it while planning, so that a folder that cannot be written stops the rewrite."""
        try:
            self._folder.mkdir(exist_ok=True)
            # What an earlier graph left would not match this one.
            for pattern in ("report.json", "new_graph.pbtxt", "cut_graph_*.pbtxt"):
                for stale in self._folder.glob(pattern):
                    with contextlib.suppress(FileNotFoundError):  # Another rank was first.
                        stale.unlink()
            self._write("old_graph.pbtxt", str(self._old_graph))
        except OSError as error:
            raise OSError(
                f"dump_graph=True cannot write to {self._folder}: {error}. Run the program in a "
                "directory where it can, or pass dump_graph=False."
            ) from error

    def write_cuts(self, pipelines: Iterable[Pipeline]) -> None:
        for pipeline in pipelines:
            name = pipeline.source.get_next.name
            stem = "cut_graph_" + re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-150:]
            while f"{stem}.pbtxt" in self.cut_files.values():
                stem += "_"
            self.cut_files[name] = f"{stem}.pbtxt"
            self._write(self.cut_files[name], str(functions.as_graph_def(pipeline.function)))

    def finish(self, report: Report) -> None:
        self._write("new_graph.pbtxt", str(self._graph.as_graph_def()))
        self._write("report.json", report.to_json())

    def _write(self, name: str, text: str) -> None:
        with atomic_write(self._folder / name) as file:
            file.write(text.encode())

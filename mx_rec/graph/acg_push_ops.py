"""The slicer hook of older Rec SDK programs."""

from __future__ import annotations

from mx_rec.config import arguments
from mx_rec.graph import rewrite
from mx_rec.graph.hooks import LookupSubgraphSlicerHook

__all__ = ["ACGPushOpsToDatasetHook"]


class ACGPushOpsToDatasetHook(LookupSubgraphSlicerHook):
    """Moves the parsing of numbers into the dataset, also where it feeds no lookup."""

    def __init__(self, dump_graph: bool = False) -> None:
        super().__init__(["StringToNumber"])
        self._dump_graph = arguments.flag("dump_graph", dump_graph)

    def _ask(self, record: rewrite.Record) -> None:
        super()._ask(record)
        record.wants_dump |= self._dump_graph

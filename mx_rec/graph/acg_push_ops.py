"""The slicer hook of older Rec SDK programs."""

from __future__ import annotations

from mx_rec.config import arguments
from mx_rec.graph.hooks import LookupSubgraphSlicerHook
from mx_rec.v1.model.input_state import SlicerRequest

__all__ = ["ACGPushOpsToDatasetHook"]


class ACGPushOpsToDatasetHook(LookupSubgraphSlicerHook):
    """Moves the parsing of numbers into the dataset, also where it feeds no lookup.

    It is `LookupSubgraphSlicerHook(["StringToNumber"])`.

    Args:
        dump_graph: Whether the rewrite writes `./export_graph`.

    Example:
        >>> hooks = [ACGPushOpsToDatasetHook(), GraphModifierHook()]
    """

    def __init__(self, dump_graph: bool = False) -> None:
        super().__init__(["StringToNumber"])
        self._dump_graph = arguments.flag("dump_graph", dump_graph)

    def _ask(self, request: SlicerRequest) -> SlicerRequest:
        return super()._ask(request)._replace(wants_dump=request.wants_dump or self._dump_graph)

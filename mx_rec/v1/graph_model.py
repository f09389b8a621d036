"""All that mx_rec knows of one graph. It lives on the graph, and is freed with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, TypeVar

from mx_rec.compat import graphs, tf
from mx_rec.compat.sources import SourceFinder, Sources
from mx_rec.native import engine
from mx_rec.v1.inputs.state import InputState

if TYPE_CHECKING:
    from mx_rec.v1.lookups.group import Group
    from mx_rec.v1.table import Table

_ATTRIBUTE = "_mx_rec_state"
T = TypeVar("T")


class GraphModel:
    def __init__(self, graph: tf.Graph) -> None:
        self.graph = graph
        self.tables: dict[str, Table] = {}
        self.groups: list[Group] = []
        self.open_groups: dict[tuple[str, bool, Sources], Group] = {}
        self.sources = SourceFinder()
        self.inputs = InputState()
        # Set while the pipeline has started, and waits for a table's optimizer.
        self.after_update: Callable[[], None] | None = None
        self._attached: dict[object, Any] = {}

    def attached(self, make: Callable[[], T]) -> T:
        """State that another module keeps with this graph, one for each class or factory."""
        if make not in self._attached:
            self._attached[make] = make()
        return self._attached[make]

    def note_update(self) -> None:
        """Called when an optimizer has built a table's update, slots and all."""
        if self.after_update is not None:
            self.after_update()

    def table_named(self, name: str) -> Table:
        if name not in self.tables:
            known = ", ".join(map(repr, self.tables)) or "none"
            raise ValueError(f"This graph has no table named {name!r}. Its tables are: {known}.")
        return self.tables[name]

    def check_editable(self, action: str) -> None:
        """A session does not see edits to the ops that it already has."""
        if self.graph.finalized:
            raise RuntimeError(f"Cannot {action}: the graph is finalized. Do it before that.")
        is_live = any(engine.is_live(table.config.id) for table in self.tables.values())
        if is_live and graphs.has_open_session(self.graph):
            raise RuntimeError(
                f"Cannot {action}: a session has already run this graph. Build the whole model, "
                "and rewrite it, before the first Session.run."
            )


def of(graph: tf.Graph | None = None) -> GraphModel:
    """The state of `graph`, or of the default graph, or of the one that either is a function in."""
    graph = tf.get_default_graph() if graph is None else graph
    while graph.building_function and getattr(graph, "outer_graph", None) is not None:
        graph = graph.outer_graph
    state = getattr(graph, _ATTRIBUTE, None)
    if state is None:
        state = GraphModel(graph)
        setattr(graph, _ATTRIBUTE, state)
    return state

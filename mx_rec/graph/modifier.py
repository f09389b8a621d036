"""The ways into the rewrite."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.core import graph_state, lowering, route
from mx_rec.graph.report import Report


def modify_graph_and_start_emb_cache(
    full_graph: tf.Graph | None = None, dump_graph: bool = False
) -> Report:
    lowering.plan(full_graph or tf.get_default_graph()).apply()
    return Report()


class GraphModifierHook(tf.train.SessionRunHook):
    def __init__(self, dump_graph: bool = False, modify_graph: bool = True) -> None:
        self._dump_graph = dump_graph

    def begin(self) -> None:
        self.report = modify_graph_and_start_emb_cache(dump_graph=self._dump_graph)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        _tell_route("on_session", session)

    def end(self, session: tf.Session) -> None:
        _tell_route("on_end", session)


def _tell_route(event: str, session: tf.Session) -> None:
    state = graph_state.of(session.graph)
    if state.tables and hasattr(route.of(state), event):
        getattr(route.of(state), event)(session)

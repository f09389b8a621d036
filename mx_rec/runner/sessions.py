"""Wraps `Session.run`, to check each session's settings and to make several steps in a run."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from mx_rec import mode
from mx_rec.compat import session_runs, tf
from mx_rec.runner import loops, stand_ins
from mx_rec.v1.model import graph_model

_checked: weakref.WeakSet[tf.Session] = weakref.WeakSet()


def install() -> None:
    card_loops = stand_ins.has_real_plugin()

    def run(session: tf.Session, run_once: Callable[..., Any], fetches: Any, feeds: Any) -> Any:
        if mode.is_rec_sdk() and session not in _checked:
            _check(session)
        return loops.of(session).run(session, run_once, fetches, feeds, card_loops)

    session_runs.wrap(run)


def _check(session: tf.Session) -> None:
    table = next(iter(graph_model.of(session.graph).tables.values()), None)
    if table is not None:
        table.backend.on_session(session)
        _checked.add(session)

"""Gives a run that a planner has failed the planner's error. A card's channels carry no text."""

from __future__ import annotations

import sys
from typing import Any, Callable

from mx_rec.compat import session_runs, tf


def install() -> None:
    session_runs.wrap(_run)


def _run(session: tf.Session, run_once: Callable[[Any], Any], fetches: Any, feeds: Any) -> Any:
    try:
        return run_once(fetches)
    except tf.errors.OpError as error:
        native = sys.modules.get("mx_rec.native")
        cause = native and native.engine.take_planner_error()
        if not cause:
            raise
        code, text = cause
        raise session_runs.error_with_code(code, error, text) from error

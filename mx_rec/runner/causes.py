"""Gives a run that the host has failed the host's error. A card's channels carry no text."""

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
        native, reads = map(sys.modules.get, ["mx_rec.native", "mx_rec.backends.read_service"])
        cause = (native and native.engine.take_planner_error()) or (reads and reads.take_error())
        # The input's end is never the host's error, which an earlier run must then have left.
        if not cause or isinstance(error, tf.errors.OutOfRangeError):
            raise
        code, text = cause
        raise session_runs.error_with_code(code, error, text) from error

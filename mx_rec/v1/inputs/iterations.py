"""A session's `iterations_per_loop`, and the warning where nothing will honour it."""

from __future__ import annotations

from typing import NamedTuple

from mx_rec import emulator
from mx_rec.backends import npu
from mx_rec.compat import devices, graphs, plugin, session_runs, tf, threads
from mx_rec.compat.session_runs import LOOP_OP
from mx_rec.log import logger
from mx_rec.v1.model import graph_model

_WARNED = "_mx_rec_warned_of_iterations"


class Settings(NamedTuple):
    count: int  # type: ignore[assignment]
    is_mixed: bool
    feeds_card: bool


def settings_of(session: tf.Session) -> Settings:
    given = plugin.parameters(devices.config_of(session)) or {}
    count = given["iterations_per_loop"].i if "iterations_per_loop" in given else 1
    flags = [
        name in given and given[name].b for name in ("mix_compile_mode", "enable_data_pre_proc")
    ]
    return Settings(max(count, 1), *flags)


def check_session(session: tf.Session) -> None:
    count = settings_of(session).count
    if count == 1 or hasattr(session, _WARNED):
        return
    if _has_loop_op(session.graph) and _has_card():
        return
    if not session_runs.are_wrapped():
        setattr(session, _WARNED, True)
        logger.warning(
            "This session has iterations_per_loop=%d, and each run will make one step. For %d, start "
            "the program with `mx-rec run`, and run the op that util.set_iteration_per_loop returns.",
            count,
            count,
        )


def check_open_sessions(graph: tf.Graph) -> None:
    """For a program that uses no hook. Outside Rec SDK mode, a session made later is not seen."""
    model, created = graph_model.of(graph), threads.sessions_created()
    for session in graphs.open_sessions(graph) if created != model.inputs.sessions_checked else ():
        if model.tables and settings_of(session).count > 1:
            model.backend.on_session(session)
        check_session(session)
    model.inputs.sessions_checked = created
    if _has_loop_op(graph) and not (session_runs.are_wrapped() or _has_card()):
        model.warn_once(
            f"This graph has an {LOOP_OP}, and each run of it will make one step. For "
            "iterations_per_loop to count, start the program with `mx-rec run`."
        )


def _has_card() -> bool:
    return npu.installed() is not None or emulator.is_installed()


def _has_loop_op(graph: tf.Graph) -> bool:
    try:
        return graph.get_operation_by_name(LOOP_OP) is not None
    except KeyError:
        return False

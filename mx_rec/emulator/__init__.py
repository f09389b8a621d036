"""An emulated Ascend card: the plug-in's partitioning, over the CPU. See docs/emulator.md."""

from __future__ import annotations

import os
from typing import Callable

from mx_rec import environment
from mx_rec.compat import sessions, tf
from mx_rec.emulator import report, settings, supported
from mx_rec.emulator.card import Card
from mx_rec.emulator.delays import Delays
from mx_rec.emulator.report import Run, recording

__all__ = ["Run", "install", "is_installed", "recording", "uninstall"]

OPS_VARIABLE = "MXREC_EMULATE_OPS"
REPORT_VARIABLE = "MXREC_EMULATE_REPORT"
DELAYS_VARIABLE = "MXREC_EMULATE_DELAYS"

_undo: list[Callable[[], None]] = []


def install() -> None:
    """Gives an emulated card to each later session whose config has an `NpuOptimizer` entry.

    `MXREC_EMULATE_OPS` may name CANN's `npu_supported_ops.json`. With `MXREC_EMULATE_REPORT=1` each
    run is printed. `MXREC_EMULATE_DELAYS` is a seed, by which the card's channel ops are delayed. A
    second call does nothing.

    Raises:
        ValueError: The list of ops cannot be read, `MXREC_EMULATE_REPORT` is neither 0 nor 1, or the
            seed is no whole number.

    Example:
        >>> install()
        >>> config = tf.ConfigProto()
        >>> entry = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
        >>> fed = tf.placeholder(tf.float32, [2])
        >>> with tf.Session(config=config) as session, recording() as runs:
        ...     session.run(tf.square(fed), {fed: [2, 3]}).tolist()
        [4.0, 9.0]
        >>> runs[0].launches, runs[0].bytes_to_card
        (1, 8)
        >>> uninstall()
    """
    if _undo:
        return
    path = os.environ.get(OPS_VARIABLE)
    listed_ops = supported.read(path) if path else None
    prints = environment.flag(REPORT_VARIABLE)
    seed = os.environ.get(DELAYS_VARIABLE)
    if seed and not seed.isdecimal():
        raise ValueError(
            f"{DELAYS_VARIABLE} is {seed!r}. Set it to a seed, such as 0, or unset it."
        )

    def card_for(session: tf.Session) -> Card | None:
        found = settings.read(session, listed_ops)
        if found is None:
            return None
        printer = report.Printer() if prints else None
        return Card(session, found, printer, Delays(int(seed)) if seed else None)

    _undo.append(sessions.divert(card_for))


def uninstall() -> None:
    """Undoes `install` for later sessions. One that has a card keeps it.

    Example:
        >>> uninstall()
        >>> is_installed()
        False
    """
    while _undo:
        _undo.pop()()


def is_installed() -> bool:
    """Gives whether a new session would get an emulated card.

    Example:
        >>> is_installed()
        False
    """
    return bool(_undo)

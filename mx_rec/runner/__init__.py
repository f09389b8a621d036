"""Rec SDK mode, and the emulated card's plug-in. See docs/rec-sdk-mode.md.

This runs before the program's first line, so until TensorFlow is there it imports almost nothing.
"""

from __future__ import annotations

import os
import sys

from mx_rec import mode
from mx_rec.runner import stand_ins, watch

SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def activate() -> None:
    """Puts into effect what the environment has switched on, here and in Python children."""
    if not (mode.is_rec_sdk() or mode.is_emulated()):
        return
    mode.is_activated = True
    pass_on()
    if stand_ins.FINDER not in sys.meta_path:
        sys.meta_path.insert(0, stand_ins.FINDER)
        watch.after_tensorflow(_patch)


def pass_on() -> None:
    """Makes each Python that gets this environment call `activate` as it starts."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *(path for path in paths if path != SITE)])


def _patch() -> None:
    from mx_rec.runner import causes, loops

    if mode.is_emulated():
        from mx_rec import emulator

        emulator.install()
    causes.install()
    loops.install()
    if mode.is_rec_sdk():
        from mx_rec.runner import patches

        patches.install()

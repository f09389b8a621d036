"""Runs tests on the emulated Ascend card."""

import contextlib
import os
import sys

import pytest
from tensorflow.python.client.session import BaseSession

from mx_rec import emulator, mode, runner
from mx_rec.backends import ascend
from mx_rec.compat import sessions
from mx_rec.runner import stand_ins

# Tells a test's child processes to call `offload_every_session` too.
EVERYWHERE = "MXREC_TEST_ON_CARD"


def forget_plugins():
    for name in [name for name in sys.modules if name.startswith(("npu_bridge", "npu_device"))]:
        del sys.modules[name]


@contextlib.contextmanager
def emulated_card():
    """As on a machine with the plug-in. A session that has its settings gets a card."""
    was_emulated = mode.is_emulated()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(mode.EMULATE_VARIABLE, "1")
        # Children inherit the variable, and so need the sitecustomize that acts on it.
        patch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        runner.pass_on()
        if stand_ins.FINDER not in sys.meta_path:
            patch.setattr(sys, "meta_path", [stand_ins.FINDER, *sys.meta_path])
        emulator.install()
        try:
            yield
        finally:
            if not was_emulated:
                emulator.uninstall()
                forget_plugins()


def offload_every_session(patch):
    """For tests that know nothing of backends: their sessions are in mixed mode."""
    create_session = BaseSession.__init__

    def in_mixed_mode(self, target="", graph=None, config=None):
        is_the_cards_own = sys._getframe(2).f_globals["__name__"] == sessions.__name__
        create_session(
            self, target, graph, config if is_the_cards_own else ascend.session_config(config)
        )

    patch.setattr(BaseSession, "__init__", in_mixed_mode)

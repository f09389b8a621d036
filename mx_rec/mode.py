"""What `mx-rec run` has switched on. It is kept in the environment, so child processes have it too."""

from __future__ import annotations

import functools

from mx_rec import environment

REC_SDK_VARIABLE = "MXREC_REC_SDK_MODE"
EMULATE_VARIABLE = "MXREC_EMULATE"
# The `origin` in the spec of a module that stands in for the plug-in's.
STAND_IN = "mx_rec stand-in"

is_activated = False  # Set by `runner.activate`.


def is_rec_sdk() -> bool:
    """Whether a call that means something else in Rec SDK has Rec SDK's meaning."""
    return environment.flag(REC_SDK_VARIABLE)


def is_emulated() -> bool:
    """Whether the emulated card stands in for a real one."""
    return environment.flag(EMULATE_VARIABLE)


def check_activated() -> None:
    """A switch alone would change some calls, and leave TensorFlow and the plug-in as they are."""
    for name in (REC_SDK_VARIABLE, EMULATE_VARIABLE):
        if environment.flag(name) and not is_activated:
            raise ImportError(
                f"{name} is set, but this Python did not start in that mode. Start it with `mx-rec "
                "run`, and keep the PYTHONPATH that it gives. Or begin the program with `from "
                "mx_rec import runner; runner.activate()`, or unset the variable."
            )


def follows_rec_sdk(difference: str) -> bool:
    """For a call that means something else in Rec SDK. Outside its mode, warns once of `difference`."""
    if not is_rec_sdk():
        _warn_once(difference)
    return is_rec_sdk()


@functools.lru_cache(maxsize=None)
def _warn_once(difference: str) -> None:
    # Not at start-up, when the program has yet to set MXREC_LOG_LEVEL.
    from mx_rec.log import logger

    logger.warning("%s For Rec SDK's meaning, start the program with `mx-rec run`.", difference)

"""The package's logger. MXREC_LOG_LEVEL sets its level."""

import functools
import logging
import os

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class _UnlessHandledAbove(logging.StreamHandler):
    """Writes to stderr only while the program has set up no logging, so no line shows twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            super().emit(record)


def _make_logger() -> logging.Logger:
    made = logging.getLogger("mx_rec")
    handler = _UnlessHandledAbove()
    handler.setFormatter(logging.Formatter("[mx_rec %(levelname)s %(asctime)s] %(message)s"))
    made.addHandler(handler)
    level = os.environ.get("MXREC_LOG_LEVEL") or "INFO"
    made.setLevel(level.upper() if level.upper() in _LEVELS else "INFO")
    if level.upper() not in _LEVELS:
        made.warning("MXREC_LOG_LEVEL is %r, so INFO is used. Choose from %s.", level, _LEVELS)
    return made


logger = _make_logger()
# Each logs a message with the same arguments once in a process.
info_once = functools.lru_cache(maxsize=None)(logger.info)
warn_once = functools.lru_cache(maxsize=None)(logger.warning)

"""The logger of mx_rec, through a class."""

from __future__ import annotations

import logging

from mx_rec.log import logger

__all__ = ["LoggingProxy"]


class LoggingProxy:
    """Logs through the class itself, or through an instance of it."""

    debug = logger.debug
    info = logger.info
    warning = logger.warning
    error = logger.error
    exception = logger.exception
    critical = logger.critical

    @staticmethod
    def set_instance(log_level: str | int) -> None:
        logger.setLevel(log_level.upper() if isinstance(log_level, str) else log_level)

    @staticmethod
    def get_instance() -> logging.Logger:
        return logger

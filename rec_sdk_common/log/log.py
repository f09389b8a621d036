"""The logger of mx_rec, through a class."""

from __future__ import annotations

import logging

from mx_rec.log import logger

__all__ = ["LoggingProxy"]


class LoggingProxy:
    """Logs through the class itself, or through an instance of it.

    Attributes:
        debug, info, warning, error, exception, critical: The logger's methods.

    Example:
        >>> LoggingProxy.info("Step %d is done.", 1)
    """

    debug = logger.debug
    info = logger.info
    warning = logger.warning
    error = logger.error
    exception = logger.exception
    critical = logger.critical

    @staticmethod
    def set_instance(log_level: str | int) -> None:
        """Sets the logger's level.

        Args:
            log_level: A level of `logging`, or its name in either case.
        """
        logger.setLevel(log_level.upper() if isinstance(log_level, str) else log_level)

    @staticmethod
    def get_instance() -> logging.Logger:
        """The logger."""
        return logger

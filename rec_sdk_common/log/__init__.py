"""The logger of mx_rec."""

from mx_rec.log import logger

__all__ = ["logger"]

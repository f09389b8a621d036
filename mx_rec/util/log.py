"""The package's logger. MXREC_LOG_LEVEL sets its level."""

from mx_rec.log import logger

__all__ = ["logger"]

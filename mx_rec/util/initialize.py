"""`init`, and Rec SDK's view of the settings and the default graph."""

from mx_rec.core.config_view import ConfigInitializer
from mx_rec.core.initialization import init, terminate_config_initializer

__all__ = ["ConfigInitializer", "init", "terminate_config_initializer"]

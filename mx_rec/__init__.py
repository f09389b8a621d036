"""Recommender embedding tables for TensorFlow that outgrow the accelerator."""

from mx_rec import lazy, mode

__version__ = "0.1.0"
__all__ = ["version"]
__getattr__ = lazy.getter(__name__)


def version() -> str:
    return __version__


if mode.is_rec_sdk() or mode.is_emulated():
    from mx_rec import runner

    runner.activate()

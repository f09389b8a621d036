"""Recommender embedding tables for TensorFlow that outgrow the accelerator."""

from mx_rec import lazy

__version__ = "0.1.0"
__all__ = ["convert", "fingerprint", "version"]
__getattr__ = lazy.getter(
    __name__, {"convert": "conversion", "fingerprint": "embedding.fingerprints"}
)


def version() -> str:
    """The release of mx_rec.

    Returns:
        Its number, as pip shows it.

    Example:
        >>> version().count(".")
        2
    """
    return __version__

"""Every use of TensorFlow's private API, and every difference between its releases."""

from mx_rec import mode

mode.check_activated()

try:
    import tensorflow as _tensorflow
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "mx_rec needs TensorFlow 1.15 or 2.x. Install one: pip install tensorflow==2.15.1",
        name="tensorflow",
    ) from error

tf = _tensorflow.compat.v1

__all__ = ["tf"]

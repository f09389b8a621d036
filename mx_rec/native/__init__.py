"""The native libraries: `engine` here, and the op library in `library` and `ops`."""

from mx_rec.native import remote

try:
    import mxrec_pybind as engine
except ImportError as error:
    raise ImportError(
        f"mx_rec's native code is not built for this Python ({error}). Install the package with "
        "pip, or run `make native` in its checkout."
    ) from error

remote.install(engine)

__all__ = ["engine"]

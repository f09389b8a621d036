"""The native libraries: `engine` here, and the op library in `library` and `ops`."""

try:
    import mxrec_pybind as engine
except ImportError as error:
    raise ImportError(
        f"mx_rec's native code is not built for this Python ({error}). Install the package with "
        "pip, or run `make native` in its checkout."
    ) from error

__all__ = ["engine"]

"""Python imports this as it starts, since `mx-rec run` has put this folder on PYTHONPATH.

Any Python that the program starts gets it too, so it is written for all of them.
"""

import os
import sys


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # The one that this one hides.
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = own
    finally:
        if _has_mx_rec():
            __import__("mx_rec.runner").runner.activate()


def _has_mx_rec():
    # type: () -> bool
    """Another environment may have none, or Rec SDK's package of that name."""
    if sys.version_info[:2] < (3, 7):  # noqa: UP036
        return False
    import importlib.util

    spec = importlib.util.find_spec("mx_rec")
    folders = (spec and spec.submodule_search_locations) or []
    return any(os.path.isdir(os.path.join(folder, "runner")) for folder in folders)


_start()

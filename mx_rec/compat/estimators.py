"""What an Estimator tells its `model_fn`, for code that the `model_fn` calls and does not tell."""

from __future__ import annotations

import inspect
import traceback
from types import FrameType
from typing import Iterator, NamedTuple

_LIBRARIES = ("mx_rec.", "tensorflow.", "tensorflow_core.", "tensorflow_estimator.")


class ModelFnCall(NamedTuple):
    is_training: bool
    workers: int  # In the Estimator's cluster, the chief among them.


def model_fn_call() -> ModelFnCall | None:
    """The innermost call of a `model_fn` that is under way, read from the stack's frames."""
    for frame, module in _callers():
        if frame.f_code.co_name == "_call_model_fn" and module.startswith("tensorflow_estimator."):
            names = frame.f_locals
            return ModelFnCall(names["mode"] == "train", names["self"].config.num_worker_replicas)
    return None


def is_called_by_canned_model() -> bool:
    """Whether the caller is in a canned Estimator's `model_fn`, with no user's code in between."""
    for frame, module in _callers():
        if not module.startswith(
            ("mx_rec.", "tensorflow.", "tensorflow_core.", "tensorflow_estimator.")
        ):
            return False
        if frame.f_code.co_name == "_call_model_fn":
            return True
    return False


def _callers() -> Iterator[tuple[FrameType, str]]:
    """The stack's frames, innermost first, each with its module's name."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield frame, str(frame.f_globals.get("__name__"))

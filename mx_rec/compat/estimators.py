"""What an Estimator tells its `model_fn`, for code that the `model_fn` calls and does not tell."""

from __future__ import annotations

import inspect
from typing import NamedTuple


class ModelFnCall(NamedTuple):
    is_training: bool
    workers: int  # In the Estimator's cluster, the chief among them.


def model_fn_call() -> ModelFnCall | None:
    """The innermost call of a `model_fn` that is under way, read from the stack's frames."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "_call_model_fn" and module.startswith("tensorflow_estimator."):
            names = frame.f_locals
            return ModelFnCall(names["mode"] == "train", names["self"].config.num_worker_replicas)
        frame = frame.f_back
    return None

"""Learning of TensorFlow's own warm starts."""

from __future__ import annotations

import inspect
from typing import Any

from mx_rec.compat import tf


def estimator_settings() -> Any | None:
    """The WarmStartSettings that the Estimator whose `model_fn` is running is about to apply.

    Estimator shows them to neither `model_fn` nor its hooks, so they are read from its stack frames.
    """
    estimator, frame = None, inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("tensorflow_estimator."):
            names = frame.f_locals
            if hasattr(names.get("self"), "_warm_start_settings"):
                if estimator is not None and names["self"] is not estimator:
                    break
                estimator = names["self"]
                if names.get("checkpoint_path"):
                    return None
        frame = frame.f_back
    if estimator is None or not estimator._warm_start_settings:
        return None
    has_own = tf.train.latest_checkpoint(estimator.model_dir)
    return None if has_own else estimator._warm_start_settings


def source_of(variable: tf.Variable) -> str | None:
    """The checkpoint that `init_from_checkpoint` has pointed this variable at."""
    op = getattr(getattr(variable, "_initial_value", None), "op", None)
    path = tf.get_static_value(op.inputs[0]) if op is not None and op.type == "RestoreV2" else None
    return (
        None if path is None else tf.compat.as_str(path.item() if hasattr(path, "item") else path)
    )

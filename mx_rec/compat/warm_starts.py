"""Learning of TensorFlow's own warm starts, and taking tables out of their hands."""

from __future__ import annotations

import collections
from typing import Any, Callable

import tensorflow
from tensorflow.python.training import warm_starting_util

from mx_rec.compat import callers, tf

# The arguments of `warm_start`, which are the fields of Estimator's WarmStartSettings.
Settings = collections.namedtuple(
    "Settings",
    "ckpt_to_initialize_from vars_to_warm_start var_name_to_vocab_info var_name_to_prev_var_name",
)


class RunningEstimator:
    """One whose `model_fn` is running, and that has a `warm_start_from`."""

    def __init__(self, estimator: Any, has_checkpoint_path: bool) -> None:
        self._estimator = estimator
        self.has_checkpoint_path = has_checkpoint_path
        self.model_dir: str = estimator.model_dir

    @property
    def settings(self) -> Any:
        return self._estimator._warm_start_settings

    @settings.setter
    def settings(self, value: Any) -> None:
        self._estimator._warm_start_settings = value


def running_estimator() -> RunningEstimator | None:
    """Estimator shows its settings to neither `model_fn` nor its hooks, so its frames are searched."""
    estimator, has_path = None, False
    for frame in callers.frames():
        if callers.module_of(frame).startswith("tensorflow_estimator."):
            names = frame.f_locals
            if hasattr(names.get("self"), "_warm_start_settings"):
                if estimator is not None and names["self"] is not estimator:
                    break
                estimator = names["self"]
                has_path |= bool(names.get("checkpoint_path"))
    if estimator is None or not estimator._warm_start_settings:
        return None
    return RunningEstimator(estimator, has_path)


def call_in_progress() -> Settings | None:
    """The arguments of the `warm_start` that is now choosing its variables."""
    if callers.locals_of("_get_grouped_variables", within=12) is None:
        return None
    names = callers.locals_of("warm_start", within=13)
    return None if names is None else Settings(*map(names.get, Settings._fields))


def replace_warm_start(wrap: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Under each name by which programs and Estimator call it."""
    wrapped = wrap(warm_starting_util.warm_start)
    for module in (warm_starting_util, tf.train, tensorflow.compat.v1.train, tensorflow.train):
        if hasattr(module, "warm_start"):
            module.warm_start = wrapped


def source_of(variable: tf.Variable) -> str | None:
    """The checkpoint that `init_from_checkpoint` has pointed this variable at."""
    op = getattr(getattr(variable, "_initial_value", None), "op", None)
    path = tf.get_static_value(op.inputs[0]) if op is not None and op.type == "RestoreV2" else None
    return (
        None if path is None else tf.compat.as_str(path.item() if hasattr(path, "item") else path)
    )

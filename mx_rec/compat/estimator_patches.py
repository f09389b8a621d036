"""Places inside Estimator that only Rec SDK mode changes. Without Estimator they do nothing."""

from __future__ import annotations

from typing import Any, Callable

from mx_rec.compat import callers, tf


def before_training(visit: Callable[[Any, tf.Variable], None]) -> None:
    """Each `train` then calls `visit` with its EstimatorSpec and global step, ahead of any hook."""
    if not hasattr(tf, "estimator"):
        return
    stock = tf.estimator.Estimator._train_with_estimator_spec

    def wrapped(self: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        visit(spec, tf.train.get_global_step())
        return stock(self, spec, *args, **kwargs)

    tf.estimator.Estimator._train_with_estimator_spec = wrapped


def wrap_export(export: Callable[[Any, Callable[[Any], bytes]], bytes]) -> None:
    """Each export then calls `export` with its directory, and the stock export as a function of that."""
    if not hasattr(tf, "estimator"):
        return
    stock = tf.estimator.Estimator._export_all_saved_models

    def wrapped(self: Any, export_dir_base: Any, *args: Any, **kwargs: Any) -> bytes:
        return export(export_dir_base, lambda directory: stock(self, directory, *args, **kwargs))

    tf.estimator.Estimator._export_all_saved_models = wrapped


def is_called_by_exporter() -> bool:
    module = "tensorflow_estimator.python.estimator.exporter"
    return any(frame.f_globals.get("__name__") == module for frame in callers.frames())

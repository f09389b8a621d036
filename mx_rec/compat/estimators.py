"""Learning what an Estimator is doing, and the places inside it that Rec SDK mode changes."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from mx_rec.compat import tf
from mx_rec.compat.callers import frames, module_of

_ESTIMATOR = "tensorflow_estimator."
_LIBRARIES = ("mx_rec.", "tensorflow.", "tensorflow_core.", _ESTIMATOR)


class ModelFnCall(NamedTuple):
    is_training: bool
    workers: int  # In the Estimator's cluster, the chief among them.


def model_fn_call() -> ModelFnCall | None:
    """The innermost call of a `model_fn` that is under way, read from the stack's frames."""
    for frame in frames():
        if frame.f_code.co_name == "_call_model_fn" and module_of(frame).startswith(_ESTIMATOR):
            names = frame.f_locals
            return ModelFnCall(names["mode"] == "train", names["self"].config.num_worker_replicas)
    return None


def is_called_by_canned_model() -> bool:
    """Whether the caller is in a canned Estimator's `model_fn`, with no user's code in between."""
    for frame in frames():
        if not module_of(frame).startswith(_LIBRARIES):
            return False
        if frame.f_code.co_name == "_call_model_fn":
            return True
    return False


def is_called_by_exporter() -> bool:
    return f"{_ESTIMATOR}python.estimator.exporter" in map(module_of, frames())


def before_training(visit: Callable[[Any, tf.Variable], None]) -> None:
    """Each `train` then calls `visit` with its EstimatorSpec and global step, ahead of any hook."""
    stock = tf.estimator.Estimator._train_with_estimator_spec

    def wrapped(self: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        visit(spec, tf.train.get_global_step())
        return stock(self, spec, *args, **kwargs)

    tf.estimator.Estimator._train_with_estimator_spec = wrapped


def wrap_export(export: Callable[[Any, Callable[[Any], bytes]], bytes]) -> None:
    """Each export then calls `export` with its directory, and the stock export as a function of that."""
    stock = tf.estimator.Estimator._export_all_saved_models

    def wrapped(self: Any, export_dir_base: Any, *args: Any, **kwargs: Any) -> bytes:
        return export(export_dir_base, lambda directory: stock(self, directory, *args, **kwargs))

    tf.estimator.Estimator._export_all_saved_models = wrapped

"""Looking into, and changing, the Savers, Estimators and sessions that a program has already made."""

from __future__ import annotations

import copy
import gc
from typing import Any, Callable, Collection, NamedTuple, Sequence

from tensorflow.python.ops.variables import PartitionedVariable
from tensorflow.python.util.function_utils import fn_args

from mx_rec.compat import callers, tf

# Variables.


class SavedAs(NamedTuple):
    """Where a variable, or a partition of one, is in a checkpoint."""

    name: str
    first_row: int
    shape: tuple[int, ...]  # Of all the partitions together.


def saved_as(variable: tf.Variable) -> SavedAs:
    part = variable._save_slice_info
    if part is None:
        return SavedAs(variable.op.name, 0, tuple(variable.shape.as_list()))
    return SavedAs(part.full_name, int(part.var_offset[0]), tuple(map(int, part.full_shape)))


def parts_of(value: Any) -> list[Any]:
    """The partitions of a partitioned variable, the items of a list, or else the value alone."""
    return list(value) if isinstance(value, (PartitionedVariable, list, tuple)) else [value]


# Savers.


def built_savers() -> list[tf.train.Saver]:
    """A graph does not know its Savers, so this searches the whole heap."""
    found = (each for each in gc.get_objects() if issubclass(type(each), tf.train.Saver))
    return [saver for saver in found if getattr(saver, "saver_def", None) and saver._var_list]


def listed_in(saver: tf.train.Saver) -> list[tuple[str | None, Any]]:
    """What it saves, each with the name that the program gave for it, if any."""
    given = saver._var_list
    pairs = given.items() if isinstance(given, dict) else ((None, value) for value in given)
    return [(name, part) for name, value in pairs for part in parts_of(value)]


def rebuild(saver: tf.train.Saver, without: Collection[int], added: Sequence[tf.Variable]) -> None:
    """Gives it new ops. `without` has the `id` of each variable that it is to leave out."""
    given = saver._var_list
    if isinstance(given, dict):
        kept = {n: v for n, v in given.items() if not any(id(p) in without for p in parts_of(v))}
        saver._var_list = {**kept, **{variable.name: variable for variable in added}}
    else:
        saver._var_list = [part for _, part in listed_in(saver) if id(part) not in without]
        saver._var_list += added
    saver.saver_def, saver._is_built, saver._allow_empty = None, False, True
    saver.build()


# Sessions.


class NewSession(NamedTuple):
    checkpoint: str | None  # What it will restore.
    saves_to: list[str]  # The directories of its CheckpointSaverHooks.
    scaffold: Any = None


def session_being_made() -> NewSession:
    """The MonitoredSession that is beginning its hooks, which it tells nothing."""
    for frame in callers.frames():
        if callers.is_tensorflows(frame) and "session_creator" in frame.f_code.co_varnames:
            creator, hooks = frame.f_locals["session_creator"], frame.f_locals.get("hooks") or ()
            directory = getattr(creator, "_checkpoint_dir", None)
            prefix = getattr(creator, "_checkpoint_filename_with_path", None)
            savers = [hook for hook in hooks if hasattr(hook, "_save_path")]
            return NewSession(
                prefix or (tf.train.latest_checkpoint(directory) if directory else None),
                [tf.compat.as_str(hook._checkpoint_dir) for hook in savers],
                getattr(creator, "_scaffold", None),
            )
    return NewSession(None, [])


# Estimators.


def model_fn_of(estimator: Any) -> Callable[..., Any]:
    return estimator._model_fn


def call_model_fn(model_fn: Callable[..., Any], features: Any, **offered: Any) -> Any:
    """With those of the arguments that it takes, as an Estimator calls it."""
    taken = fn_args(model_fn)
    if "labels" not in taken and offered["labels"] is not None:
        raise ValueError("model_fn does not take labels, but input_fn returns labels.")
    return model_fn(features=features, **{n: v for n, v in offered.items() if n in taken})


def estimator_like(estimator: Any, model_fn: Callable[..., Any], model_dir: str) -> Any:
    """Of the same class. The constructor of a canned one takes no `model_fn`."""
    made = copy.copy(estimator)
    made._model_fn, made._model_dir = model_fn, model_dir
    made._config = estimator.config.replace(model_dir=model_dir)
    return made


def checkpoint_path_given() -> str | None:
    """To the `evaluate`, `predict` or export that is calling the `model_fn`."""
    for frame in callers.frames():
        if callers.is_tensorflows(frame) and "checkpoint_path" in frame.f_code.co_varnames:
            names = frame.f_locals
            if hasattr(names.get("self"), "_model_fn") and names.get("checkpoint_path"):
                return tf.compat.as_str(names["checkpoint_path"])
    return None


def map_export_output(output: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of an `ExportOutput`, with `function` applied to its tensors and other values."""
    made = copy.copy(output)
    vars(made).update(tf.nest.map_structure(function, vars(output)))
    return made

"""Brings a running server's model up to date. See docs/serving.md#updating-a-running-server."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Sequence, TypeVar

import numpy as np

from mx_rec import files
from mx_rec.compat import tf
from mx_rec.embedding.fingerprints import NO_KEY, fingerprint
from mx_rec.saver import output
from mx_rec.saver.layouts import description, npy, versions
from mx_rec.saver.layouts.versions import TableStep, VariableStep

__all__ = ["apply_changes"]

_Arrays = Dict[str, np.ndarray]
_Step = TypeVar("_Step", TableStep, VariableStep)
_AGAIN = "Copy or export the changes again."


def apply_changes(loaded_model: Any, directory: output.PathLike) -> bool:
    """Applies an export of changes to a model that was frozen with `updatable=True`.

    Other threads may go on calling the model. Each call sees all of the changes or none.

    Args:
        loaded_model: What `tf.saved_model.load` gave, or else a pair of a `Session` and the meta graph
            that was loaded into it.
        directory: The output of `mx-rec checkpoint export --since`, in NumPy's layout.

    Returns:
        False if the model has these changes already.

    Raises:
        ValueError: The changes are damaged, or start from other values than the model's, as after a
            change that was skipped. The model stays as it was.

    Example:
        >>> from mx_rec.saver import checkpoint, exporting, freeze, importing
        >>> _ = freeze.freeze("export", "serving/1", updatable=True)
        >>> session = tf.Session()
        >>> model = session, tf.saved_model.load(session, ["serve"], "serving/1")
        >>> run = checkpoint.open_checkpoint("run")
        >>> _ = exporting.export_tables(run, "changes", importing.LAYOUTS["numpy"], since=run)
        >>> apply_changes(model, "changes")
        False
    """
    call = _caller_for(loaded_model)
    source = files.path_of(directory)
    _check_is_changes(source)
    with files.local_copy(source) as folder:
        steps = versions.read(folder / versions.FILE)
        if steps.format != npy.NumpyLayout.name:
            raise ValueError(
                f"'{source}' has the layout {steps.format!r}. Export changes with --format numpy."
            )
        held = _Held(call(versions.DESCRIBE, {}))
        try:
            tables, variables = held.match(steps, "since")
        except _MismatchError as error:
            if held.is_result_of(steps):
                return False
            raise ValueError(f"The changes in '{source}' do not fit the model. {error}") from None
        inputs = _inputs(folder, steps, tables, variables)
        for i in np.flatnonzero(held.with_strings):
            inputs[f"strings_{i}"] = _strings(folder, tables[i], inputs[f"keys_{i}"])
    try:
        return bool(call(versions.UPDATE, inputs)["applied"])
    except tf.errors.InvalidArgumentError as error:
        _, _, reason = error.message.rpartition("assertion failed: [")
        reason = reason.partition("]\n")[0]
        raise ValueError(f"The model refused the changes in '{source}'. {reason}") from None


def _caller_for(model: Any) -> Callable[[str, _Arrays], _Arrays]:
    def in_session(key: str, inputs: _Arrays) -> _Arrays:
        feeds = {signatures[key].inputs[name].name: value for name, value in inputs.items()}
        fetches = {name: info.name for name, info in signatures[key].outputs.items()}
        return dict(model[0].run(fetches, feeds))

    def eagerly(key: str, inputs: _Arrays) -> _Arrays:
        tensors = {
            name: tf.constant(value, tf.string if value.dtype == object else None)
            for name, value in inputs.items()
        }
        return {name: value.numpy() for name, value in signatures[key](**tensors).items()}

    if isinstance(model, tuple) and len(model) == 2 and isinstance(model[1], tf.MetaGraphDef):
        signatures, call = model[1].signature_def, in_session
    elif hasattr(model, "signatures") and tf.executing_eagerly():
        signatures, call = model.signatures, eagerly
    else:
        raise TypeError(
            "apply_changes takes what tf.saved_model.load gave in eager mode, or a pair of a Session "
            f"and its meta graph. It got a {type(model).__name__} in "
            f"{'eager' if tf.executing_eagerly() else 'graph'} mode."
        )
    if versions.UPDATE not in signatures:
        raise ValueError(
            f"The model has no signature '{versions.UPDATE}'. Freeze its export with --updatable."
        )
    return call


def _check_is_changes(source: files.AnyPath) -> None:
    if not source.is_dir():
        raise FileNotFoundError(f"'{source}' is not a directory of changes.")
    output.check_complete(source)
    if not (source / versions.FILE).is_file():
        is_whole = (source / description.FILE).is_file()
        raise ValueError(
            f"'{source}' has no {versions.FILE}{', as it holds whole tables' if is_whole else ''}. "
            "Write changes with mx-rec checkpoint export --since."
        )


class _MismatchError(Exception):
    pass


class _Held:
    """The versions of a model's tables and dense variables."""

    def __init__(self, described: _Arrays) -> None:
        if described["format"] != versions.SIGNATURES_VERSION:
            raise ValueError(
                f"The model's signatures have version {described['format']}, and this mx_rec calls "
                f"{versions.SIGNATURES_VERSION}. Use the mx_rec that froze it."
            )
        tables, variables, full_names, held = (
            [text.decode() for text in described[name]]
            for name in ("tables", "variables", "full_names", "versions")
        )
        self.with_strings = described["with_strings"]
        self._tables = list(zip(tables, tables, held))
        self._variables = list(zip(variables, full_names, held[len(tables) :]))

    def match(self, steps: versions.Steps, end: str) -> tuple[list[str], list[str]]:
        """The names of the steps whose `end` is what the model holds, in the model's order."""
        return (
            [_match("table", *table, steps.tables, end) for table in self._tables],
            [_match("variable", *one, steps.variables, end) for one in self._variables],
        )

    def is_result_of(self, steps: versions.Steps) -> bool:
        try:
            self.match(steps, "until")
        except _MismatchError:
            return False
        return True


def _match(
    kind: str, name: str, full_name: str, version: str, steps: Mapping[str, _Step], end: str
) -> str:
    """Keras gives a variable one name in an export and another in a checkpoint, so values decide."""
    fitting = [other for other, step in steps.items() if getattr(step, end) == version]
    if name in fitting:
        return name
    if not fitting:
        lacks = f"They lack the {kind} '{full_name or name}', or start from another value of it"
        if name in steps:
            lacks = f"They take {kind} '{name}' from version {steps[name].since}, and it is at {version}"
        raise _MismatchError(
            f"{lacks}. Apply any that were skipped, or export them with no --table, and --since the "
            "checkpoint that the model is at. If that has since been edited, freeze a new export."
        )
    named = [other for other in fitting if getattr(steps[other], "full_name", other) == full_name]
    for candidates in (fitting, named):
        if len({steps[other].until for other in candidates}) == 1:
            return candidates[0]
    raise _MismatchError(
        f"Its {kind} '{full_name or name}' could be any of {fitting}, which started out equal. Export "
        "the model again, and take the changes between its two exports."
    )


def _inputs(
    folder: Path, steps: versions.Steps, tables: Sequence[str], variables: Sequence[str]
) -> _Arrays:
    of_tables = [steps.tables[name] for name in tables]
    chosen: list[Any] = [*of_tables, *(steps.variables[name] for name in variables)]
    inputs = {
        "since": np.array([step.since for step in chosen], object),
        "until": np.array([step.until for step in chosen], object),
        "seeds": np.array([step.seed for step in of_tables], object),
    }
    layout = npy.NumpyLayout
    columns = {"keys": layout.keys, "rows": layout.rows, "evicted": layout.evicted}
    for i, name in enumerate(tables):
        for (column, file), checksum in zip(columns.items(), steps.tables[name].checksums):
            values = inputs[f"{column}_{i}"] = _load(folder, f"{name}/{file}")
            dtype, rank = (np.float32, 2) if column == "rows" else (np.int64, 1)
            if (values.dtype, values.ndim, zlib.crc32(values.data)) != (dtype, rank, checksum):
                raise ValueError(f"'{name}/{file}' of the changes is damaged. {_AGAIN}")
    for i, step in enumerate(steps.variables[name] for name in variables):
        if step.file is None:
            inputs[f"variable_{i}"] = np.empty([0, *step.shape], step.dtype)
            continue
        value = _load(folder, step.file)
        if versions.of_array(value) != step.until:
            raise ValueError(f"'{step.file}' of the changes is damaged. {_AGAIN}")
        inputs[f"variable_{i}"] = value[None]
    return inputs


def _strings(folder: Path, table: str, keys: np.ndarray) -> np.ndarray:
    """Each key is its string's checksum."""
    if not any((folder / table / name).exists() for name in npy.NumpyLayout.strings):
        raise ValueError(
            f"The model gives the strings of table '{table}', and the changes have none. Train with "
            "keep_strings=True, or freeze an export without it."
        )
    strings = npy.read_strings(folder / table, len(keys))
    own = fingerprint(strings)
    if ((own != keys) & (own != NO_KEY)).any():
        raise ValueError(f"The strings of '{table}' in the changes are damaged. {_AGAIN}")
    return strings


def _load(folder: Path, name: str) -> np.ndarray:
    if name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f"{versions.FILE} names '{name}', which is not in its directory. {_AGAIN}")
    return np.array(npy.mapped(folder / name), order="C")

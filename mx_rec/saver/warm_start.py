"""Starts tables from other checkpoints. See docs/serving.md."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass
from typing import Mapping

from mx_rec import files
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.log import logger
from mx_rec.native import engine
from mx_rec.saver import errors, reading
from mx_rec.saver.checkpoint import CheckpointError, open_checkpoint
from mx_rec.saver.output import PathLike
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import restoring, warm_start
from mx_rec.v1.saving.warm_start import Saved

__all__ = ["Source", "WarmStartHook"]

_NEVER_BEGUN = (
    "A WarmStartHook was made and never run, so it has filled no table. Pass it in `hooks`, or with a "
    "plain Session call its begin() before the initializer runs."
)


@dataclass(frozen=True)
class Source:
    """Where a table starts from.

    Args:
        checkpoint: A prefix, a model directory (its latest checkpoint) or a SavedModel.
        table: Its name there, if that is another one.
        with_slots: Also takes the slots of the same names, and the optimizer's step count.

    Example:
        >>> users = Source("run", table="items", with_slots=True)
    """

    checkpoint: PathLike
    table: str | None = None
    with_slots: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoint, (str, os.PathLike)):
            raise TypeError(f"A warm start needs a checkpoint's path, not {self.checkpoint!r}.")
        if self.table is not None and not isinstance(self.table, str):
            raise TypeError(f"Source's table must be a name, not {self.table!r}.")
        with_slots = arguments.flag("Source's with_slots", self.with_slots)
        object.__setattr__(self, "with_slots", with_slots)


class WarmStartHook(tf.train.SessionRunHook):
    """Fills tables when the model is initialized, or restored from a checkpoint that lacks them.

    With a plain `Session`, call `begin()` once the model is built. See docs/serving.md#warm-start.

    Args:
        sources: A path or a `Source` for every saved table, or a dict from table names to those.
            None in it starts a table empty.

    Raises:
        ValueError: From `begin()`, if a source lacks the table or has another dim.

    Example:
        >>> table, loss, train = small_model()
        >>> with tf.train.MonitoredSession(hooks=[WarmStartHook("run"), GraphModifierHook()]):
        ...     table.size()
        3
    """

    def __init__(self, sources: PathLike | Source | Mapping[str, PathLike | Source | None]) -> None:
        self._for_all: Source | None = None
        self._by_name: dict[str, Source | None] = {}
        if not isinstance(sources, Mapping):
            self._for_all = _source(sources)
        elif not sources or not all(isinstance(name, str) for name in sources):
            raise ValueError(f"WarmStartHook's dict needs table names as keys, and is {sources!r}.")
        else:
            self._by_name = {n: None if s is None else _source(s) for n, s in sources.items()}
        self._expected: dict[Table, str] = {}  # The prefix that each table starts from.
        self._accounted_for: set[str] = set()
        self._never_begun = weakref.finalize(self, logger.warning, _NEVER_BEGUN)

    def begin(self) -> None:
        self._never_begun.detach()
        state = graph_model.of()
        chosen = {state.table_named(name): source for name, source in self._by_name.items()}
        if self._for_all is not None:
            chosen = {t: self._for_all for t in state.tables.values() if t.config.is_save}
            if not chosen:
                raise ValueError("WarmStartHook found no saved table in the default graph.")
        chosen = {t: s for t, s in chosen.items() if t.checkpoint.warm_start_hook is not self}
        for table in chosen:
            _check(table)
        found = {table: _open(table, source) for table, source in chosen.items() if source}
        for table, source in chosen.items():
            table.checkpoint.warm_start_hook = self
            _start(table, found.get(table), source is not None and source.with_slots)
        self._expected.update({t: one.prefix for t, one in found.items() if isinstance(one, Saved)})

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        for table, prefix in self._expected.items():
            if table.graph is not session.graph or table.table_name in self._accounted_for:
                continue
            self._accounted_for.add(table.table_name)
            origin = os.fsdecode(engine.restored_from(session.run(table.handle)))
            if files.absolute(origin) != files.absolute(prefix):
                logger.warning(
                    "Table '%s' does not start from '%s', since it is restored from '%s'. To start "
                    "afresh, give the job an empty directory.",
                    table.table_name,
                    prefix,
                    origin,
                )
        self._expected = {}


def _source(given: PathLike | Source) -> Source:
    return given if isinstance(given, Source) else Source(given)


def _check(table: Table) -> None:
    name = table.table_name
    graph_model.of(table.graph).check_editable(f"warm-start table '{name}'")
    if table.checkpoint.warm_start_hook is not None:
        raise ValueError(f"Table '{name}' is in two WarmStartHooks. Name it in only one.")
    if not table.config.is_save:
        raise ValueError(
            f"Table '{name}' has is_save=False, so the first restore would empty it again. Create it "
            "with is_save=True to warm-start it."
        )


def _tables_in(path: PathLike) -> tuple[str, dict[str, Saved]]:
    try:
        checkpoint = open_checkpoint(path)
    except errors.OtherFormatError:
        prefix = reading.prefix_of(path)
        folder = reading.rec_sdk_folder(prefix)
        if folder is None:
            raise
        names, raw = reading.rec_sdk_tables(folder), os.fsencode(prefix)
        with errors.reported():
            return prefix, {name: Saved(prefix, engine.rec_sdk_entry(raw, name)) for name in names}
    tables = checkpoint.tables.values()
    return checkpoint.prefix, {t.name: Saved(t.prefix, t.manifest, t.dim, t.size) for t in tables}


def _open(table: Table, source: Source) -> Saved | CheckpointError:
    """A job that restarts from its own checkpoint must not fail because its source is long gone."""
    try:
        prefix, tables = _tables_in(source.checkpoint)
    except CheckpointError as error:
        return error
    name = table.table_name if source.table is None else source.table
    if name not in tables:
        raise ValueError(
            f"Checkpoint '{prefix}' has no table '{name}', only {list(tables)}. "
            f"Give WarmStartHook a dict, in which '{table.table_name}' is a Source(checkpoint, "
            "table=its name there), or None to start it empty."
        )
    saved = tables[name]
    if saved.dim not in (table.dim, None):
        raise ValueError(
            f"Table '{table.table_name}' has dim {table.dim}, and cannot start from table '{name}' of "
            f"'{prefix}', which has dim {saved.dim}."
        )
    return saved


def _start(table: Table, saved: Saved | CheckpointError | None, with_slots: bool) -> None:
    warm_start.withdraw(table)
    name = table.table_name
    if saved is None:
        restoring.if_missing(table)
        table.checkpoint.is_warm_started = True
    elif isinstance(saved, CheckpointError):
        message = f"Table '{name}' cannot be warm-started. {saved}"
        logger.warning("%s That matters only if the model has no checkpoint of it yet.", message)
        warm_start.fail_at_start(table, message)
    else:
        logger.info("Unless it is restored, table '%s' starts from '%s'.", name, saved.prefix)
        warm_start.warn_if_empty(table, saved)
        restoring.start_from(table, saved.prefix, saved.manifest, with_slots)
        restoring.if_missing(table, saved.prefix, saved.manifest, with_slots)

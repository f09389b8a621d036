"""Starts tables from other checkpoints. See docs/serving.md."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Mapping

from mx_rec.compat import tf
from mx_rec.core import arguments, graph_state, warm_start
from mx_rec.core.table import Table
from mx_rec.log import logger
from mx_rec.saver.checkpoint import CheckpointError, SavedTable, open_checkpoint
from mx_rec.saver.output import PathLike

__all__ = ["Source", "WarmStartHook"]


@dataclass(frozen=True)
class Source:
    """Where a table starts from. `table` is its name there, if that is another one."""

    checkpoint: PathLike
    table: str | None = None
    with_slots: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoint, (str, os.PathLike)):
            raise TypeError(f"A warm start needs a checkpoint's path, not {self.checkpoint!r}.")
        if self.table is not None and not isinstance(self.table, str):
            raise TypeError(f"Source's table must be a name, not {self.table!r}.")
        object.__setattr__(
            self, "with_slots", arguments.flag("Source's with_slots", self.with_slots)
        )


class _Claims:
    def __init__(self) -> None:
        self.hooks: dict[str, WarmStartHook] = {}


class WarmStartHook(tf.train.SessionRunHook):
    """Fills tables when the model is initialized, or restored from a checkpoint that lacks them.

    `sources` is a path or a Source for every table, or a dict from table names to those. None in it
    starts a table empty. With a plain Session, call `begin()` once the model is built.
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

    def begin(self) -> None:
        state = graph_state.of()
        claims = state.attached(_Claims).hooks
        chosen = {state.table_named(name): source for name, source in self._by_name.items()}
        if self._for_all is not None:
            chosen = {t: self._for_all for t in state.tables.values() if t.traits.is_save}
            if not chosen:
                raise ValueError("WarmStartHook found no saved table in the default graph.")
        chosen = {t: source for t, source in chosen.items() if claims.get(t.table_name) is not self}
        for table in chosen:
            _check(table, is_claimed=table.table_name in claims)
        found = {table: _open(table, source) for table, source in chosen.items() if source}
        for table, source in chosen.items():
            claims[table.table_name] = self
            _start(table, found.get(table), source is not None and source.with_slots)


def _source(given: PathLike | Source) -> Source:
    return given if isinstance(given, Source) else Source(given)


def _check(table: Table, is_claimed: bool) -> None:
    name = table.table_name
    table.state.check_editable(f"warm-start table '{name}'")
    if is_claimed:
        raise ValueError(f"Table '{name}' is in two WarmStartHooks. Name it in only one.")
    if not table.traits.is_save:
        raise ValueError(
            f"Table '{name}' has is_save=False, so the first restore would empty it again. Create it "
            "with is_save=True to warm-start it."
        )


def _open(table: Table, source: Source) -> SavedTable | CheckpointError:
    """A job that restarts from its own checkpoint must not fail because its source is long gone."""
    try:
        checkpoint = open_checkpoint(source.checkpoint)
    except CheckpointError as error:
        return error
    name = table.table_name if source.table is None else source.table
    if name not in checkpoint.tables:
        raise ValueError(
            f"Checkpoint '{checkpoint.prefix}' has no table '{name}', only {list(checkpoint.tables)}. "
            f"Give WarmStartHook a dict, in which '{table.table_name}' is a Source(checkpoint, "
            "table=its name there), or None to start it empty."
        )
    saved = checkpoint.tables[name]
    if saved.dim != table.dim:
        raise ValueError(
            f"Table '{table.table_name}' has dim {table.dim}, and cannot start from table '{name}' of "
            f"'{checkpoint.prefix}', which has dim {saved.dim}."
        )
    return saved


def _start(table: Table, saved: SavedTable | CheckpointError | None, with_slots: bool) -> None:
    warm_start.withdraw(table)
    variable, name = table.variable, table.table_name
    if saved is None:
        variable.if_missing()
        variable.is_warm_started = True
    elif isinstance(saved, CheckpointError):
        message = f"Table '{name}' cannot be warm-started. {saved}"
        logger.warning("%s That matters only if the model has no checkpoint of it yet.", message)
        warm_start.fail_at_start(table, message)
    else:
        logger.info("Unless it is restored, table '%s' starts from '%s'.", name, saved.prefix)
        variable.start_from(saved.prefix, saved.manifest, with_slots)
        variable.if_missing(saved.prefix, saved.manifest, with_slots)

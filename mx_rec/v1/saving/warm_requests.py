"""What the arguments of one of TensorFlow's warm starts ask of tables, and what is left for it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, Sequence

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.compat.warm_starts import Settings
from mx_rec.native.checkpoint_ops import entry_name
from mx_rec.v1.model.table import Table


class DensePattern(str):
    """One whose tables are seen to already."""


@dataclass(frozen=True, eq=False)
class Request:
    """A warm start from one checkpoint."""

    checkpoint: Any
    chosen: Any  # A pattern, a list of those or of variables, or None.
    renames: Mapping[str, str]

    @property
    def patterns(self) -> list[str]:
        listed = self.chosen if _is_list(self.chosen) else [self.chosen]
        return [pattern for pattern in listed if isinstance(pattern, str)]

    @property
    def is_dense(self) -> bool:
        return any(isinstance(pattern, DensePattern) for pattern in self.patterns)

    def prefix(self) -> str:
        path = os.fsdecode(self.checkpoint)
        return (tf.io.gfile.isdir(path) and tf.train.latest_checkpoint(path)) or path

    def matches(self, table: Table) -> bool:
        return any(matches(pattern, table) for pattern in self.patterns)

    def renames_table(self, table: Table) -> bool:
        return any(map(self.renames.get, names_of(table)))

    def name_there(self, table: Table) -> str:
        given = next(filter(None, map(self.renames.get, names_of(table))), table.table_name)
        return re.sub(":0$", "", given)

    def without(self, tables: Sequence[Table]) -> Request:
        """For TensorFlow, which then passes over these tables."""
        taken = {name for table in tables if self.matches(table) for name in names_of(table)}
        renames = {name: there for name, there in self.renames.items() if name not in taken}
        if isinstance(self.chosen, str):
            return Request(self.checkpoint, DensePattern(self.chosen), renames)
        if not self.patterns:
            return self
        hidden = "|".join(re.escape(table.variable.name) for table in tables)
        # Flags must stay at the start.
        parts = (re.match(r"((?:\(\?[a-zA-Z]+\))*)(.*)", p, re.S).groups() for p in self.patterns)  # type: ignore
        chosen = [DensePattern(f"{flags}(?!(?:{hidden})$)(?:{rest})") for flags, rest in parts]
        return Request(self.checkpoint, chosen, renames)


def names_of(table: Table) -> list[str]:
    return [table.table_name, entry_name(table.table_name), table.variable.name]


def matches(pattern: str, table: Table) -> bool:
    return any(re.match(pattern, name) for name in names_of(table))


def requests_in(settings: Settings) -> list[Request]:
    """One, or with Rec SDK's lists, one for each checkpoint."""
    checkpoints, chosen, _, renames = settings
    if not _is_list(checkpoints):
        return [Request(checkpoints, chosen, renames or {})]
    if not mode.is_rec_sdk():
        raise TypeError(
            "A warm start from a list of checkpoints is Rec SDK's. Start the program with `mx-rec "
            "run`, or give each table its source in a WarmStartHook."
        )
    count = len(checkpoints)
    chosen = [chosen] * count if isinstance(chosen, str) else chosen
    renames = renames or [{}] * count
    if not (_is_list(chosen) and _is_list(renames) and len(chosen) == len(renames) == count):
        raise ValueError(
            f"A warm start from {count} checkpoints needs as many entries in vars_to_warm_start and "
            f"in var_name_to_prev_var_name, and they are {chosen!r} and {renames!r}."
        )
    return [
        Request(path, one, names or {}) for path, one, names in zip(checkpoints, chosen, renames)
    ]


def settings_without(settings: Settings, tables: Iterable[Table]) -> Settings:
    left = [request.without(list(tables)) for request in requests_in(settings)]
    chosen, renames = [request.chosen for request in left], [request.renames for request in left]
    is_list = _is_list(settings.ckpt_to_initialize_from)
    return Settings(*settings)._replace(
        vars_to_warm_start=chosen if is_list else chosen[0],
        var_name_to_prev_var_name=renames if is_list else renames[0],
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))

"""All that mx_rec knows of one graph. It lives on the graph, and is freed with it."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Callable

from mx_rec import sharding
from mx_rec.backends.base import Backend
from mx_rec.compat import graphs, tf
from mx_rec.compat.sources import SourceFinder, Sources
from mx_rec.config import settings
from mx_rec.embedding.strategy import ShardingStrategy
from mx_rec.embedding.tables import new_table_id
from mx_rec.log import logger
from mx_rec.v1.model.checkpoint_state import SaverState
from mx_rec.v1.model.group import Group, PendingGradient
from mx_rec.v1.model.input_state import InputState
from mx_rec.v1.model.misuse import MisuseGuard
from mx_rec.v1.model.table import Table

_ATTRIBUTE = "_mx_rec_state"


class GraphModel:
    def __init__(self, graph: tf.Graph) -> None:
        self.graph = graph
        self.sources = SourceFinder()
        self.inputs = InputState()
        self._sharding: ShardingStrategy | None = None
        self._warnings: set[str] = set()

        # Tables and lookups.
        self.tables: dict[str, Table] = {}
        self._table_ids: dict[str, int] = collections.defaultdict(new_table_id)
        self.column_arguments: dict[str, dict[str, Any]] = {}  # What columns made each table with.
        self.guard = MisuseGuard()
        self.groups: list[Group] = []
        self._last_groups: dict[tuple[Table, bool, Sources], Group] = {}
        self.thresholds_for_all: list[tf.Tensor] = []  # Each result of a nameless `set_threshold`.

        # Gradients and updates. See `lookups.gradients`.
        self.gradient_hooks: dict[tf.Operation, Any] = {}  # Each with what it was built for.
        self.gradient_tokens: dict[tf.Operation, tuple[int, Any]] = {}  # Order and meaning.
        self.groups_by_address: dict[tf.Operation, Group] = {}
        self.pending_gradients: list[PendingGradient] = []
        # Called when an optimizer has built a table's update, slots and all.
        self.after_update: Callable[[], None] = lambda: None
        self.optimizer_instance: tf.train.Optimizer | None = None  # ConfigInitializer's.

        # Savers, by the op of their prefix, and warm starts.
        self.savers: dict[tf.Operation, SaverState] = collections.defaultdict(SaverState)
        self.saved_tables: set[str] = set()
        self.replaced_saves: set[tf.Operation] = set()  # Of Savers that a conversion built anew.
        self.tables_reported_unsaved: set[str] = set()
        self.warm_start_patterns: dict[str, str] = {}  # Each with its checkpoint.

    @property
    def sharding(self) -> ShardingStrategy:
        """The settings at its first use, as a rule by the first table, choose it."""
        if self._sharding is None:
            self._sharding = sharding.choose(settings.current())
        return self._sharding

    @property
    def backend(self) -> Backend:
        return self.sharding.backend

    def table_named(self, name: str) -> Table:
        if name not in self.tables:
            known = ", ".join(map(repr, self.tables)) or "none"
            raise ValueError(f"This graph has no table named {name!r}. Its tables are: {known}.")
        return self.tables[name]

    def table_id(self, name: str) -> int:
        """That of the table's config. A dataset may need it before the table is created."""
        return self._table_ids[name]

    def group_for(self, table: Table, is_train: bool, keys: tf.Tensor) -> Group:
        """The open group that a lookup of `keys` joins, or a new one."""
        key = (table, is_train, self.sources.of(keys))
        if key not in self._last_groups or not self._last_groups[key].is_open:
            self._last_groups[key] = Group(*key)
            self.groups.append(self._last_groups[key])
        return self._last_groups[key]

    def depths(self) -> dict[Group, int]:
        """For each group, the longest chain of lookups that ends with it."""
        depths: dict[Group, int] = {}
        of_rows: dict[tf.Operation, int] = {}
        for group in self.groups:
            depths[group] = 1 + max((of_rows.get(source, 0) for source in group.sources), default=0)
            of_rows.update({lookup.fetched.values.op: depths[group] for lookup in group.lookups})
        return depths

    def configure(self, table: Table, action: str, **changes: Any) -> None:
        """Gives a table a new config. It holds for every session that has yet to open the table."""
        config = dataclasses.replace(table.config, **changes)
        if config != table.config:
            self.check_editable(f"{action} table '{table.table_name}'")
            table.config = config
            table.resource.configure(config.text())
            graphs.replace_constant(table.exported_config.op, config.text().encode())

    def rewire(self, table: Table, action: str, **changes: Any) -> None:
        """Before an edit to a table's ops. A session that has the old ones then refuses to run."""
        self.configure(table, action, revision=table.config.revision + 1, **changes)

    def check_editable(self, action: str) -> None:
        """A session does not see edits to the ops that it already has."""
        if self.graph.finalized:
            raise RuntimeError(f"Cannot {action}: the graph is finalized. Do it before that.")
        is_open = any(table.resource.is_open for table in self.tables.values())
        if is_open and graphs.open_sessions(self.graph):
            raise RuntimeError(
                f"Cannot {action}: a session has already run this graph. Build the whole model, "
                "and rewrite it, before the first Session.run."
            )

    def warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s", warning)


def of(graph: tf.Graph | None = None) -> GraphModel:
    """The model of `graph`, or of the default graph, or of the one that either is a function in."""
    graph = tf.get_default_graph() if graph is None else graph
    while graph.building_function and getattr(graph, "outer_graph", None) is not None:
        graph = graph.outer_graph
    if not hasattr(graph, _ATTRIBUTE):
        setattr(graph, _ATTRIBUTE, GraphModel(graph))
    return getattr(graph, _ATTRIBUTE)

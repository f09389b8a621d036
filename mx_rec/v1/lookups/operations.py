"""A table's `assign`, `remove`, `export` and `top_k` in a graph.

Each is bound at once, as for a table that is not trained, and so needs no hook. Only lowering knows
a trained table's slots and its place among the ranks, so it builds them again.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Callable, Iterator, NamedTuple

from mx_rec.compat import graphs, savers, tf
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding import live
from mx_rec.embedding.live import LiveTable
from mx_rec.v1 import contexts
from mx_rec.v1.lookups import updates
from mx_rec.v1.model import graph_model, node_tags
from mx_rec.v1.model.table import OPS_COUNTED, Table

_Build = Callable[..., "list[tf.Tensor]"]


class _Early(NamedTuple):
    """One that was built before its table was lowered."""

    build: _Build
    inputs: list[tf.Tensor]  # The table's handle comes first.
    results: tf.Operation  # An IdentityN, whose first inputs are what `build` gave.
    is_in_control_flow: bool


class Operations:
    """`Table` documents these."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._early: list[_Early] = []

    def assign(self, keys: Any, rows: Any) -> tf.Operation:
        with self._scope("assign"):
            arguments = live.parse_assignment(self._table.config, keys, rows)
            self._make_writable()
            return self._add(LiveTable.assign, *arguments)

    def remove(self, keys: Any) -> tf.Tensor:
        with self._scope("remove"):
            ids = live.parse_keys(self._table.config, keys)
            self._make_writable()
            return self._add(LiveTable.remove, ids).outputs[0]

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        with self._scope("export"):
            keys, rows = self._add(LiveTable.export).outputs
        return keys, rows

    def top_k(self, queries: Any, k: Any) -> tuple[tf.Tensor, tf.Tensor]:
        config = self._table.config
        with self._scope("top_k"):
            arguments = live.parse_queries(config, queries), live.parse_k(config, k)
            results = self._add(LiveTable.top_k, *arguments)
        node_tags.top_k(self._table, results)
        return results.outputs[0], results.outputs[1]

    def lowered(self) -> list[tuple[tf.Operation, int, tf.Tensor]]:
        """Builds the early ones for the table as it is trained. Gives the inputs to replace."""
        table, edits = self._table, []
        if table.backend.cache_on_host and get_rank_size() == 1:
            return []
        for build, (handle, *inputs), results, is_in_control_flow in self._early:
            if is_in_control_flow:
                raise RuntimeError(
                    f"'{results.name}' uses table '{table.table_name}' inside a tf.cond or "
                    "tf.while_loop, which a table that is trained on an accelerator or on several "
                    "ranks does not allow. Build it outside."
                )
            with table.on_host(), updates.by_backend([table]):
                built = build(table.sharding.live(replace(table.shard(), handle=handle)), *inputs)
            edits += [(results, index, tensor) for index, tensor in enumerate(built)]
        return edits

    @contextlib.contextmanager
    def _scope(self, name: str) -> Iterator[None]:
        table = self._table
        if contexts.current_graph(table.table_name) is not table.graph:
            raise ValueError(
                f"Table '{table.table_name}' belongs to another graph. Call {name} in `with "
                "table.graph.as_default()`; under Estimator, inside model_fn."
            )
        savers.add_to_calling_layer(table.variable)
        with graphs.counted_as(table.graph, OPS_COUNTED):
            with tf.name_scope(f"mx_rec/{table.table_name}_{name}"), table.backend.host_scope():
                yield

    def _make_writable(self) -> None:
        """Or a restore might leave the rows in their files. An open table stays as it is."""
        table = self._table
        if table.config.read_only and not table.resource.is_open:
            graph_model.of(table.graph).rewire(table, "add assign or remove to", read_only=False)

    def _add(self, build: _Build, *arguments: tf.Tensor) -> tf.Operation:
        """An IdentityN of the results."""
        table = self._table
        # These carry the caller's control dependencies to the ops that lowering builds.
        handle = tf.identity(table.handle)
        inputs = [each if each.op.type == "Const" else tf.identity(each) for each in arguments]
        shard = replace(table.shard(), handle=handle)
        if table.is_lowered:
            with updates.by_backend([table]):
                built = build(table.sharding.live(shard), *inputs)
        else:
            built = build(LiveTable(table.backend, replace(shard, fields=())), *inputs)
        kept = inputs if build is LiveTable.top_k else []  # For `freeze`.
        results = tf.identity_n([*built, *kept], name="results")[0].op
        if not table.is_lowered:
            in_control_flow = graphs.building_control_flow()
            self._early.append(_Early(build, [handle, *inputs], results, in_control_flow))
        return results

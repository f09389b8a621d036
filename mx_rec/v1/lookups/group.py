"""Lookups of one table that share their unique rows, and the anchors that they are built on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Sequence

from mx_rec.backends.base import Fetched
from mx_rec.compat import graphs, tf
from mx_rec.compat.sources import Sources
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.native import ops

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


def anchor(tensor: tf.Tensor, shape: object, name: str) -> tf.Tensor:
    """A tensor that passes `tensor` on until it is bound to another."""
    result = tf.identity(tensor, name)
    result.set_shape(shape)
    return result


def bind(anchored: tf.Tensor, tensor: tf.Tensor) -> None:
    before = anchored.op.inputs[0].op
    graphs.replace_input(anchored.op, 0, tensor)
    if before.type == "MxRecRefuse":
        ops.withdraw(before)


@dataclass(frozen=True, eq=False)
class HandPrepared:
    """What `get_asc_insert_func` put in the batch for one lookup."""

    unique: tf.Tensor
    counts: tf.Tensor
    inverse_indices: tf.Tensor
    features: int  # How many features `unique` covers.


@dataclass(eq=False)
class Lookup:
    name: str
    keys: tf.Tensor  # The cutting point: int64, and -1 for no key.
    is_grad: bool
    send_count: int | None
    hand_prepared: HandPrepared | None
    inverse_indices: tf.Tensor = field(init=False)  # An anchor.
    fetched: Fetched = field(init=False)  # Anchors. A training group's lookups share theirs.
    output: tf.Tensor = field(init=False)


@dataclass(eq=False)
class Group:
    table: Table
    is_train: bool
    sources: Sources
    lookups: list[Lookup] = field(default_factory=list)
    is_lowered: bool = False
    # From lowering on: what can be computed ahead of the step.
    prepared: ops.Deduplicated | None = None

    def close(self) -> None:
        """Later lookups start another group."""
        key = (self.table.table_name, self.is_train, self.sources)
        if self.table.state.open_groups.get(key) is self:
            del self.table.state.open_groups[key]

    @property
    def most_keys(self) -> int | None:
        """Each lookup's `send_count`, or else the number of its ids, if all are known.

        A `send_count` is for each owner. In training the links between ranks allow for that.
        """
        owners = 1 if self.is_train else get_rank_size()
        counts = [
            owners * lookup.send_count if lookup.send_count else lookup.keys.shape.num_elements()
            for lookup in self.lookups
        ]
        return None if None in counts else sum(filter(None, counts))

    def refuse(self, message: str) -> None:
        """What a training group fails with until it is bound."""
        with self.table.building(), self.table.backend.host_scope():
            values, rows, found = ops.refuse(message)
        self._bind_anchors([rows] * len(self.lookups), Fetched(values, found, rows))

    def bind(self, prepared: ops.Deduplicated, fetched: Fetched) -> None:
        self._bind_anchors(prepared.inverse_indices, fetched)
        self.is_lowered = True
        self.close()

    def _bind_anchors(self, inverse_indices: Sequence[tf.Tensor], fetched: Fetched) -> None:
        for lookup, own in zip(self.lookups, inverse_indices):
            bind(lookup.inverse_indices, own)
        for anchors in dict.fromkeys(lookup.fetched for lookup in self.lookups):
            bind(anchors.values, fetched.values)
            bind(anchors.found, fetched.found)
            if anchors.rows is not None:
                bind(anchors.rows, fetched.rows)


def group_for(table: Table, is_train: bool, keys: tf.Tensor) -> Group:
    """The open group that a lookup of `keys` joins, or a new one."""
    state = table.state
    key = (table.table_name, is_train, state.sources.of(keys))
    if key not in state.open_groups:
        state.open_groups[key] = Group(table, is_train, key[2])
        state.groups.append(state.open_groups[key])
    return state.open_groups[key]


def anchors_for(table: Table, fetched: Fetched) -> Fetched:
    with table.backend.host_scope():
        values, found = map(_of_any_length, (fetched.values, fetched.found))
    with table.backend.device_scope():
        anchors = Fetched(
            anchor(values, [None, table.dim], "unique_rows"),
            anchor(found, [None], "found"),
            None if fetched.rows is None else anchor(fetched.rows, [None], "cache_rows"),
        )
    for tensor in (anchors.values, anchors.found, anchors.rows):
        if tensor is not None:
            table.state.sources.declare(tensor.op, anchors.values.op)
    return anchors


def _of_any_length(tensor: tf.Tensor) -> tf.Tensor:
    """An anchor keeps the shape of its first input, and a group is padded to more than one lookup."""
    shape = tensor.shape.as_list() if tensor.shape.ndims else [None]
    return tensor if shape[0] is None else tf.placeholder_with_default(tensor, [None, *shape[1:]])


def unbound(table: Table) -> Fetched:
    """What a training lookup reads until it is lowered."""
    message = (
        f"A training lookup of table '{table.table_name}' ran before the graph was rewritten. Add "
        "GraphModifierHook() to the session's hooks, or call modify_graph_and_start_emb_cache() or "
        "start_asc_pipeline() after building the model and before the first Session.run. To only "
        "read the table, pass is_train=False."
    )
    with table.backend.host_scope():
        values, rows, found = ops.refuse(message)
    return Fetched(values, found, rows)

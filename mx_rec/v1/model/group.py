"""Lookups of one table that share their unique rows, and the deferred tensors that they read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Sequence, Tuple

from mx_rec.compat import tf
from mx_rec.compat.sources import Sources
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding.batch import Batch
from mx_rec.native import ops
from mx_rec.native.ops import Fetched, LookupGradient
from mx_rec.native.string_ops import KeyStrings
from mx_rec.v1.model.deferred import DeferredTensor, bind, defer
from mx_rec.v1.model.table import Table


class ManualKeys(NamedTuple):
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
    manual_keys: ManualKeys | None
    strings: KeyStrings | None = None  # Of a training lookup, if the table keeps them.
    inverse_indices: DeferredTensor = field(init=False)
    fetched: Fetched = field(init=False)  # Deferred. A training group's lookups share theirs.
    output: tf.Tensor = field(init=False)


@dataclass(eq=False)
class Group:
    table: Table
    is_train: bool
    sources: Sources
    lookups: list[Lookup] = field(default_factory=list)
    is_open: bool = True  # Once it is lowered or has a gradient, later lookups start another.
    is_lowered: bool = False
    is_staged: bool = False
    batch: Batch = field(init=False)  # From lowering on. Its `keys` can run ahead of the step.

    # For the backward pass.
    gradient_token: tf.Tensor = None
    gradient_calls: set[str] = field(default_factory=set)  # The `tf.gradients` that reached it.
    # For each dense gradient of its unique rows: what that sums, and the rows that it reaches.
    dense_gradients: dict[tf.Operation, tuple[Sequence[LookupGradient], tf.Tensor]] = field(
        default_factory=dict
    )
    # Only if a gradient had to be exchanged before lowering: the tensors of `batch.splits`.
    deferred_splits: Sequence[DeferredTensor] = ()

    def new_batch(self) -> Batch:
        """For the lookups and slots that there are now."""
        table, ids = self.table, [lookup.keys for lookup in self.lookups]
        # A `send_count` is for each owner. In training the strategy allows for that.
        owners = 1 if self.is_train else get_rank_size()
        sizes = [
            owners * lookup.send_count if lookup.send_count else lookup.keys.shape.num_elements()
            for lookup in self.lookups
        ]
        has_weights = self.is_train and len(set(table.count_weights.values())) > 1
        return Batch(
            table.shard(),
            ids,
            table.batch_handle if self.is_train else None,
            most_keys=None if None in sizes else sum(filter(None, sizes)),
            has_send_count=any(lookup.send_count for lookup in self.lookups),
            from_iterator=any(
                not source.type.startswith(("Placeholder", "Identity")) for source in self.sources
            ),
            count_weights=[table.count_weights[keys] for keys in ids] if has_weights else (),
            strings=[lookup.strings for lookup in self.lookups if lookup.strings],
        )

    def refuse(self, message: str) -> None:
        """What a training group fails with until it is lowered."""
        with self.table.on_host():
            refusal = ops.refuse(message)
        self.bind([refusal.rows] * len(self.lookups), refusal)

    def bind(self, inverse_indices: Sequence[tf.Tensor], fetched: Fetched) -> None:
        for lookup, own in zip(self.lookups, inverse_indices):
            bind(lookup.inverse_indices, own)
        for deferred in dict.fromkeys(lookup.fetched for lookup in self.lookups):
            for one, tensor in zip(deferred, fetched):
                if one is not None:
                    bind(one, tensor)
            if self.is_train:
                self.table.backend.kernels.keep_in_place(deferred.values)


GroupGradient = Tuple[Group, Sequence[LookupGradient]]


class PendingGradient(NamedTuple):
    """A table's, whose exchange between the ranks waits for lowering. Its tensors are deferred."""

    parts: Sequence[GroupGradient]
    result: ops.RowGradient


def deferred_rows(table: Table, until_bound: Fetched) -> Fetched:
    with table.backend.host_scope():
        values, found = map(_of_any_length, (until_bound.values, until_bound.found))
    with table.backend.device_scope():
        return Fetched(
            defer(values, [None, table.dim], "unique_rows"),
            defer(found, [None], "found"),
            None if until_bound.rows is None else defer(until_bound.rows, [None], "cache_rows"),
        )


def _of_any_length(tensor: tf.Tensor) -> tf.Tensor:
    """An Identity keeps the shape of its first input, and a group is padded to more than one lookup."""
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
        return ops.refuse(message)

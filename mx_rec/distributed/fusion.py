"""Lets small tensors share one allreduce, though each is handed over in a call of its own.

A bucket is a concatenation with empty inputs, which later calls fill. All of it is computed when any
part is needed. So tensors share one only if they depend on the same inputs and side effects.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mx_rec.compat import devices, graphs, plugin, tf, threads
from mx_rec.compat.sources import SourceFinder
from mx_rec.distributed import reductions

_MOST_MEMBERS = 64
_MOST_TENSOR_BYTES = 2**20
_HARMLESS = ("Variable", "VarHandleOp", "ReadVariableOp", "ResourceGather")
_BOUNDS = ("Placeholder", "Switch", "RefSwitch", "Exit", "RefExit", "Assign", "Apply", "Scatter")
_ATTRIBUTE = "_mx_rec_buckets"


@dataclass(eq=False)
class _Bucket:
    joined: tf.Operation
    result: tf.Tensor
    members: int = 0
    size: int = 0


class _Buckets:
    def __init__(self) -> None:
        self.open: dict[object, _Bucket] = {}
        self.sources = SourceFinder(_is_bound, see_past=())
        self._sessions = 0
        self._has_session = False

    def is_editable(self, graph: tf.Graph) -> bool:
        """A session does not see edits to the ops that it already has."""
        if self._sessions != threads.sessions_created():
            self._sessions = threads.sessions_created()
            self._has_session = bool(graphs.open_sessions(graph))
        return not self._has_session


def _is_bound(op: tf.Operation) -> bool:
    """Whether it must be fed, may not run, or does more than compute."""
    if op.type.startswith(_HARMLESS):
        return False
    return op.op_def.is_stateful or op.type.startswith((*_BOUNDS, "SparseApply"))


def reduced(vector: tf.Tensor, reduction: str, fusion_id: int | None = None) -> tf.Tensor:
    graph, size = vector.graph, vector.shape.num_elements()
    is_small = size is not None and size * vector.dtype.size <= _MOST_TENSOR_BYTES
    if not is_small or graph.building_function or graphs.building_control_flow():
        return reductions.op(vector, reduction)
    buckets = getattr(graph, _ATTRIBUTE, None) or _Buckets()
    setattr(graph, _ATTRIBUTE, buckets)
    if not buckets.is_editable(graph):
        return reductions.op(vector, reduction)
    is_cards = devices.is_flagging(plugin.CARD_OP)
    kind = (reduction, fusion_id, is_cards, vector.dtype, buckets.sources.of(vector))
    bucket = buckets.open.get(kind)
    if bucket is None or bucket.members == _MOST_MEMBERS:
        nothing = np.empty(0, vector.dtype.as_numpy_dtype)
        joined = tf.concat([tf.placeholder_with_default(nothing, [None])] * _MOST_MEMBERS, 0)
        bucket = buckets.open[kind] = _Bucket(joined.op, reductions.op(joined, reduction))
    graphs.replace_input(bucket.joined, bucket.members, vector)
    bucket.members += 1
    bucket.size += size
    return bucket.result[bucket.size - size : bucket.size]

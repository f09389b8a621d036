"""Lets small tensors share one allreduce, though each is handed over in a call of its own.

A bucket is a concatenation with empty places, which later calls fill. All of it is computed when any
part is needed. So tensors share one only if they depend on the same inputs and side effects.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import FrozenSet

import numpy as np

from mx_rec.compat import graphs, tf, threads
from mx_rec.distributed import reductions

_PLACES = 64
_MOST_TENSOR_BYTES = 2**20
_HARMLESS = ("Variable", "VarHandleOp", "ReadVariableOp", "ResourceGather")
_BOUNDS = ("Placeholder", "Switch", "RefSwitch", "Exit", "RefExit", "Assign", "Apply", "Scatter")
_ATTRIBUTE = "_mx_rec_buckets"

_Needs = FrozenSet[tf.Operation]


@dataclass(eq=False)
class _Bucket:
    joined: tf.Operation
    result: tf.Tensor
    members: int = 0
    size: int = 0


class _Buckets:
    def __init__(self) -> None:
        self.open: dict[object, _Bucket] = {}
        self._needs: dict[tf.Operation, _Needs] = {}
        self._sessions = 0
        self._has_session = False

    def is_editable(self, graph: tf.Graph) -> bool:
        """A session does not see edits to the ops that it already has."""
        if self._sessions != threads.sessions_created():
            self._sessions = threads.sessions_created()
            self._has_session = graphs.has_open_session(graph)
        return not self._has_session

    def needs(self, start: tf.Operation) -> _Needs:
        """The nearest ancestors that must be fed, may not run, or do more than compute."""
        known, stack = self._needs, [start]
        while stack:
            op = stack.pop()
            if op in known:
                continue
            if _is_bound(op):
                known[op] = frozenset([op])
                continue
            before = [tensor.op for tensor in op.inputs] + list(op.control_inputs)
            waiting = [other for other in before if other not in known]
            if waiting:
                stack += [op, *waiting]
            else:
                known[op] = max((known[other] for other in before), key=len, default=frozenset())
                for other in before:
                    if not known[other] <= known[op]:
                        known[op] |= known[other]
        return known[start]


def _is_bound(op: tf.Operation) -> bool:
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
    kind = (reduction, fusion_id, vector.dtype, buckets.needs(vector.op))
    bucket = buckets.open.get(kind)
    if bucket is None or bucket.members == _PLACES:
        nothing = np.empty(0, vector.dtype.as_numpy_dtype)
        joined = tf.concat([tf.placeholder_with_default(nothing, [None])] * _PLACES, 0)
        bucket = buckets.open[kind] = _Bucket(joined.op, reductions.op(joined, reduction))
    graphs.replace_input(bucket.joined, bucket.members, vector)
    bucket.members += 1
    bucket.size += size
    return bucket.result[bucket.size - size : bucket.size]

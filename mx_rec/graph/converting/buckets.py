"""`collision_free`: finds the hashes whose buckets can go, since only tables see their results."""

from __future__ import annotations

from typing import Collection, Sequence

from mx_rec.compat import built_models, graphs, tf, walks
from mx_rec.config.arguments import INT64_MAX
from mx_rec.graph.converting.candidates import Candidate
from mx_rec.graph.converting.uses import described
from mx_rec.graph.walk import Op

_HASHES = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
# Ops that hand ids on unchanged: the input that has them, and the output.
_CARRIERS = {
    **dict.fromkeys(("Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile"), (0, 0)),
    **dict.fromkeys(("Slice", "StridedSlice", "Gather", "GatherV2", "GatherNd", "Unique"), (0, 0)),
    **dict.fromkeys(("SparseFillEmptyRows", "SparseReorder"), (1, 1)),
    **{f"SparseSegment{kind}GradV2": (1, 1) for kind in ("Sum", "Mean", "SqrtN")},
    "SparseToDense": (2, 0),
}
_BLIND = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


class _Kept(Exception):
    """The buckets stay. The text says why."""


def find(
    candidates: Sequence[Candidate], fetched: Collection[Op]
) -> tuple[dict[Candidate, list[Op]], dict[Candidate, str]]:
    """The hashes of those whose buckets can go, and for each other one, why its cannot."""
    owners = {
        op: each
        for each in candidates
        for op in (*each.uses.lookups, *(op for rule in each.rules for op in rule.ops))
    }
    hashes, sharers, kept = {}, {}, {}
    for each in candidates:
        try:
            found = _hashes_of(each)
            sharers[each] = {owners[op] for one in found for op in _users(one, owners, fetched)}
            hashes[each] = found
        except _Kept as reason:
            kept[each] = str(reason)
    waiting = list(kept)
    for other in waiting:
        for each in [each for each in hashes if other in sharers[each]]:
            del hashes[each]
            kept[each] = f"'{other.name}' takes the same ids, and keeps them"
            waiting.append(each)
    return hashes, kept


def widen(op: Op) -> None:
    if op.type == "FloorMod":
        graphs.replace_input(op, 1, tf.constant(INT64_MAX, tf.int64))
    else:
        graphs.set_integer(op, "num_buckets", INT64_MAX)


def _hashed(op: Op) -> tuple[tf.Tensor, int] | None:
    """If it is a hash: its result, and its number of buckets."""
    if op.type in _HASHES:
        return op.outputs[0], op.get_attr("num_buckets")
    if op.type == "SparseCross" and op.get_attr("hashed_output"):
        return op.outputs[1], op.get_attr("num_buckets")
    if op.type == "FloorMod" and op.outputs[0].dtype == tf.int64 and op.inputs[1].shape.ndims == 0:
        return op.outputs[0], tf.get_static_value(op.inputs[1])
    return None


def _carried(op: Op) -> tuple[Sequence[int], int]:
    if op.type in ("ConcatV2", "Pack"):
        return range(len(op.inputs) - (op.type == "ConcatV2")), 0
    if op.type == "Cast" and op.inputs[0].dtype == op.outputs[0].dtype:
        return [0], 0
    index, output = _CARRIERS.get(op.type, (None, -1))
    return [] if index is None else [index], output


def _hashes_of(candidate: Candidate) -> list[Op]:
    rows = candidate.shape[0]
    if built_models.saved_as(candidate.variable).shape[0] != rows:
        raise _Kept("it is partitioned")
    if not callable(candidate.initializer):
        raise _Kept("its initializer lists a row for each bucket")
    if candidate.uses.readers:
        raise _Kept(f"{described(candidate.uses.readers[0])} reads it whole")
    graph, found = candidate.variable.graph, []

    def origins(name: str) -> list[str]:
        tensor = graph.get_tensor_by_name(name)
        (inputs, output), hashed = _carried(tensor.op), _hashed(tensor.op)
        if output == tensor.value_index:
            return [tensor.op.inputs[index].name for index in inputs]
        if hashed is None or hashed[0] is not tensor or hashed[1] != rows:
            raise _Kept(f"its ids come from {described(tensor.op)}, which is no hash into its rows")
        found.append(tensor.op)
        return []

    ids = [
        *(op.inputs[1] for op in candidate.uses.lookups),
        *(rule.ids for rule in candidate.rules),
    ]
    walks.reach([tensor.name for tensor in ids], origins)
    return found


def _users(hash_op: Op, tables: Collection[Op], fetched: Collection[Op]) -> list[Op]:
    """The lookups and updates that its results reach, which are among `tables`."""
    found = []

    def onwards(name: str) -> list[str]:
        tensor, later = hash_op.graph.get_tensor_by_name(name), []
        if tensor.op in fetched:
            raise _Kept(f"the model gives out its ids, as '{name}'")
        for op in tensor.consumers():
            inputs, output = _carried(op)
            places = {index for index, given in enumerate(op.inputs) if given is tensor}
            if op in tables:
                found.append(op)
            elif places.issubset(inputs):
                later.append(op.outputs[output].name)
            elif op.type not in _BLIND and not _tests_sign(op):
                raise _Kept(f"{described(op)} also uses its ids")
        return later

    hashed = _hashed(hash_op)
    assert hashed is not None
    walks.reach([hashed[0].name], onwards)
    return found


def _tests_sign(op: Op) -> bool:
    """As `safe_embedding_lookup_sparse` does."""
    is_test = op.type == "GreaterEqual" and op.inputs[1].shape.ndims == 0
    return is_test and tf.get_static_value(op.inputs[1]) == 0

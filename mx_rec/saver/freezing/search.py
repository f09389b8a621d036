"""`top_k` of a frozen table, in ops that every TensorFlow has.

A loop scores a block of rows at a time, so memory does not grow with the table. Blocks come in the
order of their keys, and TopKV2 prefers the earlier of equal values, which makes ties go as they do
in a live table. The loop's functions are built by hand, since what `tf.while_loop` builds depends
on the release and on global switches.
"""

from __future__ import annotations

import math
from typing import Callable, Container, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.compat.devices import HOST
from mx_rec.embedding.keys import NO_KEY
from mx_rec.saver.freezing import strings
from mx_rec.saver.freezing.body import Body, tag_of
from mx_rec.saver.freezing.levels import Level, take
from mx_rec.saver.freezing.lookups import UsedTable
from mx_rec.saver.freezing.stock import Layout, Stored

_BLOCK_VALUES = 2**20  # The most rows' values, and the most scores, in a block.
_LEAST_BLOCK_ROWS = 64


class TaggedSearch(NamedTuple):
    table: UsedTable
    results: tf.NodeDef  # An IdentityN of the scores, the keys, the queries and k.

    @property
    def tables(self) -> list[UsedTable]:
        """The table, and then its strings if those are what it gives."""
        gives_strings = self.results.attr["T"].list.type[1] == tf.string.as_datatype_enum
        return [self.table, *([strings_of(self.table)] if gives_strings else [])]


def strings_of(table: UsedTable) -> UsedTable:
    return UsedTable(strings.name_for(table.name), 1, is_save=False)


def searches_in(body: Body, needed: Container[str] | None = None) -> list[TaggedSearch]:
    """With `needed`, only those among these nodes."""
    tags = ((node, tag_of(node)) for node in body if needed is None or node.name in needed)
    return [
        TaggedSearch(UsedTable(tag["table"], tag["dim"], tag["is_save"]), node)
        for node, tag in tags
        if tag.get("role") == "top_k"
    ]


class _Loop(NamedTuple):
    """What a turn of the loop takes and gives. It changes the first three."""

    start: tf.Tensor
    best_scores: tf.Tensor  # [queries, at most k]
    best_keys: tf.Tensor
    queries: tf.Tensor  # [queries, dim]
    k: tf.Tensor
    block_rows: tf.Tensor
    keys: tf.Tensor  # These two are from `Stored.scan`.
    places: tf.Tensor
    levels: Sequence[Level]


class Searches:
    """Adds searches to the bodies of one graph. Their functions go to its library and `functions`."""

    def __init__(self, graph: tf.GraphDef, functions: dict[str, Body], layout: Layout) -> None:
        self._library, self._functions, self._layout = graph.library, functions, layout

    def bind(self, body: Body, search: TaggedSearch, handles: Sequence[Sequence[str]]) -> None:
        """`handles` has those of each of its `tables`."""
        *old, queries, k = search.results.input[:4]
        new = self.splice(body, search.table.name, handles[0], queries, k)
        for own in handles[1:]:
            new[1] = self.splice_strings(body, search.table.name, own, new[1])
        body.rename_references(dict(zip(old, new)))  # A loop may keep them for its gradient too.

    def splice(
        self, body: Body, table: str, handles: Sequence[str], queries: str, k: str
    ) -> list[str]:
        """Gives references to the scores and the keys."""
        layout, arguments = self._layout, [(queries, tf.float32), (k, tf.int64)]
        built: list[tuple[Stored, _Loop]] = []

        def begin(*tensors: tf.Tensor) -> list[tf.Tensor]:
            stored = layout.open(table, tensors[:-2])
            built.append((stored, _first(stored, table, layout.sizes[table][1], *tensors[-2:])))
            return tf.nest.flatten(built[0][1])

        inputs = body.splice("top_k", begin, [*((h, tf.resource) for h in handles), *arguments])
        ((stored, first),) = built
        loop = tf.NodeDef(name=body.fresh_name("blocks"), op="While", input=inputs, device=HOST)
        for tensor in tf.nest.flatten(first):
            loop.attr["T"].list.type.append(tensor.dtype.as_datatype_enum)
            loop.attr["output_shapes"].list.shape.add(unknown_rank=True)
        loop.attr["cond"].func.name = self._function(
            first, lambda now: [now.start < tf.size(now.keys)], passes_on_the_rest=False
        )
        loop.attr["body"].func.name = self._function(
            first, lambda now: _turn(stored._replace(levels=now.levels), now), True
        )
        body.add(loop)
        output = loop.name if body.function is None else f"{loop.name}:output"
        best = [(f"{output}:1", tf.float32), (f"{output}:2", tf.int64)]
        return body.splice("best", _finished, [*best, *arguments])

    def splice_strings(
        self, body: Body, table: str, handles: Sequence[str], keys: str, as_proto: bool = False
    ) -> str:
        """Gives a reference to the keys' strings. `as_proto` is how our op gives them."""

        def find(*tensors: tf.Tensor) -> list[tf.Tensor]:
            stored = self._layout.open(strings.name_for(table), tensors[:-1])
            found = tf.reshape(stored.find(tf.reshape(tensors[-1], [-1]))[0], tf.shape(tensors[-1]))
            return [
                tf.io.decode_raw(tf.io.serialize_tensor(found), tf.uint8) if as_proto else found
            ]

        return body.splice(
            "strings", find, [*((h, tf.resource) for h in handles), (keys, tf.int64)]
        )[0]

    def _function(
        self, first: _Loop, build: Callable[[_Loop], list[tf.Tensor]], passes_on_the_rest: bool
    ) -> str:
        """Adds a function of the loop's variables, and gives its name."""
        function, scope = self._library.function.add(), self._layout.scope
        name = function.signature.name = f"{scope}_top_k_{len(self._library.function)}"
        body = self._functions[name] = Body(function, scope)
        inputs = [(f"given_{i}", tensor.dtype) for i, tensor in enumerate(tf.nest.flatten(first))]
        dtypes: list[tf.DType] = []

        def typed(*tensors: tf.Tensor) -> list[tf.Tensor]:
            results = build(tf.nest.pack_sequence_as(first, list(tensors)))
            dtypes.extend(result.dtype for result in results)
            return results

        outputs = list(zip(body.splice("turn", typed, inputs), dtypes))
        outputs += inputs[len(outputs) :] if passes_on_the_rest else []
        for argument, dtype in inputs:
            function.signature.input_arg.add(name=argument, type=dtype.as_datatype_enum)
        for i, (reference, dtype) in enumerate(outputs):
            function.signature.output_arg.add(name=f"result_{i}", type=dtype.as_datatype_enum)
            function.ret[f"result_{i}"] = reference
        return name


def _first(stored: Stored, table: str, dim: int, queries: tf.Tensor, k: tf.Tensor) -> _Loop:
    shape = tf.shape(queries)
    fits = tf.equal(tf.reduce_sum(shape[-1:]), dim) & (k >= 0) & (k <= tf.int32.max)
    message = f"top_k of table '{table}' takes queries of shape [..., {dim}] and a count, and got"
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[message, shape, k])]):
        count, k = tf.reduce_prod(shape[:-1]), tf.cast(k, tf.int32)
        flat = tf.reshape(queries, tf.stack([count, dim]))
    keys, places = stored.scan()
    rows = tf.maximum(_BLOCK_VALUES // tf.maximum(count, dim), tf.maximum(k, _LEAST_BLOCK_ROWS))
    none = tf.stack([count, 0])
    return _Loop(
        tf.constant(0),
        tf.fill(none, 0.0),
        tf.fill(none, tf.constant(0, tf.int64)),
        flat,
        k,
        tf.minimum(rows, tf.size(keys)),
        keys,
        places,
        stored.levels,
    )


def _turn(stored: Stored, now: _Loop) -> list[tf.Tensor]:
    length = tf.minimum(now.block_rows, tf.size(now.keys) - now.start)
    # The last block is filled up, since a product of another shape may be rounded in another way.
    entries = now.start + tf.minimum(tf.range(now.block_rows), length - 1)
    rows = stored.rows_at(take(now.places, entries))
    new = tf.raw_ops.MatMul(a=now.queries, b=rows, transpose_b=True)[:, :length]
    scores = tf.concat([now.best_scores, new], 1)
    order = tf.where_v2(tf.is_nan(scores), -math.inf, scores)
    _, chosen = tf.raw_ops.TopKV2(input=order, k=tf.minimum(now.k, tf.shape(scores)[1]))

    chosen, shape = tf.cast(chosen, tf.int64), tf.shape(now.best_keys, out_type=tf.int64)
    query, held = tf.expand_dims(tf.range(shape[0]), 1), shape[1]
    keys = tf.concat([tf.reshape(now.best_keys, [-1]), take(now.keys, entries)], 0)
    at = chosen + held * tf.where_v2(chosen < held, query, shape[0] - 1)
    width = held + tf.cast(length, tf.int64)
    best = take(tf.reshape(scores, [-1]), query * width + chosen)
    return [now.start + length, best, take(keys, at)]


def _finished(
    scores: tf.Tensor, keys: tf.Tensor, queries: tf.Tensor, k: tf.Tensor
) -> list[tf.Tensor]:
    k = tf.cast(k, tf.int32)
    missing = tf.stack([tf.shape(scores)[0], k - tf.shape(scores)[1]])
    shape = tf.concat([tf.shape(queries)[:-1], [k]], 0)
    filled = (
        tf.concat([best, tf.fill(missing, tf.constant(filler, best.dtype))], 1)
        for best, filler in ((scores, -math.inf), (keys, NO_KEY))
    )
    return [tf.stop_gradient(tf.reshape(each, shape)) for each in filled]

"""The state of an updatable model, and the ops that replace it.

One variable holds a *snapshot*: a tuple of every tensor that an update can change. A request reads it
once, which copies nothing. An update builds the next beside it, sharing what it leaves alone, and
assigns that. So a request takes no lock, and an update that fails has changed nothing.

A table is three levels. Changes are merged into the newest. A level sinks into the one below it once
merging into it has cost about as much as that will, so a large level is rewritten only rarely.
"""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.embedding.keys import NO_KEY
from mx_rec.saver.checkpoint import SavedTable
from mx_rec.saver.freezing import levels, strings
from mx_rec.saver.freezing.encodings import Encoding
from mx_rec.saver.freezing.levels import Level
from mx_rec.saver.freezing.stock import Layout, Part, Stored
from mx_rec.saver.freezing.values import Value
from mx_rec.saver.layouts import versions

_LEVELS = 3
# A level sinks once merges into it have written one part in so many of the level below. The newest
# sinks early, since each key of a request is searched for in it.
_PARTS_TO_SPEND = {1: 1, 2: 16}
# It also sinks once it holds one part in so many of the first level, which bounds its memory.
_PARTS_TO_HOLD = 8


class Dense(NamedTuple):
    """A dense variable, which may be one partition of a saved tensor."""

    value: Value
    tensor: str
    part: str  # As RestoreV2 takes it.


class SavedTensor(NamedTuple):
    full_name: str
    dtype: tf.DType
    shape: tuple[int, ...]
    version: str


class _Table(NamedTuple):
    levels: list[Level]
    spent: list[tf.Tensor]  # For each level, the entries that merges into it have written.


class UpdatableLayout(Layout):
    """Every table is in the snapshot. The variables files hold what it starts from."""

    def __init__(
        self,
        scope: str,
        suffix: str,
        sizes: Mapping[str, tuple[int, int]],
        encodings: Mapping[str, Encoding],
        saved: Mapping[str, SavedTable],
    ) -> None:
        super().__init__(scope, suffix, sizes, encodings)
        self.saved = {name: saved[name] for name in sizes if name in saved}
        self.state = Part(f"{scope}/snapshot{suffix}", tf.variant, [])

    def variables(self) -> list[Part]:
        return [self.state]

    def handle_names(self, table: str) -> list[str]:
        return [self.state.name]

    def open(self, table: str, handles: Sequence[tf.Tensor]) -> Stored:
        _, tables = self.split(read(*handles))
        return Stored(self.unpack(table, tables[table]).levels, self.encoding_of(table))

    def split(self, snapshot: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """The tuple of versions and dense values, and each table's."""
        rest, *tables = _unpacked(snapshot, [(tf.variant, [])] * (1 + len(self.sizes)))
        return rest, dict(zip(self.sizes, tables))

    def unpack(self, table: str, packed: tf.Tensor) -> _Table:
        fields = [(part.dtype, [None, *part.shape[1:]]) for part in self.saved_parts(table)]
        tensors = _unpacked(packed, fields * _LEVELS + [(tf.int64, [])] * _LEVELS)
        of_levels = [Level(*tensors[3 * i : 3 * i + 3]) for i in range(_LEVELS)]
        return _Table(of_levels, tensors[-_LEVELS:])

    def empty_level(self, table: str) -> Level:
        encoding = self.encoding_of(table)
        return levels.empty(encoding.dtype, encoding.width(self.sizes[table][1]))


class Snapshots:
    """Builds the ops on one graph's snapshot."""

    def __init__(
        self,
        layout: UpdatableLayout,
        dense: Sequence[Dense],
        tensors: Mapping[str, SavedTensor],
        seeded: Sequence[str],
    ) -> None:
        """The graph computes initial rows for the tables that are `seeded`, from their seeds."""
        self.layout, self.dense, self._tensors, self._seeded = layout, dense, tensors, seeded
        self._names = [*layout.saved, *tensors]

    def first(self, tables: Mapping[str, Level], dense: Sequence[tf.Tensor]) -> tf.Tensor:
        known = [versions.of_table(table) for table in self.layout.saved.values()]
        known += [tensor.version for tensor in self._tensors.values()]
        zero = tf.constant(0, tf.int64)
        packed = [
            _pack(
                [tables[name], *[self.layout.empty_level(name)] * (_LEVELS - 1)], [zero] * _LEVELS
            )
            for name in self.layout.sizes
        ]
        return _packed([_packed([tf.constant(known, tf.string), *dense]), *packed])

    def dense_of(self, snapshot: tf.Tensor) -> list[tf.Tensor]:
        return self._rest_of(self.layout.split(snapshot)[0])[1:]

    def _rest_of(self, rest: tf.Tensor) -> list[tf.Tensor]:
        fields = [(one.value.dtype, one.value.shape) for one in self.dense]
        return _unpacked(rest, [(tf.string, [len(self._names)]), *fields])

    def describe(self, state: tf.Tensor) -> dict[str, tf.Tensor]:
        """The outputs of the signature that gives versions."""
        return {
            "format": tf.constant(versions.SIGNATURES_VERSION),
            "tables": tf.constant(list(self.layout.saved), tf.string),
            "with_strings": tf.constant(
                list(map(self.layout.has_strings, self.layout.saved)), tf.bool
            ),
            "variables": tf.constant(list(self._tensors), tf.string),
            "full_names": tf.constant([t.full_name for t in self._tensors.values()], tf.string),
            "versions": self._rest_of(self.layout.split(read(state))[0])[0],
        }

    def inputs(self) -> dict[str, tf.TensorSpec]:
        """Of the signature that updates."""
        count, tables = len(self._names), self.layout.saved
        fields = {name: ([count], tf.string) for name in ("since", "until")}
        fields["seeds"] = [len(tables)], tf.string
        specs = {name: tf.TensorSpec(*field) for name, field in fields.items()}
        for i, (name, table) in enumerate(tables.items()):
            specs[f"keys_{i}"] = specs[f"evicted_{i}"] = tf.TensorSpec([None], tf.int64)
            specs[f"rows_{i}"] = tf.TensorSpec([None, table.dim], tf.float32)
            if self.layout.has_strings(name):
                specs[f"strings_{i}"] = tf.TensorSpec([None], tf.string)
        for i, tensor in enumerate(self._tensors.values()):
            specs[f"variable_{i}"] = tf.TensorSpec([None, *tensor.shape], tensor.dtype)
        return specs

    def update(
        self, state: tf.Tensor, given: Mapping[str, tf.Tensor], copies: Sequence[tf.Tensor] = ()
    ) -> dict[str, tf.Tensor]:
        """Updates take turns. `copies` are the dense variables' handles, if they are to follow."""
        inputs = {
            name: tf.ensure_shape(given[name], spec.shape, name=name)
            for name, spec in self.inputs().items()
        }
        mutex = tf.raw_ops.MutexV2(shared_name=f"{self.layout.scope}/updates")
        lock = tf.raw_ops.MutexLock(mutex=mutex)
        with tf.control_dependencies([lock]):
            snapshot = read(state)
        held = self._rest_of(self.layout.split(snapshot)[0])[0]
        is_new = ~tf.reduce_all(tf.equal(held, inputs["until"]))
        with tf.control_dependencies(self._checks(inputs, held, is_new)):
            is_new = tf.identity(is_new)
        after = either(is_new, lambda taken: self._next(taken, inputs), snapshot, snapshot)
        done = [tf.raw_ops.AssignVariableOp(resource=state, value=after)]
        for handle, value in zip(copies, self.dense_of(after) if copies else ()):
            done.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
        with tf.control_dependencies(done):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([released]):
            return {"applied": tf.identity(is_new)}

    def _checks(
        self, inputs: Mapping[str, tf.Tensor], held: tf.Tensor, is_new: tf.Tensor
    ) -> list[tf.Operation]:
        names, count = tf.constant(self._names, tf.string), len(self.layout.saved)
        checks = [
            _refuse_any(
                is_new & tf.not_equal(held, inputs["since"]),
                names,
                "These changes start from other values than the model has. Export them with "
                "--since the checkpoint that it is at. It differs in: ",
            )
        ]
        if self._tensors:
            given = [inputs[f"variable_{i}"] for i in range(len(self._tensors))]
            counts = tf.stack([tf.shape(one)[0] for one in given])
            differs = tf.not_equal(inputs["since"], inputs["until"])[count:]
            is_wrong = (counts > 1) | (differs & tf.equal(counts, 0))
            checks.append(_refuse_any(is_wrong, names[count:], "Give one new value of each of: "))
        for i, (name, table) in enumerate(self.layout.saved.items()):
            if name in self._seeded and table.seed is not None:
                is_same = tf.equal(inputs["seeds"][i], ["", versions.seed_of(table)])
                reason = f"Table {name} has another seed for its initial rows. Freeze it again."
                checks.append(_require(tf.reduce_any(is_same), reason))
        return checks

    def _next(self, snapshot: tf.Tensor, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        rest, tables = self.layout.split(snapshot)
        for i, name in enumerate(self.layout.saved):
            columns = {name: inputs[f"rows_{i}"]}
            if self.layout.has_strings(name):
                columns[strings.name_for(name)] = tf.expand_dims(inputs[f"strings_{i}"], 1)
            for own, rows in columns.items():
                level = self._level_of(own, inputs[f"keys_{i}"], rows, inputs[f"evicted_{i}"])
                tables[own] = self._with_changes(own, tables[own], level)
        numbers = {name: i for i, name in enumerate(self._tensors)}
        dense = [
            _value_from(inputs[f"variable_{numbers[one.tensor]}"], one.part, old)
            for one, old in zip(self.dense, self._rest_of(rest)[1:])
        ]
        return _packed([_packed([inputs["until"], *dense]), *tables.values()])

    def _level_of(self, name: str, keys: tf.Tensor, rows: tf.Tensor, evicted: tf.Tensor) -> Level:
        encoding, start = self.layout.encoding_of(name), f"The changes of table {name} have"
        is_paired = tf.equal(tf.size(keys), tf.shape(rows)[0])
        checks = [_require(is_paired, f"{start} not one row for each key.")]
        if encoding.limit:
            reason = f"{start} a value that does not fit: {encoding.limit}. {encoding.remedy}"
            checks.append(_require(encoding.fits(rows), reason))
        level = levels.of_changes(keys, encoding.encode(rows), evicted)
        listed = level.keys[:-1]
        is_distinct = ~tf.reduce_any(tf.equal(listed[1:], listed[:-1]))
        checks.append(_require(is_distinct, f"{start} a key twice."))
        checks.append(_require(~tf.reduce_any(tf.equal(listed, NO_KEY)), f"{start} key -1."))
        with tf.control_dependencies(checks):
            return level._replace(keys=tf.identity(level.keys))

    def _with_changes(self, name: str, packed: tf.Tensor, changes: Level) -> tf.Tensor:
        packed = _merge_into(self.layout.unpack(name, packed), _LEVELS - 1, changes)
        for depth in reversed(range(1, _LEVELS)):

            def sunk(taken: tf.Tensor, depth: int = depth) -> tf.Tensor:
                table = self.layout.unpack(name, taken)
                newer, table.levels[depth] = table.levels[depth], self.layout.empty_level(name)
                table.spent[depth] = tf.constant(0, tf.int64)
                return _merge_into(table, depth - 1, newer)

            table = self.layout.unpack(name, packed)
            is_due = table.spent[depth] * _PARTS_TO_SPEND[depth] >= _size(table.levels[depth - 1])
            is_due |= _size(table.levels[depth]) * _PARTS_TO_HOLD > _size(table.levels[0])
            packed = either(is_due, sunk, packed, packed)
        return packed


def read(state: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=state, dtype=tf.variant)


def _packed(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """An optional serves as a tuple: it shares its tensors, and does not copy them."""
    return tf.raw_ops.OptionalFromValue(components=list(tensors))


def _unpacked(packed: tf.Tensor, fields: Sequence[tuple[tf.DType, object]]) -> list[tf.Tensor]:
    dtypes, shapes = [dtype for dtype, _ in fields], [tf.TensorShape(shape) for _, shape in fields]
    return list(
        tf.raw_ops.OptionalGetValue(optional=packed, output_types=dtypes, output_shapes=shapes)
    )


def _pack(of_levels: Sequence[Level], spent: Sequence[tf.Tensor]) -> tf.Tensor:
    return _packed([*(tensor for level in of_levels for tensor in level), *spent])


def _size(level: Level) -> tf.Tensor:
    return tf.size(level.keys, out_type=tf.int64)


def _merge_into(table: _Table, depth: int, newer: Level) -> tf.Tensor:
    table.levels[depth] = levels.merged(table.levels[depth], newer, is_oldest=depth == 0)
    table.spent[depth] += _size(table.levels[depth])
    return _pack(*table)


def either(
    condition: tf.Tensor,
    build: Callable[[tf.Tensor], tf.Tensor],
    given: tf.Tensor,
    other: tf.Tensor,
) -> tf.Tensor:
    """`build(given)`, whose ops run only if `condition` holds, or else `other`."""
    built = build(tf.raw_ops.Switch(data=given, pred=condition)[1])
    return tf.raw_ops.Merge(inputs=[tf.raw_ops.Switch(data=other, pred=condition)[0], built])[0]


def _value_from(given: tf.Tensor, part: str, old: tf.Tensor) -> tf.Tensor:
    """`given` stacks one new value of a whole tensor, or none."""
    where = []
    for extent in part.split()[-1].split(":") if part else ():
        start, length = (0, None) if extent == "-" else map(int, extent.split(","))
        where.append(slice(start, None if length is None else start + length))
    return either(tf.shape(given)[0] > 0, lambda taken: taken[(0, *where)], given, old)


def _require(condition: tf.Tensor, otherwise: str | tf.Tensor) -> tf.Operation:
    return tf.raw_ops.Assert(condition=condition, data=[tf.convert_to_tensor(otherwise)])


def _refuse_any(is_wrong: tf.Tensor, names: tf.Tensor, reason: str) -> tf.Operation:
    wrong = tf.raw_ops.ReduceJoin(
        inputs=tf.gather_nd(names, tf.where(is_wrong)), reduction_indices=[0], separator=", "
    )
    return _require(~tf.reduce_any(is_wrong), tf.strings.join([reason, wrong]))

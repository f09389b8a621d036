"""Carries a conversion out: builds the tables, and leads every use of their variables to them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mx_rec.backends.base import OptimizerSpec
from mx_rec.compat import built_models, graphs, tf, variables, walks
from mx_rec.config import conversion
from mx_rec.config.conversion import ConversionOptions
from mx_rec.graph.converting import buckets, checkpoints, rules
from mx_rec.graph.converting.candidates import Candidate
from mx_rec.graph.converting.planning import Conversion, Replacement
from mx_rec.graph.converting.rules import Rule
from mx_rec.graph.converting.uses import GATHERS, IS_INITIALIZED, Uses
from mx_rec.graph.walk import Op
from mx_rec.native import ops
from mx_rec.v1.creation import create_table
from mx_rec.v1.lookups import updates
from mx_rec.v1.lookups.lookup import sparse_lookup
from mx_rec.v1.model import cache_rows, graph_model
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import restoring, warm_start
from mx_rec.v1.variable import add_slot


def apply(graph: tf.Graph, planned: Conversion, options: ConversionOptions) -> None:
    if not planned.replacements:
        return
    model = graph_model.of(graph)
    model.check_editable("convert the model")
    fields = [uses for each in planned.replacements for uses in each.candidate.fields]
    model.replaced_saves.update(op for uses in fields for op in uses.saves)
    stand_ins: dict[Op, Op] = {}  # For the ops that others wait for.
    with graphs.top_level(graph), tf.device(None), graph.colocate_with(None, ignore_existing=True):
        with tf.name_scope("mx_rec/"):
            editors = [_Editor(each, options, stand_ins) for each in planned.replacements]
            # The rows of one lookup may give the ids of another.
            by_op = {op: editor for editor in editors for op in editor.candidate.uses.lookups}
            for editor in editors:
                editor.replace_whole_reads()
            for op in planned.survey.sorted(by_op):
                by_op[op].replace_lookup(op)
            for editor in editors:
                if editor.candidate.is_trained:
                    editor.replace_updates()
            _redirect_waits(fields, stand_ins)
            for editor in editors:
                editor.retire()
        _leave_collections(graph, fields)
        with tf.name_scope(None):
            _rebuild_savers(editors, fields)


class _Editor:
    """Of one variable."""

    def __init__(
        self, planned: Replacement, options: ConversionOptions, stand_ins: dict[Op, Op]
    ) -> None:
        candidate = self.candidate = planned.candidate
        self._stand_ins = stand_ins
        self._results: dict[Op, tf.Tensor] = {}
        self._trained_ids: set[tuple[Op, int]] = set()
        table = self.table = create_table(
            tf.int64,
            candidate.dim,
            planned.table,
            candidate.initializer,
            *planned.sizes,
            ssd_data_path=options.ssd_data_path,
            value_dtype=tf.as_dtype(options.value_dtype),
        )
        graph_model.of(table.graph).configure(table, "convert to", reads_initial_rows=True)
        self._slots = {
            op: add_slot(table, slot.name, slot.initial_value)
            for op, slot in candidate.slots.items()
            if candidate.is_trained
        }
        for op in candidate.hashes:
            buckets.widen(op)
        _take_rows(table, planned)

    def replace_whole_reads(self) -> None:
        candidate = self.candidate
        for uses in candidate.fields:
            for op in uses.measures:
                self._replace(op, self._measure(op))
        if candidate.uses.readers:
            every = tf.range(candidate.shape[0], dtype=tf.int64)
            rows = sparse_lookup(self.table, every, is_train=False)
            whole = tf.reshape(rows, candidate.shape)
            for op in candidate.uses.readers:
                for index, tensor in enumerate(list(op.inputs)):
                    if tensor.op in candidate.uses.views:
                        graphs.replace_input(op, index, whole)

    def _measure(self, op: Op) -> tf.Tensor:
        if op.type in IS_INITIALIZED:
            return tf.is_variable_initialized(self.table.variable)
        shape = self.candidate.shape
        value = np.prod(shape) if op.type == "Size" else np.array(shape)
        return tf.constant(value.astype(op.outputs[0].dtype.as_numpy_dtype))

    def replace_lookup(self, op: Op) -> None:
        ids, row = op.inputs[1], self.candidate.shape[1:]
        trained = self.candidate.rules.values() if self.candidate.is_trained else ()
        is_train = any(op in before for before in trained)
        path = walks.reach([op], lambda one: [t.op for t in list(one.inputs)[:1]])
        with tf.control_dependencies([before for one in path for before in one.control_inputs]):
            rows = self._lookup(ids, is_train)
        if len(row) != 1:
            shape = tf.concat([tf.shape(ids), tf.constant(row, tf.int32)], 0)
            rows = tf.reshape(rows, shape)
            rows.set_shape(ids.shape.concatenate(row))
        self._results[op] = rows
        if op.type in GATHERS:
            self._replace(op, rows)
        if op.type != "ResourceGather":  # It now picks from the rows, and so can still be fetched.
            places = tf.reshape(tf.range(tf.size(ids)), tf.shape(ids))
            graphs.replace_input(op, 0, _of_any_length(tf.reshape(rows, [-1, *row])))
            graphs.replace_input(op, 1, tf.cast(places, ids.dtype.base_dtype))

    def _lookup(self, ids: tf.Tensor, is_train: bool) -> tf.Tensor:
        with self.table.backend.host_scope():
            keys = tf.cast(ids, tf.int64)
            with tf.control_dependencies(
                [] if self.candidate.is_collision_free else [self._in_range(keys)]
            ):
                keys = tf.identity(keys)
        if is_train:
            self._trained_ids |= cache_rows.same_keys(keys)
        return sparse_lookup(self.table, keys, is_train=is_train, is_grad=False)

    def _in_range(self, keys: tf.Tensor) -> Op:
        """It fails as a gather does on a CPU, and in stock ops, which a frozen model keeps."""
        rows, least, most = self.candidate.shape[0], tf.reduce_min(keys), tf.reduce_max(keys)
        message = (
            f"An id of '{self.candidate.name}' is not in [0, {rows}). The least and the largest:"
        )
        return tf.raw_ops.Assert(
            condition=(least >= 0) & (most < rows), data=[message, least, most]
        )

    def replace_updates(self) -> None:
        """The gradient is the graph's own, however it was clipped or scaled, and it comes by id."""
        for rule in self.candidate.rules:
            ids = self._current(rule.ids)
            if not self._trained_ids & cache_rows.same_keys(ids):
                self._lookup(ids, is_train=True)
        for rule, lookups in self.candidate.rules.items():
            waits = [before for op in rule.ops for before in op.control_inputs]
            waits = [before for before in waits if before not in rule.ops]
            waits += [self._results[op] for op in lookups]
            with self.table.backend.device_scope(), tf.control_dependencies(waits):
                values = tf.reshape(self._current(rule.gradient), [-1, self.table.dim])
            done = self._update(rule, tf.IndexedSlices(values, self._current(rule.ids)))
            self._stand_ins.update(dict.fromkeys(rule.ops, done))

    def _current(self, value: Any) -> Any:
        """An input of an update may itself be a lookup that has been replaced."""
        op = getattr(value, "op", None)
        return self._stand_ins[op].outputs[0] if op in self._stand_ins else value

    def _update(self, rule: Rule, gradient: tf.IndexedSlices) -> Op:
        table, slots = self.table, [self._slots[op] for op in rule.slots.values()]
        if rule.algorithm is None:
            again = functools.partial(_again, rule, table, slots)
            return updates.with_stock_ops(table, gradient, again)
        request = updates.request(table, gradient, slots)
        with table.backend.host_scope():
            parameters = [tf.reshape(self._current(value), []) for value in rule.parameters]
        with updates.by_backend([table]):
            return table.sharding.update(
                OptimizerSpec(rule.algorithm, parameters, False), [request]
            )

    def retire(self) -> None:
        """Whatever still needs a variable fails, and so neither allocates it nor gets a wrong number."""
        for uses in self.candidate.fields:
            for op in uses.summaries:
                self._replace(op, tf.constant(""))  # An empty Summary.
            message = (
                f"The variable '{uses.variable.op.name}' was converted into table "
                f"'{self.table.table_name}', and can no longer be run or fetched. Fetch a "
                "tf.identity of a lookup in its place, or keep the variable with `exclude`."
            )
            with self.table.backend.host_scope():
                graphs.add_control_input(uses.variable.op, ops.fail(message))
            values = [tensor for view in uses.views for tensor in view.outputs]
            for tensor in (*values, *uses.initial_tensors()):
                tensor.graph.prevent_feeding(tensor)
            for op in _initializers(uses):
                _wait_for(op, [self.table.variable.initializer])

    def _replace(self, op: Op, tensor: tf.Tensor) -> None:
        self._stand_ins[op] = tensor.op
        (old,) = op.outputs
        op.graph.prevent_feeding(old)  # Nothing would see what is fed.
        for user in set(old.consumers()):
            for index, given in enumerate(list(user.inputs)):
                if given is old:
                    graphs.replace_input(user, index, tensor)


def _of_any_length(rows: tf.Tensor) -> tf.Tensor:
    """An input is replaced only by one whose shape may be the same."""
    return tf.placeholder_with_default(rows, [None, *rows.shape.as_list()[1:]])


def _again(
    rule: Rule,
    table: Table,
    slots: list[tf.Variable],
    gradient: tf.IndexedSlices,
    weights: tf.Variable,
) -> Any:
    """The optimizer's own op, on the cache."""
    op = rule.ops[0]
    slots = [variables.beside(weights, slot) for slot in slots]
    given = {**rules.inputs_of(op), **dict(zip(rules.slot_inputs(op), slots))}
    given.update(var=weights, grad=gradient.values, indices=gradient.indices)
    flags = {each.name: op.get_attr(each.name) for each in op.op_def.attr if each.type == "bool"}
    with table.backend.device_scope():
        return getattr(tf.raw_ops, rule.kind)(**given, **flags).op


def _take_rows(table: Table, planned: Replacement) -> None:
    """From a checkpoint that has the variable, under any Saver, and from the variable's warm start."""
    candidate, start = planned.candidate, planned.warm_start
    variable = candidate.variable

    def manifest(tensors: Any) -> bytes:
        slots = zip(table.config.layout.slots, candidate.slots)
        named = {field.name: tensors[op] for field, op in slots if op in tensors}
        return checkpoints.manifest(
            table.table_name, table.dim, variable, tensors[variable.op], named
        )

    if not candidate.is_collision_free:
        own = {u.variable.op: built_models.saved_as(u.variable).name for u in candidate.fields}
        restoring.or_from_variable(table, manifest(own))
    if start is not None:
        saved = warm_start.find(start.prefix, _table_there(candidate, start.tensors[variable.op]))
        entry = manifest(start.tensors) if saved is None else saved.manifest
        restoring.start_from(table, start.prefix, entry, with_slots=len(start.tensors) > 1)


def _table_there(candidate: Candidate, name: str) -> str:
    """What a conversion made of the variable, or of this partition of it, under another name."""
    part = candidate.name[len(built_models.saved_as(candidate.variable).name) :]
    return conversion.table_name(name + part, candidate.is_collision_free)


def _initializers(uses: Uses) -> set[Op]:
    current = uses.variable.initializer
    return {op for op in (uses.initializer, getattr(current, "op", current)) if op is not None}


def _wait_for(old: Op, new: list[Op]) -> None:
    """Makes the ops that wait for `old` wait for these."""
    for user in list(graphs.control_consumers(old)):
        others = [before for before in user.control_inputs if before is not old]
        graphs.set_control_inputs(user, [*others, *new])


def _redirect_waits(fields: list[Uses], stand_ins: dict[Op, Op]) -> None:
    """To wait for a read of a variable is to wait for what that waits for, such as an update."""
    views = [view for uses in fields for view in uses.views]
    for view in reversed(views):
        _wait_for(view, walks.before(view))
    for old, new in stand_ins.items():
        _wait_for(old, [new])


def _leave_collections(graph: tf.Graph, fields: list[Uses]) -> None:
    gone = {id(uses.variable) for uses in fields}
    gone.update(id(op.outputs[0]) for uses in fields for op in uses.summaries)
    for key in graph.get_all_collection_keys():
        items = graph.get_collection_ref(key)
        items[:] = [x for x in items[:] if gone.isdisjoint(map(id, built_models.parts_of(x)))]


def _rebuild_savers(editors: list[_Editor], fields: list[Uses]) -> None:
    gone = {id(uses.variable) for uses in fields}
    for saver in dict.fromkeys(saver for editor in editors for saver in editor.candidate.savers):
        listed = {id(variable) for _, variable in built_models.listed_in(saver)}
        added = [each.table.variable for each in editors if id(each.candidate.variable) in listed]
        built_models.rebuild(saver, gone, added)

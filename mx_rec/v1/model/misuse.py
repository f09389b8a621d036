"""Stops the ops that take a table's cache, or a slot of it, for a matrix with a row for each key.

Each op that is built on one is judged then and there, so no hook is needed. One that would give or
store a wrong number gets a control input that fails, with the remedy. It does no harm unless it is
run. A statistic cannot be told from a mistake until its use is known: it is stopped too, and set
free once a summary or a print is built on it. In a program that lists its global variables, as one
does to log them all, it is also set free once it comes down to one number.

The variable of a 16-bit table holds no numbers at all, so even a statistic of it stays stopped.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Callable, Iterator, Sequence

from mx_rec.compat import callers, consumers, functions, graphs, tf
from mx_rec.compat.walks import reach
from mx_rec.log import logger
from mx_rec.native import checkpoint_ops, ops
from mx_rec.v1.model import cache_rows
from mx_rec.v1.model.table import Table

HOW_TO_WRITE = (
    "To give keys rows, run table.assign(keys, rows). To start from trained vectors, write them "
    "with mx_rec.saver.checkpoint.TableWriter, and warm-start or restore the table. To copy a "
    "table, save it with a Saver and restore it."
)
_NOT_A_MATRIX = (
    "is a cache: which key a row holds changes from step to step, and most keys have none"
)

# Op types. These say nothing of any key's row.
_BLIND = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "IsVariableInitialized")
_BLIND_CHECKS = ("IsFinite", "IsNan", "IsInf")
# These hand an input on, and so do the same with "Ref" before them.
_PASSING = ("Identity", "IdentityN", "StopGradient", "CheckNumerics", "Print")
_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration")
_SHOWING = ("Print", "PrintV2", "Assert", "SaveV2")
_FED = ("Placeholder", "PlaceholderWithDefault")
_VARIABLES = ("VariableV2", "VarHandleOp", "ReadVariableOp")
WRITES_ROWS = ("Scatter", "SparseApply")
WRITES_ALL = ("Assign", "Apply")
_WRITES = (*WRITES_ROWS, *WRITES_ALL, "StridedSliceAssign")
_PICKS_ROWS = ("Gather", "MatMul", "BatchMatMul", "Einsum", "SparseSegment", "SparseTensorDense")
_ELEMENTWISE = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "Pow", "Maximum", "Minimum", "Abs", "Neg")
_POWERS = ("Sqrt", "Rsqrt", "Square")


@dataclass(frozen=True, eq=False)
class _Source:
    """What a tensor is computed from."""

    table: Table
    field: tf.Variable
    is_whole: bool  # It is the field itself, and no statistic of it.
    is_updated: bool = False  # It is what an update's scatter gave, and so from after the swap.


class MisuseGuard:
    """Watches one graph."""

    def __init__(self) -> None:
        self.outputs: dict[str, dict[int, _Source]] = {}  # By their op's name.
        self.statistics: dict[tf.Operation, tf.Operation] = {}  # Each with the op that stops it.
        self.is_trusted = False
        self.updated: Table | None = None
        self.is_listed = False
        self._is_unpacking = False
        self._stand_ins: Sequence[tf.Variable] = ()  # Of the update that is being built.
        self._reported: set[str] = set()

    def watch(self, table: Table, field: tf.Variable) -> None:
        if not self.outputs:
            consumers.watch(table.graph, self.outputs, self.judge)
            callers.watch_global_variables(table.graph, self.note_listing)
        for tensor in (field.op.outputs[0], field.value(), field.initial_value):
            self.note(tensor, _Source(table, field, is_whole=True))
            table.graph.prevent_feeding(tensor)

    @contextlib.contextmanager
    def standing_in(self, table: Table, stand_ins: Sequence[tf.Variable]) -> Iterator[None]:
        """For building an update of these in the place of the table's fields, under the same rules."""
        for field in stand_ins:
            for tensor in (field.op.outputs[0], field.value()):
                self.note(tensor, _Source(table, field, is_whole=True))
        before, self._stand_ins = self._stand_ins, stand_ins
        try:
            yield
        finally:
            self._stand_ins = before

    @contextlib.contextmanager
    def unpacking(self) -> Iterator[None]:
        """For building a gather of a 16-bit table's words, whose caller widens them."""
        self._is_unpacking = True
        try:
            yield
        finally:
            self._is_unpacking = False

    @contextlib.contextmanager
    def trusted(self) -> Iterator[None]:
        """For building our own ops, which know what each row of a cache holds."""
        before, self.is_trusted = self.is_trusted, True
        try:
            yield
        finally:
            self.is_trusted = before

    @contextlib.contextmanager
    def updating(self, table: Table) -> Iterator[None]:
        """For building an optimizer's update, which may scatter into the rows of its gradient."""
        before, self.updated = self.updated, table
        try:
            yield
        finally:
            self.updated = before

    def note_listing(self) -> None:
        self.is_listed = True

    def source_of(self, tensor: tf.Tensor) -> _Source | None:
        return self.outputs.get(tensor.op.name, {}).get(tensor.value_index)

    def note(self, tensor: tf.Tensor, source: _Source | None) -> None:
        if source is not None:
            self.outputs.setdefault(tensor.op.name, {})[tensor.value_index] = source

    def judge(self, op: tf.Operation) -> None:
        sources = [self.source_of(tensor) for tensor in op.inputs]
        source = next(filter(None, sources), None)
        if source is None or self.is_trusted or op.type in _BLIND:
            return
        if self._stops_words(op, sources) or op.type in _BLIND_CHECKS:
            return
        if _only_shows(op):
            # A Print hands its first input on, and shows only the others.
            self._free(op.inputs[1:] if op.type == "Print" else op.inputs)
        if op.type.replace("Ref", "", 1) in _PASSING + _CONTROL_FLOW:
            self._pass_on(op, sources)
        elif not _only_shows(op) and not self._is_part_of_update(op, source):
            writes = sources[0] is not None and op.type.startswith(_WRITES)
            refusal = self._stop(op, source, writing_message if writes else _reading_message)
            if self._may_be_statistic(op, source):
                self.statistics[op] = refusal
                for output in op.outputs:
                    self.note(output, replace(source, is_whole=False))
                if self.is_listed and all(output.shape.ndims == 0 for output in op.outputs):
                    self._free(op.outputs)
                    self._report(op, source.table)

    def _stops_words(self, op: tf.Operation, sources: Sequence[_Source | None]) -> bool:
        """Stops `op` if it takes packed words for numbers, or a field in the place of its stand-in."""
        is_passing = op.type.replace("Ref", "", 1) in _PASSING + _CONTROL_FLOW
        is_judged_later = (is_passing and op.type != "Print") or op.type.startswith(_WRITES)
        if is_judged_later and not self._stand_ins:
            return False
        for source in filter(None, sources):
            table = source.table
            is_words = table.is_packed and source.field is table.variable and not self._is_unpacking
            if is_words or any(each.original is source.field for each in self._stand_ins):
                self._stop(op, source, _packed_message)
                return True
        return False

    def _stop(
        self, op: tf.Operation, source: _Source, explain: Callable[[Table, str], str]
    ) -> tf.Operation:
        table, field = source.table, source.field
        message = explain(table, f"'{op.name}' ({op.type})")
        with op.graph.as_default():
            with op.graph.colocate_with(None, ignore_existing=True), table.backend.host_scope():
                with tf.name_scope(f"{op.name}/refused/"):
                    refusal = ops.fail(message)
            graphs.add_control_input(op, refusal)
            # An If takes its inputs ahead of its control inputs, and would find them uninitialized.
            for index, tensor in enumerate(op.inputs if op.type in ("If", "StatelessIf") else ()):
                if tensor.op is field.op:
                    with tf.device(field.device), tf.control_dependencies([refusal]):
                        held = tf.identity(tensor, name=f"{op.name}/held")
                    self.note(held, _Source(table, field, is_whole=True))
                    graphs.replace_input(op, index, held)
        return refusal

    def _report(self, statistic: tf.Operation, table: Table) -> None:
        if table.table_name not in self._reported:
            self._reported.add(table.table_name)
            logger.warning(
                "'%s' is no statistic of all the rows of table '%s', whose variable %s.",
                statistic.name,
                table.table_name,
                _NOT_A_MATRIX,
            )

    def _pass_on(self, op: tf.Operation, sources: list[_Source | None]) -> None:
        if op.type.endswith("Merge"):
            sources = [next(filter(None, sources))]
        elif op.type.endswith("Switch"):
            sources = sources[:1] * 2
        for output, source in zip(op.outputs, sources):
            self.note(output, source)

    def _is_part_of_update(self, op: tf.Operation, source: _Source) -> bool:
        """Whether `op` reads or writes at a gradient's own indices, or is a Saver's for a slot."""
        # What is computed from the whole field may be from before the step's swap.
        if not source.is_whole:
            return False
        table = source.table
        if op.type.startswith(WRITES_ROWS) and self.updated is table:
            indices = [tensor for tensor in op.inputs if tensor.dtype.is_integer]
            if cache_rows.are_named_by(table, indices[0]):
                self.note(op.outputs[0], replace(source, is_updated=True))
                return True
        is_elementwise = op.type in _ELEMENTWISE + _POWERS and self.updated is table
        if is_elementwise and all(map(self._is_updated_or_one_number, op.inputs)):
            self.note(op.outputs[0], source)
            return True
        if op.type.startswith("Gather") and cache_rows.are_named_by(table, op.inputs[1]):
            # On another device it would read a copy, which may be from before the swap.
            consumers.place(op, source.field.device)
            if self.updated is not table:
                index = [id(field) for field in table.fields].index(id(source.field))
                with self.trusted():
                    table.backend.swapper.serve_gather(
                        table.table_name, table.batch_handle, index, op
                    )
            return True
        return op.type == "Assign" and _restores_table_too(op, table)

    def _is_updated_or_one_number(self, tensor: tf.Tensor) -> bool:
        source = self.source_of(tensor)
        return source.is_whole and source.is_updated if source else tensor.shape.ndims == 0

    def _may_be_statistic(self, op: tf.Operation, source: _Source) -> bool:
        if consumers.is_stateful(op) or (source.is_whole and op.type.startswith(_PICKS_ROWS)):
            return False
        if op.type == "RealDiv" and op.outputs[0].shape.ndims == 0:
            return True  # Such as a gradient's norm over its variable's.
        others = [tensor.op for tensor in op.inputs if self.source_of(tensor) is None]
        return not any(map(_gives_data, reach(others, lambda op: [t.op for t in op.inputs])))

    def _free(self, shown: Sequence[tf.Tensor]) -> None:
        def makers(tensors: Sequence[tf.Tensor]) -> list[tf.Operation]:
            return [tensor.op for tensor in tensors if self.source_of(tensor)]

        for op in reach(makers(shown), lambda op: makers(op.inputs)):
            refusal = self.statistics.pop(op, None)
            for held in [] if refusal is None else graphs.control_consumers(refusal):
                graphs.set_control_inputs(
                    held, [c for c in held.control_inputs if c is not refusal]
                )


def _only_shows(op: tf.Operation) -> bool:
    if op.type in ("If", "StatelessIf"):  # Around a summary, or an assertion.
        inside = _types_in_branches(op)
        return (
            all(output.dtype in (tf.string, tf.bool) for output in op.outputs)
            and any(map(_shows, inside))
            and not any(kind.startswith(("Assign", "Resource", "MxRec")) for kind in inside)
        )
    return not op.outputs if op.type.endswith("PyFunc") else _shows(op.type)


def _types_in_branches(cond: tf.Operation) -> set[str]:
    branches = [cond.get_attr(name).name for name in ("then_branch", "else_branch")]
    return {node.op for name in branches for node in functions.body(cond.graph, name) or ()}


def _shows(op_type: str) -> bool:
    return op_type in _SHOWING or "Summary" in op_type


def _gives_data(op: tf.Operation) -> bool:
    if op.type == "If":  # It is stateful even if it only reads a variable.
        others = _types_in_branches(op).difference(_VARIABLES)
        return any(
            not functions.is_op_type(op.graph, kind) or functions.op_def(op.graph, kind).is_stateful
            for kind in others
        )
    return op.type in _FED or (consumers.is_stateful(op) and op.type not in _VARIABLES)


def _restores_table_too(assign: tf.Operation, table: Table) -> bool:
    """Then the cache is left empty, and what its slots hold is of no account."""
    if assign.inputs[1].op.type != "RestoreV2":
        return False
    scope, entry = assign.name.rpartition("/")[0], checkpoint_ops.entry_name(table.table_name)
    return any(
        op.name.rpartition("/")[0] == scope
        and entry.encode() in list(tf.get_static_value(op.inputs[1]))
        for op in assign.inputs[0].consumers()
        if op.type == "SaveV2"
    )


def writing_message(table: Table, what: str) -> str:
    return (
        f"{what} cannot write to table '{table.table_name}', whose variable {_NOT_A_MATRIX}. "
        f"{HOW_TO_WRITE} In place of InMemoryEvaluatorHook, use Estimator.evaluate. To train it, "
        "use an optimizer from mx_rec.optimizers."
    )


def _reading_message(table: Table, what: str) -> str:
    return (
        f"{what} cannot compute with table '{table.table_name}', whose variable {_NOT_A_MATRIX}. "
        "Use the result of sparse_lookup(table, keys), with is_train=False to only read, and leave "
        "table.variable out of regularizers and moving averages. To score or list all the keys, use "
        "table.top_k or table.export. Only a summary or a tf.print may show the cache, and a "
        "CustomizedOptimizer's update gather from it."
    )


def _packed_message(table: Table, what: str) -> str:
    return (
        f"{what} cannot use the cache of table '{table.table_name}', which holds its "
        f"{table.value_dtype.name} rows packed two values to a word. Leave table.variable out of "
        "summaries, regularizers and moving averages, and take rows from sparse_lookup or "
        "table.export. An optimizer's update must use the `var` that it is given, and "
        "get_slot(var, name)."
    )


def fetching_message(table: Table, field: tf.Variable) -> str:
    is_words = table.is_packed and field is table.variable
    words = f"Each of its elements is two {table.value_dtype.name} values. " if is_words else ""
    return (
        f"'{field.op.name}' of table '{table.table_name}' was fetched, and {_NOT_A_MATRIX}. {words}"
        "For the keys' rows, use sparse_lookup with is_train=False, or read a checkpoint."
    )

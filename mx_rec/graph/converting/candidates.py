"""Decides whether one variable can become a table with the same numbers. It changes nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping

import numpy as np

from mx_rec.compat import built_models, graphs, tf, walks
from mx_rec.config.conversion import ConversionOptions
from mx_rec.config.table import MAX_DIM
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.graph.converting import initial_values, rules
from mx_rec.graph.converting.rules import Rule
from mx_rec.graph.converting.uses import Stays, Survey, Uses, consumers, described
from mx_rec.graph.walk import Op

CONTROL_FLOW = ("Switch", "RefSwitch", "Enter", "RefEnter", "If", "StatelessIf", "While", "Case")


@dataclass(frozen=True, eq=False)
class Slot:
    name: str
    uses: Uses
    initial_value: float


@dataclass(eq=False)
class Candidate:
    """A variable that can be converted, and all that goes with it."""

    uses: Uses
    initializer: Any
    slots: Mapping[Op, Slot]
    rules: Mapping[Rule, list[Op]]  # Each with the lookups that come before it.
    is_trained: bool  # An evaluation may build an optimizer, and never run it.
    savers: list[tf.train.Saver] = field(default_factory=list)  # Those that are built already.
    hashes: list[Op] = field(default_factory=list)  # With `collision_free`: those that it widens.
    is_collision_free: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def variable(self) -> tf.Variable:
        return self.uses.variable

    @property
    def name(self) -> str:
        return self.variable.op.name

    @property
    def shape(self) -> list[int]:
        return self.variable.shape.as_list()

    @property
    def dim(self) -> int:
        return int(np.prod(self.shape[1:]))

    @property
    def fields(self) -> list[Uses]:
        return [self.uses, *(slot.uses for slot in self.slots.values())]


class Examiner:
    def __init__(self, survey: Survey, options: ConversionOptions, only_reads: bool) -> None:
        self._survey, self._options, self._only_reads = survey, options, only_reads
        self._savers: list[tf.train.Saver] | None = None

    def examine(self, uses: Uses, is_saved_as_table: bool) -> Candidate:
        """Raises `Stays`. What is saved as a table, and not trained here, may also be read whole."""
        _check_variable(uses.variable)
        is_trained = bool(uses.writers) and not self._only_reads
        if not is_saved_as_table or is_trained:
            self._check_readers(uses)
        for op in uses.readers:
            if any(tensor.op in uses.views and tensor.dtype == tf.resource for tensor in op.inputs):
                raise Stays(_reader_reason(op))
        for op in uses.lookups:
            if op.type == "ResourceGather" and not consumers(op):
                raise Stays(
                    f"is gathered by '{op.name}' only to be fetched. Fetch a tf.identity of that"
                )
        found = [rules.rule_of(op, self._survey, self._options.lazy_adam) for op in uses.writers]
        if is_trained and get_rank_size() > 1:
            raise Stays(
                "is trained on several ranks, and a finished graph does not say how their gradients "
                "are to be combined. Build its table with create_table"
            )
        candidate = Candidate(
            uses,
            initial_values.initializer_of(uses),
            dict(self._slots(uses, found)),
            self._lookups_before(uses, found),
            is_trained,
        )
        for rule in found:
            self._check_results(rule)
        for each in candidate.fields:
            candidate.savers += self._savers_of(each)
        return candidate

    def _check_readers(self, uses: Uses) -> None:
        if uses.readers:
            raise Stays(_reader_reason(uses.readers[0]))
        if not uses.lookups:
            raise Stays("is never looked up")

    def _slots(self, uses: Uses, found: list[Rule]) -> Iterator[tuple[Op, Slot]]:
        updating = {op for rule in found for op in rule.ops}
        for name, op in (pair for rule in found for pair in rule.slots.items()):
            slot = self._survey.variables.get(op)
            if slot is None or slot is uses.variable or slot.shape != uses.variable.shape:
                raise Stays(f"has a slot, '{op.name}', that is no global variable of its shape")
            own = self._survey.uses_of(slot)
            for other in (*own.lookups, *own.writers, *own.readers):
                if other not in updating:
                    raise Stays(f"has a slot, '{op.name}', that {described(other)} also uses")
            yield op, Slot(name, own, initial_values.slot_value_of(own))

    def _lookups_before(self, uses: Uses, found: list[Rule]) -> dict[Rule, list[Op]]:
        """A gradient need not depend on the rows, but its ids do come from those of the lookup."""
        later = walks.reach(
            [rule.ops[0] for rule in found],
            lambda op: [*consumers(op), *graphs.control_consumers(op)],
        )
        before = {}
        for rule in found:
            if rule.ids.op in later:
                raise Stays(
                    f"is updated by '{rule.ops[0].name}' after another update of the same step. Add "
                    "the losses up, or run the two updates apart"
                )
            earlier = walks.reach(rule.ops[:1], walks.before)
            for op in uses.lookups:
                if op in earlier and op in later:
                    raise Stays(f"is looked up by '{op.name}' between two updates of one step")
            ids = {t.name for op in walks.ancestors(rule.ids.op) for t in op.inputs} | {
                rule.ids.name
            }
            before[rule] = [
                op
                for op in uses.lookups
                if op not in later and (op in earlier or op.inputs[1].name in ids)
            ]
        return before

    def _check_results(self, rule: Rule) -> None:
        """Only ops that wait for an update can be made to wait for another in its place."""
        for op in rule.ops:
            for user in consumers(op):
                if user not in rule.ops:
                    raise Stays(f"is read whole by {described(user)}, after its update")
        if rule.ops[0] in self._survey.fetched or not graphs.control_consumers(rule.ops[0]):
            raise Stays(
                f"is updated by '{rule.ops[0].name}', which is run itself. Run a tf.group of it"
            )

    def _savers_of(self, uses: Uses) -> list[tf.train.Saver]:
        if not uses.saves:
            return []
        if self._savers is None:
            self._savers = built_models.built_savers()
        variable, found = uses.variable, []
        covered: set[Op] = set()
        for saver in self._savers:
            for name, listed in built_models.listed_in(saver):
                if listed is variable:
                    if name not in (None, built_models.saved_as(variable).name):
                        raise Stays(f"is in a Saver that has '{variable.op.name}' as '{name}'")
                    last = variable.graph.as_graph_element(saver.saver_def.save_tensor_name)
                    covered.update(walks.ancestors(getattr(last, "op", last)))
                    found.append(saver)
        for op in uses.saves:
            if op not in covered:
                raise Stays(
                    f"is saved by '{op.name}', which belongs to no tf.compat.v1.train.Saver that "
                    "this program has built from a list of variables"
                )
        return found


def _check_variable(variable: tf.Variable) -> None:
    shape, dtype = variable.shape.as_list(), variable.dtype.base_dtype
    if dtype != tf.float32:
        raise Stays(f"is {dtype.name}, and a table is float32")
    if not shape[0] or not 1 <= np.prod(shape[1:]) <= MAX_DIM:
        raise Stays(f"has no rows of 1 to {MAX_DIM} values")
    if tuple(shape[1:]) != built_models.saved_as(variable).shape[1:]:
        raise Stays("is partitioned by columns")
    if tf.DeviceSpec.from_string(variable.device).job == "ps":
        raise Stays("is on a parameter server, and each worker would have a table of its own")


def _reader_reason(op: Op) -> str:
    if op.type in CONTROL_FLOW or op.type.endswith("PartitionedCall"):
        return (
            f"is used inside a tf.cond, a loop or a function, through {described(op)}. Look its rows "
            "up before that"
        )
    return f"is read whole by {described(op)}"

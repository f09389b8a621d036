"""`iterations_per_loop` without a card: a run that reaches `IterationOp` is made that many times."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Collection, NamedTuple

from mx_rec import mode
from mx_rec.compat import plugin, session_runs, tf, walks
from mx_rec.compat.session_runs import LOOP_OP
from mx_rec.log import logger
from mx_rec.runner import stand_ins
from mx_rec.v1.inputs import iterations
from mx_rec.v1.model import graph_model

_ATTRIBUTE = "_mx_rec_loop"
_REPEATS = "_mx_rec_repeats"
_HOST_OPS = ("PyFunc", "EagerPyFunc", "Print", "Save", "Write", "Flush", "MergeSummary")
_UPDATES = ("Apply", "Scatter", "AssignAdd", "AssignSub")
_REMEMBERED_RUNS = 256


class _Plan(NamedTuple):
    steps: int
    repeated: list[Any]  # The fetches of the steps before the last.


def install() -> None:
    """Wraps `Session.run`. In Rec SDK mode that also checks each session's settings, once."""
    card_loops = mode.is_emulated() or stand_ins.has_real_plugin()
    checked: weakref.WeakSet[tf.Session] = weakref.WeakSet()

    def run(session: tf.Session, run_once: Callable[..., Any], fetches: Any, feeds: Any) -> Any:
        if mode.is_rec_sdk() and session not in checked:
            model = graph_model.of(session.graph)
            if model.tables:
                model.backend.on_session(session)
                checked.add(session)
        return of(session).run(session, run_once, fetches, feeds, card_loops)

    session_runs.wrap(run)


def repeating(train_op: tf.Operation) -> tf.Operation:
    """`IterationOp`. TensorFlow gives it another name in a name scope, or if that one is taken."""
    op = tf.group(train_op, name=LOOP_OP)
    setattr(op, _REPEATS, True)
    return op


def of(session: tf.Session) -> Loop:
    if not hasattr(session, _ATTRIBUTE):
        setattr(session, _ATTRIBUTE, Loop(iterations.settings_of(session)))
    return getattr(session, _ATTRIBUTE)


class Loop:
    """One session's count of steps, and what it means for each set of fetches."""

    def __init__(self, settings: iterations.Settings) -> None:
        self._settings = settings
        self._loaded: int | None = None
        self._unwritten: dict[tf.Variable, int] = {}
        self._plans: dict[object, _Plan] = {}
        self._warnings: set[str] = set()

    def load(self, count: int, values: dict[tf.Variable, int]) -> None:
        """The variables are written before the next run: until then the graph can be rewritten."""
        self._loaded, self._unwritten = count, values
        self._plans.clear()

    def run(
        self,
        session: tf.Session,
        run_once: Callable[..., Any],
        fetches: Any,
        feeds: Any,
        card_loops: bool,
    ) -> Any:
        """With `card_loops`, the card repeats the step, and this only warns if it will not."""
        unwritten, self._unwritten = self._unwritten, {}
        for variable, value in unwritten.items():
            session.run(variable.initializer, {variable.initializer.inputs[1]: value})
        if max(self._settings.count, self._loaded or 1) > 1:
            key = session_runs.elements(session.graph, fetches, feeds)
            plan = self._plans.get(key)
            if plan is None:
                if len(self._plans) >= _REMEMBERED_RUNS:
                    self._plans.clear()
                plan = self._plans[key] = self._plan(session.graph, *key, card_loops)
            for _ in range(0 if card_loops else plan.steps - 1):
                run_once(plan.repeated)
        return run_once(fetches)

    def _plan(
        self, graph: tf.Graph, fetched: Collection[Any], fed: Collection[tf.Tensor], is_card: bool
    ) -> _Plan:
        def before(op: tf.Operation) -> list[tf.Operation]:
            return [each.op for each in op.inputs if each not in fed] + list(op.control_inputs)

        count = self._loaded or self._settings.count
        ops = {each: getattr(each, "op", each) for each in fetched if each not in fed}
        reached = walks.reach(ops.values(), before)
        found = [op for op in reached if op.name == LOOP_OP or hasattr(op, _REPEATS)]
        if not found:
            if count > 1 and _trains(graph, reached):
                self._warn(
                    f"This training run makes one step, though iterations_per_loop is {count}: it "
                    f"does not reach {LOOP_OP}. Run the op that util.set_iteration_per_loop returns."
                )
            return _Plan(1, [])
        obstacle = self._obstacle(found, reached) if count > 1 else None
        if obstacle and is_card:
            self._warn(
                f"This run makes one step, though iterations_per_loop is {count}: {obstacle}."
            )
            return _Plan(1, [])
        if obstacle:
            self._warn(
                f"This run makes {count} steps, as iterations_per_loop asks. A card would not: "
                f"{obstacle}."
            )
        if count < self._settings.count:
            self._warn(
                f"This run makes the {count} step(s) that the program has loaded, though the "
                f"session's iterations_per_loop is {self._settings.count}."
            )
        step = walks.reach(found, before)
        once = {op for op in reached if op not in step and _is_host_op(op)}
        repeated = [each for each, op in ops.items() if once.isdisjoint(walks.reach([op], before))]
        return _Plan(count, [*found, *repeated])

    def _obstacle(self, found: list[tf.Operation], reached: Collection[tf.Operation]) -> str | None:
        """Why a card would not repeat this run."""
        if all(op.name != LOOP_OP for op in found):
            return f"the op must be named exactly '{LOOP_OP}', and is '{found[0].name}'"
        if self._settings.count == 1:
            return "the session's NpuOptimizer entry must have that iterations_per_loop too"
        if self._settings.is_mixed:
            return "mix_compile_mode must be off"
        kinds = {op.type for op in reached}
        if "OneShotIterator" in kinds:
            return "the iterator must be initializable, not one-shot"
        if "IteratorGetNext" in kinds and not self._settings.feeds_card:
            return "enable_data_pre_proc must be on"
        return None

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)


def _is_host_op(op: tf.Operation) -> bool:
    return op.type.startswith(_HOST_OPS) or plugin.STAYS_ON_HOST in op.node_def.attr


def _trains(graph: tf.Graph, reached: Collection[tf.Operation]) -> bool:
    """Whether the run updates a model. A metric's counters are local variables, and do not count."""
    kept = {variable.op for variable in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
    return any(
        op.type.startswith("MxRecUpdate")
        or (any(kind in op.type for kind in _UPDATES) and op.inputs[0].op in kept)
        for op in reached
    )

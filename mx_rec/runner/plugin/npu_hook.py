"""The hooks that `NPUEstimator` adds, and that programs add themselves."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from mx_rec.compat import tf
from mx_rec.distributed import collectives, dense, gradient_kind
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.runner.plugin import hccl_ops, util
from mx_rec.saver import schedule


class NPUBroadcastGlobalVariablesHook(dense.BroadcastHook):
    """Despite its name, it gives every rank the root's trainable variables only."""

    def __init__(self, root_rank: int | None = None, index: int | None = None) -> None:
        super().__init__(root_rank or 0)

    def begin(self) -> None:
        self._broadcast = broadcast_global_variables(self._root_rank)


def broadcast_global_variables(root_rank: int, index: int | None = None) -> tf.Operation:
    if get_rank_size() == 1:
        return dense.broadcast_variables([], root_rank)
    variables = [each for each in tf.trainable_variables() if not gradient_kind.is_table(each)]
    return tf.group(*map(tf.assign, variables, hccl_ops.broadcast(variables, root_rank)))


class NPUCheckpointSaverHook(tf.train.CheckpointSaverHook):
    """Every rank has one, and they must save at the same step. So all go by rank 0's clock."""

    is_on_every_rank = True  # For `init`'s timers, which take the place of this clock.

    def __init__(
        self,
        checkpoint_dir: str,
        save_secs: float | None = None,
        save_steps: int | None = None,
        saver: tf.train.Saver | None = None,
        checkpoint_basename: str = "model.ckpt",
        scaffold: tf.train.Scaffold | None = None,
        listeners: Any = None,
    ) -> None:
        self._clock = None
        if (
            save_secs is not None
            and save_steps is None
            and get_rank_size() > 1
            and not schedule.is_on()
        ):
            self._clock = tf.train.SecondOrStepTimer(every_secs=save_secs)
            save_secs, save_steps = None, 1
        super().__init__(
            checkpoint_dir, save_secs, save_steps, saver, checkpoint_basename, scaffold, listeners
        )

    def begin(self) -> None:
        super().begin()
        if self._clock is not None:
            self._is_due = tf.placeholder(tf.bool, [])
            self._is_due_on_root = collectives.broadcast(self._is_due)
            self._clock.update_last_triggered_step(0)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._clock is not None:
            feeds = {self._is_due: self._clock.should_trigger_for_step(1)}
            if not run_context.session.run(self._is_due_on_root, feeds):
                return
            self._clock.update_last_triggered_step(0)
        super().after_run(run_context, run_values)


class SetIterationsVarHook(tf.train.SessionRunHook):
    """Sets how many steps a run of `IterationOp` makes."""

    def __init__(self, iterations_per_loop: int) -> None:
        self._count = iterations_per_loop

    def begin(self) -> None:
        util.loop_variables(1)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        util.IterationPerLoop().load_iteration_per_loop_var(session, self._count)


class NPUOutputTensorHook(tf.train.SessionRunHook):
    """Collects the values of `tensors`, and hands `output_fn` a list of them every so many runs."""

    def __init__(
        self,
        tensors: Mapping[str, tf.Tensor],
        dependencies: Any = None,
        output_fn: Callable[[list[Any]], Any] | None = None,
        output_every_n_steps: int = 0,
    ) -> None:
        if output_fn is None or output_every_n_steps < 1:
            raise ValueError(
                "NPUOutputTensorHook needs an output_fn, and output_every_n_steps above 0."
            )
        self._tensors = tensors
        if dependencies is not None:
            with tf.control_dependencies(tf.nest.flatten(dependencies)):
                self._tensors = tf.nest.map_structure(tf.identity, tensors)
        self._output_fn, self._every = output_fn, output_every_n_steps
        self._values: list[Any] = []

    def before_run(self, run_context: Any) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs(self._tensors)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._values.append(run_values.results)
        if len(self._values) == self._every:
            self.end(run_context.session)

    def end(self, session: tf.Session) -> None:
        values, self._values = self._values, []
        if values:
            self._output_fn(values)

"""What Rec SDK changes in TensorFlow."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any, Callable

import tensorflow

from mx_rec.compat import estimators, graphs, tf, walks, warm_starts
from mx_rec.config import arguments
from mx_rec.config.settings import NO_CAP
from mx_rec.constants.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.distributed import shortest
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.saver import joint_export, patch, schedule
from mx_rec.v1.model import graph_model
from mx_rec.v1.saving import warm_requests, warm_start


def install() -> None:
    """Called once, in Rec SDK mode, when TensorFlow has been imported."""
    tensorflow.compat.v2.data.Dataset.eos_map = eos_map  # Version 1's datasets derive from it.
    if hasattr(tf, "estimator"):
        estimators.wrap_export(_export)
        estimators.before_training(_count_after_loss)
    _patch_saver(tf.train.Saver)
    _patch_hook(tf.train.CheckpointSaverHook)
    warm_starts.replace_warm_start(_taking_lists)


def eos_map(
    self: tf.data.Dataset,
    librec: Any,
    channel_id: int,
    max_train_steps: int = NO_CAP,
    max_eval_steps: int = NO_CAP,
) -> tf.data.Dataset:
    """This dataset, ending on every rank where the shortest does, or at its channel's count.

    Channel 0 is training's and 1 evaluation's, and a count of -1 is no limit. `librec` is Rec SDK's op
    library, which is not needed here.
    """
    channel = arguments.integer(
        "eos_map's channel_id", channel_id, TRAIN_CHANNEL_ID, EVAL_CHANNEL_ID
    )
    caps = {
        TRAIN_CHANNEL_ID: arguments.integer("eos_map's max_train_steps", max_train_steps, NO_CAP),
        EVAL_CHANNEL_ID: arguments.integer("eos_map's max_eval_steps", max_eval_steps, NO_CAP),
    }
    capped = self.take(caps[channel])
    return capped if get_rank_size() == 1 else shortest.of(capped, f"eos_map's channel {channel}")


def _export(directory: Any, export_into: Callable[[Any], bytes]) -> bytes:
    """An Estimator's export, made by every rank, into the directory that is given."""
    # An Exporter keeps a series of exports in its directory, and runs when its own rank evaluates.
    if estimators.is_called_by_exporter():
        return export_into(directory) if get_rank_id() == 0 else os.fsencode(directory)
    return joint_export.export(directory, export_into)


def _count_after_loss(spec: Any, global_step: tf.Variable) -> None:
    """An Estimator's run that finds its input ended is not counted as a step.

    On a card nothing of a step starts until its batch is there. TensorFlow alone runs whatever does
    not need the batch, such as a `global_step.assign_add(1)` that is only grouped with the updates,
    and the last checkpoint would be named after a step that was never made. Estimator fetches the
    loss in every step, so waiting for it runs nothing more.
    """
    before_loss = set(walks.ancestors(spec.loss.op))
    for op in walks.ancestors(getattr(spec.train_op, "op", spec.train_op)):
        counts = (
            op.type in ("AssignAdd", "AssignAddVariableOp") and op.inputs[0].op is global_step.op
        )
        if counts and op not in before_loss and not graphs.has_context(op):
            graphs.add_control_input(op, spec.loss.op)


def _patch_saver(saver: Any) -> None:
    """`Saver` and its `save` take Rec SDK's further arguments."""
    stock_init = saver.__init__

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, fid_version: Any = 0, **kwargs: Any) -> None:
        arguments.without_meaning("Saver", {"fid_version": fid_version != 0})
        stock_init(self, *args, **kwargs)

    saver.__init__, saver.save = init, patch.save


def _patch_hook(hook: Any) -> None:
    """`init`'s timers take the place of a CheckpointSaverHook's own."""
    stock_begin, stock_start, stock_after = hook.begin, hook.after_create_session, hook.after_run
    schedules: weakref.WeakKeyDictionary[Any, schedule.Schedule] = weakref.WeakKeyDictionary()

    def begin(self: Any) -> None:
        stock_begin(self)
        schedules.pop(self, None)
        if schedule.is_on():
            schedules[self] = schedule.Schedule(getattr(self, "is_on_every_rank", False))

    def after_create_session(self: Any, session: tf.Session, coord: Any) -> None:
        stock_start(self, session, coord)
        if self in schedules:
            schedules[self].start()

    def after_run(self: Any, run_context: Any, run_values: Any) -> None:
        if self in schedules:
            schedules[self].after_run(self, run_context)
        else:
            stock_after(self, run_context, run_values)

    hook.begin, hook.after_create_session, hook.after_run = begin, after_create_session, after_run


def _taking_lists(stock: Callable[..., None]) -> Callable[..., None]:
    """Lists of checkpoints, patterns and renames in a warm start. Later entries win."""

    @functools.wraps(stock)
    def patched(
        ckpt_to_initialize_from: Any,
        vars_to_warm_start: Any = ".*",
        var_name_to_vocab_info: Any = None,
        var_name_to_prev_var_name: Any = None,
    ) -> None:
        requests = warm_requests.requests_in(
            warm_starts.Settings(
                ckpt_to_initialize_from, vars_to_warm_start, None, var_name_to_prev_var_name
            )
        )
        tables = list(graph_model.of().tables.values())
        if tables and not any(request.is_dense for request in requests):
            for table in tables:
                warm_start.start(table, requests)
            requests = [request.without(tables) for request in requests]
        for request in requests:
            stock(request.checkpoint, request.chosen, var_name_to_vocab_info, request.renames)

    return patched

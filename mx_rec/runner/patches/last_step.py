"""An Estimator's run that finds its input ended is not counted as a step.

On a card nothing of a step starts until its batch is there. TensorFlow alone runs whatever does not
need the batch, such as a `global_step.assign_add(1)` that is only grouped with the updates, and the
last checkpoint would be named after a step that was never made.
"""

from __future__ import annotations

from typing import Any

from mx_rec.compat import edges, estimator_patches, graphs, tf, walks


def install() -> None:
    estimator_patches.before_training(_count_after_loss)


def _count_after_loss(spec: Any, global_step: tf.Variable) -> None:
    """Estimator fetches the loss in every step, so waiting for it runs nothing more."""
    before_loss = set(walks.ancestors(spec.loss.op))
    for op in walks.ancestors(getattr(spec.train_op, "op", spec.train_op)):
        counts = (
            op.type in ("AssignAdd", "AssignAddVariableOp") and op.inputs[0].op is global_step.op
        )
        if counts and op not in before_loss and not edges.has_context(op):
            graphs.add_control_input(op, spec.loss.op)

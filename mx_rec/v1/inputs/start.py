"""`start_asc_pipeline`: readies the tables, and moves nothing into the dataset."""

from __future__ import annotations

import functools

from mx_rec import mode
from mx_rec.compat import graphs, tf
from mx_rec.v1.inputs import caps, iterations
from mx_rec.v1.lookups import lowering, staging, updates
from mx_rec.v1.model import graph_model


def start_asc_pipeline() -> None:
    """Inserts the swap ops and step caps in the default graph, and moves nothing into the dataset.

    Call it after the last lookup. It also serves keys from placeholders. It may come before the
    optimizers: a swap covers a table's slots, so the ops are then inserted when the last trained table
    gets its update, and until then a training lookup fails if it is run.

    Raises:
        ValueError: The optimizers are built, and none updates a table that has a training lookup.
        RuntimeError: The graph is finalized, or a session has already run it.

    Example:
        >>> table, loss, train = small_model()
        >>> start_asc_pipeline()
        >>> with tf.train.MonitoredSession() as session:
        ...     session.run(train)
        ...     table.size()
        3
    """
    model = graph_model.of()
    iterations.check_open_sessions(model.graph)
    is_trained = any(table.applied_gradients for table in model.tables.values())
    if model.graph.get_collection(tf.GraphKeys.TRAIN_OP) and not (is_trained or mode.is_rec_sdk()):
        # The optimizers have been built, and have left out every table.
        lowering.check_updated(model.groups)
    _start(model)


def _start(model: graph_model.GraphModel) -> None:
    model.after_update = lambda: None
    waiting = lowering.without_update(model.groups)
    if not waiting:
        with graphs.top_level(model.graph), tf.device(None):
            plan = lowering.plan(model.graph)
            caps.plan(plan.groups).apply()
            plan.apply()
            staging.offload(model)
        return
    model.check_editable("start the pipeline")
    for table in waiting:
        updates.check_writers(table)
    for group in model.groups:
        if group.is_train and group.lookups and not group.is_lowered:
            group.refuse(lowering.no_update_message(waiting[0]))
    model.after_update = functools.partial(_start, model)

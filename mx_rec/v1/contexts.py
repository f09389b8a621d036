"""Refuses the places where a table cannot be built or used."""

from __future__ import annotations

from mx_rec.compat import estimators, graphs, tf


def current_graph(table_name: str) -> tf.Graph:
    """The graph being built, outside any `cond` or `while` body."""
    subject = f"Table '{table_name}' cannot be used"
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{subject} in eager mode. Call tf.compat.v1.disable_eager_execution() first, or build "
            "the model in `with tf.Graph().as_default()`. Or use mx_rec.keras.Embedding."
        )
    if graphs.building_for_xla():
        raise RuntimeError(
            f"{subject} in code that XLA compiles. Look the keys up outside it, and pass the rows in."
        )
    graph = graphs.outside_control_flow(tf.get_default_graph())
    if graph.building_function:
        raise RuntimeError(
            f"{subject} inside tf.function or Dataset.map. Look the keys up in a tf.Graph, and pass "
            "the rows in. Or use mx_rec.keras.Embedding."
        )
    if tf.distribute.has_strategy():
        raise RuntimeError(
            f"{subject} under a tf.distribute strategy. Drop the strategy, and start the program "
            "with mpiexec to train on several processes."
        )
    if _is_one_of_several_workers():
        raise RuntimeError(
            f"{subject} in a parameter-server job with several workers, each of which would have a "
            "table of its own. Drop the cluster (replica_device_setter, or TF_CONFIG), and start "
            "the program with mpiexec to train on several processes."
        )
    return graph


def _is_one_of_several_workers() -> bool:
    call = estimators.model_fn_call()
    if call is not None and call.is_training and call.workers > 1:
        return True
    device = graphs.device_asked_for()
    return device.job != "ps" and bool(device.task)

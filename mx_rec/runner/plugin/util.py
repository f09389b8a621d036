"""`util`: several steps in a run."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import graphs, session_runs, tf
from mx_rec.config import arguments
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.runner import loops

_SCOPE = "npu_runconfig"
_values: dict[str, Any] = {}


def set_iteration_per_loop(
    sess: tf.Session, train_op: tf.Operation, iterations_per_loop: int = 1
) -> tf.Operation:
    """An op, each run of which makes that many steps of `train_op` in `sess`."""
    _check_op(train_op)
    if arguments.integer("iterations_per_loop", iterations_per_loop, 1) == 1:
        return train_op
    loop = IterationPerLoop()
    op = loop.create_iteration_per_loop_var(train_op)
    loop.load_iteration_per_loop_var(sess, iterations_per_loop)
    return op


class IterationPerLoop:
    """`set_iteration_per_loop` in two parts, for a graph that is finalized before it has a session."""

    def create_iteration_per_loop_var(self, train_op: tf.Operation) -> tf.Operation:
        _check_op(train_op)
        with train_op.graph.as_default():
            loop_variables(1)
            return loops.repeating(train_op)

    def load_iteration_per_loop_var(self, sess: tf.Session, iterations_per_loop: int = 1) -> None:
        count = arguments.integer("iterations_per_loop", iterations_per_loop, 1)
        if not sess.graph.get_collection(f"{_SCOPE}_iterations_per_loop"):
            raise RuntimeError("Call create_iteration_per_loop_var on this session's graph first.")
        with sess.graph.as_default():
            loops.of(session_runs.plain(sess)).load(count, loop_variables(count))


def loop_variables(count: int) -> dict[tf.Variable, int]:
    """The variables from which a card reads the count, each with its value."""
    values = {"iterations_per_loop": count - 1, "loop_cond": 0, "zero": 0, "one": 1}
    return {create_or_get_var(name): value for name, value in values.items()}


def create_or_get_var(var_name: str) -> tf.Variable:
    graph, collection = tf.get_default_graph(), f"{_SCOPE}_{var_name}"
    if not graph.get_collection(collection):
        with graphs.top_level(graph), tf.name_scope(f"{_SCOPE}/"):
            variable = tf.Variable(
                0,
                trainable=False,
                collections=[tf.GraphKeys.LOCAL_VARIABLES],
                name=var_name,
                dtype=tf.int64,
                use_resource=True,
            )
        # By name: a Saver cannot write a variable in a collection that it does not know.
        graph.add_to_collection(collection, variable.name)
    (name,) = map(tf.compat.as_str, graph.get_collection(collection))
    return next(variable for variable in tf.local_variables() if variable.name == name)


def _check_op(train_op: object) -> None:
    if not isinstance(train_op, tf.Operation):
        raise ValueError(
            f"train_op must be an Operation, not {train_op!r}. Pass tf.group(train_op)."
        )


def get_ranksize() -> str:
    return str(get_rank_size())


def global_dict_init() -> None:
    _values.clear()


def set_value(key: str, value: Any) -> None:
    _values[key] = value


def get_value(key: str, def_value: Any = None) -> Any:
    return _values.get(key, def_value)

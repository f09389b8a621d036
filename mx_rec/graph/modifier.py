"""The ways into the rewrite."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.graph import rewrite, startup
from mx_rec.graph.report import Report
from mx_rec.v1.inputs import iterations
from mx_rec.v1.model import graph_model

__all__ = ["GraphModifierHook", "modify_graph_and_start_emb_cache"]


def modify_graph_and_start_emb_cache(
    full_graph: tf.Graph | None = None, dump_graph: bool = False
) -> Report:
    """Rewrites a graph whose model is complete, before its first run. See docs/rewrite.md.

    Call it once the optimizers are built. A second call changes nothing, unless lookups were added.

    Args:
        full_graph: The graph, or None for the default one. If it has no lookup, there is a warning.
        dump_graph: Whether to write `./export_graph`, which `mx-rec graph` shows.

    Returns:
        What moved into the input pipeline, what stayed in the step, and why.

    Raises:
        ValueError: No optimizer updates a table that is looked up for training.
        RuntimeError: The graph is finalized, or a session has run it.
        OSError: The dump cannot be written.

    Example:
        >>> table, loss, train = small_model()
        >>> print(modify_graph_and_start_emb_cache())
        1 of 1 lookups are prepared in the input pipeline. ... ops moved there.
    """
    if full_graph is not None and not isinstance(full_graph, tf.Graph):
        raise TypeError(f"full_graph must be a tf.Graph, or None, not {full_graph!r}.")
    graph = tf.get_default_graph() if full_graph is None else full_graph
    iterations.check_open_sessions(graph)
    return rewrite.rewrite(graph, arguments.flag("dump_graph", dump_graph), moves=True)


class GraphModifierHook(tf.train.SessionRunHook):
    """Rewrites each graph that it is used with, and holds none. See docs/rewrite.md.

    It also initializes each iterator of the lookups that has one initializer, needs no feed, and
    was not yet started or restored.

    Args:
        dump_graph: Whether to write `./export_graph`, which `mx-rec graph` shows.
        modify_graph: With False it moves nothing, and does what `start_asc_pipeline` does.

    Attributes:
        report: The `Report` on the latest graph. Print it for a summary. Each of its `lookups` has
            `moved`, the names of the ops that now run in `tf.data`, and `is_prepared_ahead`, which
            says whether the keys are deduplicated there too.

    Raises:
        ValueError: As the session is made, if no optimizer updates a table that is trained.

    Example:
        >>> from mx_rec.optimizers.adagrad import create_hash_optimizer
        >>> table = create_table(tf.int64, 2, "t", tf.ones_initializer(), device_vocabulary_size=9)
        >>> iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(6).batch(3))
        >>> loss = tf.reduce_sum(sparse_lookup(table, iterator.get_next()))
        >>> train = create_hash_optimizer(learning_rate=0.5).minimize(loss)
        >>> hook = GraphModifierHook()
        >>> with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
        ...     print(session.run([loss, train])[0])  # The hook has started the iterator.
        6.0
        >>> hook.report.lookups[0].is_prepared_ahead
        True
    """

    def __init__(self, dump_graph: bool = False, modify_graph: bool = True) -> None:
        self._dump_graph = arguments.flag("dump_graph", dump_graph)
        self._modify_graph = arguments.flag("modify_graph", modify_graph)
        self.report: Report | None = None

    def begin(self) -> None:
        self.report = rewrite.rewrite(tf.get_default_graph(), self._dump_graph, self._modify_graph)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        state = graph_model.of(session.graph)
        if state.tables:
            state.backend.on_session(session)
        iterations.check_session(session)
        startup.start_iterators(session)

    def end(self, session: tf.Session) -> None:
        state = graph_model.of(session.graph)
        if state.tables:
            state.sharding.on_end()

"""Converts a graph, as a pass before those of the rewrite."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

from mx_rec.compat import built_models, tf
from mx_rec.config.conversion import ConversionOptions
from mx_rec.embedding.tables import parse_value_dtype
from mx_rec.graph import passes, rewrite
from mx_rec.graph.converting import checkpoints, editing, planning
from mx_rec.graph.converting.planning import Circumstances, Conversion
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.log import logger

_options_of: weakref.WeakKeyDictionary[tf.Graph, ConversionOptions] = weakref.WeakKeyDictionary()


def convert_graph(graph: tf.Graph, options: ConversionOptions, known: Circumstances) -> Conversion:
    """The rewrite's own passes plan from the lookups that this builds, so it runs before them, alone."""
    made = []

    def convert(_: passes.Context) -> passes.Plan:
        made.append(planning.plan(graph, options, known))
        names = [each.candidate.name for each in made[0].replacements]
        return passes.Plan(f"convert {names}", lambda: editing.apply(graph, made[0], options))

    passes.run([convert], passes.Context(graph, moves=False, dump=None))
    rewrite.conversions[graph], _options_of[graph] = made[0].report, options
    logger.info("%s", made[0].report)
    return made[0]


class ConvertHook(GraphModifierHook):
    """Turns a graph's big embedding variables into tables, and then does what `GraphModifierHook` does.

    A Saver then restores the model's old checkpoints too. With a plain `Session`, call `begin()` once
    the model is built. See docs/convert.md.

    Args:
        min_rows, collision_free, lazy_adam, exclude, value_dtype, dump_graph: As for `mx_rec.convert`.
        device_vocabulary_size, host_vocabulary_size, ssd_vocabulary_size, ssd_data_path: The same.

    Attributes:
        report: The `Report` on the latest graph. Its `variables` say what became of each one.

    Raises:
        ValueError: As the session is made, if its checkpoint was converted in a way that this graph
            cannot be, or if the graph has been converted with other options.

    Example:
        >>> items = tf.get_variable("items", [10**9, 4], initializer=tf.ones_initializer())
        >>> loss = tf.reduce_sum(tf.nn.embedding_lookup(items, [7, 8]))
        >>> train = tf.train.GradientDescentOptimizer(0.25).minimize(loss)
        >>> hook = ConvertHook()
        >>> with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
        ...     [session.run([loss, train])[0].item() for _ in range(2)]
        [8.0, 6.0]
        >>> hook.report.variables[0].table
        'items'
    """

    def __init__(
        self,
        min_rows: int = 100_000,
        collision_free: bool = False,
        *,
        lazy_adam: bool = False,
        exclude: Sequence[str] = (),
        device_vocabulary_size: int | None = None,
        host_vocabulary_size: int | None = None,
        ssd_vocabulary_size: int | None = None,
        ssd_data_path: str | Sequence[str] = (".",),
        value_dtype: Any = "float32",
        dump_graph: bool = False,
    ) -> None:
        super().__init__(dump_graph)
        self._options = ConversionOptions(
            min_rows,
            collision_free,
            lazy_adam,
            exclude,
            device_vocabulary_size,
            host_vocabulary_size,
            ssd_vocabulary_size,
            ssd_data_path,
            parse_value_dtype("value_dtype", value_dtype),
        )

    def begin(self) -> None:
        graph, session = tf.get_default_graph(), built_models.session_being_made()
        if graph not in rewrite.conversions:
            known = Circumstances(session.checkpoint, scaffold=session.scaffold)
            convert_graph(graph, self._options, known)
        elif _options_of[graph] != self._options:
            raise ValueError(
                "This graph has been converted already, with other options than this ConvertHook's. "
                "Build the graph anew, or give the options to the first ConvertHook or to convert."
            )
        tables = [each.table for each in rewrite.conversions[graph].variables if each.table]
        for directory in session.saves_to:
            checkpoints.keep_unconverted(directory, tables)
        super().begin()

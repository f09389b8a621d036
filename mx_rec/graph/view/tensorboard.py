"""Writes a dump's graphs as TensorBoard runs."""

from __future__ import annotations

import time

from mx_rec.compat import tf
from mx_rec.files import AnyPath, absolute
from mx_rec.graph.view.dump import Dump


def write(dump: Dump, directory: AnyPath) -> None:
    """The runs are `before` and `after`, or for a lone graph `graph`."""
    for name, graph in zip(["before", "after"] if dump.before else ["graph"], dump.graphs):
        (directory / name).mkdir(parents=True, exist_ok=True)
        event = tf.Event(wall_time=time.time(), graph_def=graph.definition.SerializeToString())
        try:
            # A FileWriter refuses to be made in eager mode.
            with tf.Graph().as_default():
                with tf.summary.FileWriter(absolute(directory / name)) as writer:
                    writer.add_event(event)
        except tf.errors.OpError as error:
            raise OSError(f"{directory / name} cannot be written: {error.message}") from error

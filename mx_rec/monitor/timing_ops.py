"""The ops that time a rewritten pipeline: reading, the cut, and the step's wait."""

from __future__ import annotations

import collections
import itertools
from typing import Any, Callable, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.native import monitor_ops
from mx_rec.v1.model.input_state import Probe

_pipeline_numbers = itertools.count()


class TimingOps(Probe):
    def __init__(self) -> None:
        self._numbers: dict[str, int] = collections.defaultdict(lambda: next(_pipeline_numbers))
        self._cut_began: dict[str, tf.Tensor] = {}
        self._in_step: list[tf.Operation] = []

    def source(self, name: str, dataset: Any) -> Any:
        # A zip takes a tick and then a batch. These are scans because tf.data runs a pure map ahead.
        def begin(batch: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return batch + 1, monitor_ops.begin_read(self._numbers[name], batch)

        def end(_: tf.Tensor, ticked: tuple[tf.Tensor, Any]) -> tuple[tf.Tensor, Any]:
            return monitor_ops.end_read(ticked[0]), ticked[1]

        zero = tf.constant(0, tf.int64)
        ticks = tf.data.Dataset.from_tensors(zero).repeat()
        ticks = ticks.apply(tf.data.experimental.scan(zero, begin))
        return tf.data.Dataset.zip((ticks, dataset)).apply(tf.data.experimental.scan(zero, end))

    def before_cut(self, name: str, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        self._cut_began[name] = monitor_ops.begin_cut(tensors)
        return _after(self._cut_began[name], tensors)

    def after_cut(self, name: str, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        began = self._cut_began.pop(name)
        ended = monitor_ops.end_cut(self._numbers[name], began, tensors)
        # Grappler drops a pure op whose result nothing reads. An assert is the one stateful op that
        # leaves an iterator saveable.
        return _after(tf.raw_ops.Assert(condition=ended >= began, data=[ended]), tensors)

    def in_step(self, name: str, get_next: Callable[[], Sequence[tf.Tensor]]) -> list[tf.Tensor]:
        began = monitor_ops.begin_wait(self._numbers[name])
        with tf.control_dependencies([began]):
            tensors = get_next()
        with tf.control_dependencies(list(tensors)):
            ended = monitor_ops.end_wait(self._numbers[name], began)
        self._in_step += [began.op, ended]
        return _after(ended, tensors)

    def leave_step(self) -> None:
        for op in self._in_step:
            for user in graphs.control_consumers(op):
                graphs.set_control_inputs(user, [c for c in user.control_inputs if c is not op])
        self._in_step = []


def _after(first: tf.Tensor | tf.Operation, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    with tf.control_dependencies([first]):
        return [tf.identity(tensor) for tensor in tensors]

"""Exchanges of eager code and of `tf.function`s, which every rank makes in the program's order.

Such an exchange is named after what it carries, since a rank may trace a function more often than
another. With one order, a rank that is found in another exchange shows a fault at once.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

from mx_rec.compat import tf
from mx_rec.distributed import job as jobs
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import IN_TURN, CollectiveKey
from mx_rec.distributed.waits import Work


def key(name: str, what: str) -> CollectiveKey:
    return CollectiveKey(IN_TURN + name, what)


@functools.lru_cache(maxsize=None)
def _turn() -> tf.Variable:
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.compat.v2.Variable(0.0, trainable=False, dtype=tf.float64, name="mx_rec_turn")


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Its stateful ops run after those of every earlier turn.

    A function orders its own such ops, but a call or a `cond` only by the variables that it uses.
    """
    if tf.executing_eagerly():
        try:
            yield
        except StopIteration as ended:
            raise tf.errors.OutOfRangeError(None, None, str(ended)) from None
        return
    with tf.device("CPU:0"), tf.control_dependencies([_turn().assign(0.0, read_value=False)]):
        tf.timestamp()
    yield
    with tf.device("CPU:0"):
        _turn().assign(tf.timestamp(), read_value=False)


def op(
    work: Callable[..., Work], inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """The outputs of `work(job, *inputs)`. TensorFlow never frees `work`, so it must hold no model."""
    with turn():
        return waiting.op(functools.partial(work, jobs.current()), inputs, dtypes)


def begin_update(job: jobs.Job) -> None:
    """From here to `end_update`, a rank that has made this update waits to read or save a shard."""
    job.runs.steps_running = 1


def end_update(after: tf.Tensor) -> None:
    runs = jobs.current().runs

    def count(_: Any) -> bool:
        runs.steps_done += 1
        runs.steps_running = 0
        return True

    with turn():
        tf.numpy_function(count, [after], tf.bool)

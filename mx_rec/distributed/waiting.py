"""Ops that wait for other ranks, and give up their thread if that takes long.

TensorFlow may start independent ops in another order on each rank. If they held on to their threads,
ranks with few inter-op threads would wait for each other forever. So after a short while an op parks
its work, and a one-element dataset finishes it: that op is asynchronous, with a thread of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any, Callable, ContextManager, Sequence

import numpy as np

from mx_rec.backends import npu
from mx_rec.compat import devices, graphs, plugin, tf, threads
from mx_rec.distributed import job as jobs
from mx_rec.distributed.exchanges import CollectiveKey, Exchange, InputEnded
from mx_rec.distributed.job import Job
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.distributed.runs import RunListener
from mx_rec.distributed.waits import Wait, Work
from mx_rec.log import logger
from mx_rec.native import engine, rank_ops
from mx_rec.native.library import shaped
from mx_rec.native.rank_ops import Request


class _Task:
    """Drives a `Work`. One thread may begin it, and another finish it."""

    def __init__(self, job: Job, work: Work, run: int | None = None) -> None:
        self._job, self._work, self._run = job, work, run
        self._wait: Wait | None = None
        self._since = 0.0
        self.began = time.monotonic_ns()
        self._outputs: Any = None
        self._error: Exception | None = None

    def advance(self, until: float | None = None) -> bool:
        """Whether it is done, with outputs or an error."""
        try:
            if self._wait is None:
                self._wait, self._since = next(self._work), time.monotonic()
            while self._job.comm.wait(self._wait, self._since, until):
                self._wait, self._since = self._work.send(self._wait.result()), time.monotonic()
            return False
        except StopIteration as done:
            self._outputs = done.value
        except InputEnded as ended:
            self._error = self._input_end(ended)
        except Exception as error:
            self._error = error
        self._work.close()
        if self._error is not None and self._run is not None:
            self._job.runs.last_cut_short = self._run
        return True

    def advance_briefly(self) -> bool:
        """As `advance`, for as long as the engine lets its own ops keep their threads."""
        waits = 1
        while not self.advance(time.monotonic() + engine.PATIENCE_SECONDS):
            if not engine.may_wait_again(waits):
                return False
            waits += 1
        return True

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._outputs

    def _input_end(self, ended: InputEnded) -> Exception:
        runs = self._job.runs
        if runs.last_out_of_input != self._run:
            logger.info("Rank %d ends its training here, because %s.", self._job.rank, ended)
        runs.last_out_of_input = self._run
        # py_func turns it into OutOfRangeError.
        return StopIteration(f"Training ends here, because {ended}.")


def complete(work: Work) -> Any:
    """Does `work` on this thread, outside any session."""
    task = _Task(jobs.current(), work)
    task.advance()
    return task.result()


def barrier() -> None:
    """Waits for every rank to call it, and for every gradient so far to be applied.

    A rank that is still training gets an `OutOfRangeError`, as if the input had ended.

    Raises:
        RuntimeError: Another rank has failed or finished, or is silent for `peer_timeout_seconds`.

    Example:
        >>> barrier()
    """
    if get_rank_size() > 1:
        complete(jobs.current().barrier())


def unique_key(name: str, what: str, comes_before: CollectiveKey | None = None) -> CollectiveKey:
    """Named after its place in the default graph, which is the same on every rank."""
    unique = tf.get_default_graph().unique_name(name)
    before = None if comes_before is None else comes_before.name
    return CollectiveKey(unique, what.format(name=unique), before)


def op(
    work: Callable[..., Work],
    inputs: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    listener: RunListener | None = None,
    sentinel: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """The outputs of `work(*inputs)`, or with a listener of `work(run, *inputs)`.

    There must be at least one. `sentinel` is the listener's, if it is not to be made here.
    """
    job, ids = jobs.current(), itertools.count()
    tasks: dict[int, _Task] = {}

    def start(*arrays: np.ndarray) -> tuple[np.int64, np.bool_]:
        if listener is None:
            job.runs.catch_up()
            task = _Task(job, work(*arrays))
        else:
            run = listener.runs.consume(arrays[0])
            task = _Task(job, work(run, *arrays[1:]), run)
        request = next(ids)
        tasks[request] = task
        is_done = task.advance_briefly() if can_park else task.advance()
        return np.int64(request), np.bool_(not is_done)

    def resume(request: np.ndarray) -> np.ndarray:
        tasks[int(request)].advance()
        return request

    def finish(request: np.ndarray) -> Any:
        task = tasks.pop(int(request))
        engine.record_stage("exchange", task.began)
        return task.result()

    can_park = _can_park()
    with devices.placed_on(devices.HOST), _off_card():
        if listener is not None:
            inputs = [rank_ops.sentinel(listener.id) if sentinel is None else sentinel, *inputs]
        request, is_pending = tf.numpy_function(start, inputs, [tf.int64, tf.bool], name="start")
        if can_park:
            request = _if_pending(
                Request(shaped(request, []), shaped(is_pending, [])),
                lambda parked: threads.on_own_thread(resume, parked),
            )
        # In eager mode, a single output comes without its list.
        return tf.nest.flatten(tf.numpy_function(finish, [request], list(dtypes), name="finish"))


def collective(
    name: str, work: Callable[..., Work], inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """The outputs of `work(job, key, *inputs)`. A run that does not get to it withdraws from it."""
    job, key = jobs.current(), unique_key(name, f"the {name} '{{name}}'")
    return op(lambda _, *arrays: work(job, key, *arrays), inputs, dtypes, job.runs.withdrawing(key))


def received(
    request: Request, key: CollectiveKey, listener: RunListener, dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """The results of an exchange that the engine's op has begun. The graph keeps `listener` alive.

    As a rule it is done by then, and no Python runs.
    """
    job = jobs.current()
    tasks: dict[int, _Task] = {}

    def work(number: int) -> Work:
        listener.runs.catch_up()
        yield Exchange(job.comm, key, engine.pending_exchange(number))

    def resume(given: np.ndarray) -> np.ndarray:
        number, run = given.tolist()
        tasks[number] = _Task(job, work(number), run)
        tasks[number].advance()
        return given

    def finish(given: np.ndarray) -> np.ndarray:
        tasks.pop(int(given[0])).result()
        return given

    def wait(given: tf.Tensor) -> tf.Tensor:
        # A copy, since a traceback could keep Python's input alive, and with it the exchange.
        copy = tf.gather(given, [0, 1])
        if _can_park():
            return tf.numpy_function(finish, [threads.on_own_thread(resume, copy)], tf.int64)
        return tf.numpy_function(lambda given: finish(resume(given)), [copy], tf.int64)

    with devices.placed_on(devices.HOST), _off_card():
        waited = _if_pending(request, wait) if _can_park() else wait(request.id)
        with tf.control_dependencies([waited]):
            return rank_ops.receive(request, dtypes)


def _if_pending(request: Request, wait: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """The request's id, after the ops of `wait(id)`, which run only if it is pending."""
    with tf.control_dependencies(None):
        done, pending = tf.raw_ops.Switch(data=request.id, pred=request.is_pending)
        return tf.raw_ops.Merge(inputs=[wait(pending), done])[0]


def _off_card() -> ContextManager[object]:
    """A card would take the Switch, and cannot give its dead output. An emulated HCCL op takes all."""
    is_at_risk = npu.installed() is not None and not devices.is_flagging(plugin.CARD_OP)
    return npu.off_card() if is_at_risk else contextlib.nullcontext()


def _can_park() -> bool:
    if tf.executing_eagerly():
        return False
    return not graphs.building_control_flow() and not tf.get_default_graph().building_function

"""Ops that wait for other ranks, and give up their thread if that takes long.

TensorFlow may start independent ops in another order on each rank. If they held on to their threads,
ranks with few inter-op threads would wait for each other forever. So after a short while an op parks
its work, and a one-element dataset finishes it: that op is asynchronous, with a thread of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any, Callable, ContextManager, Generator, Sequence

import numpy as np

from mx_rec.backends import npu
from mx_rec.compat import devices, graphs, tf, threads
from mx_rec.distributed import job as jobs
from mx_rec.distributed.exchanges import CollectiveKey, Exchange, InputEnded
from mx_rec.distributed.job import Job
from mx_rec.distributed.runs import Runs, Watcher
from mx_rec.distributed.waits import Wait
from mx_rec.log import logger
from mx_rec.native import engine
from mx_rec.native.library import library, shaped

_PATIENCE_SECONDS = 0.005

# It yields what it waits for, is sent that wait's result, and returns its outputs.
Work = Generator[Wait, Any, Any]


class _Task:
    def __init__(self, job: Job, work: Work, run: int | None = None) -> None:
        self._job, self._work, self._run = job, work, run
        self._wait: Wait | None = None
        self._since = 0.0
        self.outputs: Any = None
        self.error: Exception | None = None

    def advance(self, until: float | None = None) -> bool:
        """Whether it is done, with outputs or an error."""
        try:
            if self._wait is None:
                self._wait, self._since = next(self._work), time.monotonic()
            while self._job.wait(self._wait, self._since, until):
                self._wait, self._since = self._work.send(self._wait.result()), time.monotonic()
            return False
        except StopIteration as done:
            self.outputs = done.value
        except InputEnded as ended:
            self.error = self._input_end(ended)
        except Exception as error:
            self.error = error
        self._work.close()
        if self.error is not None and self._run is not None:
            self._job.part(Runs).last_cut_short = self._run
        return True

    def _input_end(self, ended: InputEnded) -> Exception:
        runs = self._job.part(Runs)
        if runs.last_out_of_input != self._run:
            logger.info("Rank %d ends its training here, because %s.", self._job.rank, ended)
        runs.last_out_of_input = self._run
        # py_func turns it into OutOfRangeError.
        return StopIteration(f"Training ends here, because {ended}.")


def complete(work: Work) -> Any:
    """Does `work` on this thread, outside any session."""
    task = _Task(jobs.current(), work)
    task.advance()
    if task.error is not None:
        raise task.error
    return task.outputs


def op(
    work: Callable[..., Work],
    inputs: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    watcher: Watcher | None = None,
    token: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """The outputs of `work(*inputs)`, or with a watcher of `work(run, *inputs)`.

    There must be at least one. `token` is the watcher's, if it is not to be made here.
    """
    job = jobs.current()
    runs, tickets = job.part(Runs), itertools.count()
    tasks: dict[int, tuple[_Task, int]] = {}

    def start(*arrays: np.ndarray) -> tuple[np.int64, np.bool_]:
        began = time.monotonic_ns()
        if watcher is None:
            runs.catch_up()
            task = _Task(job, work(*arrays))
        else:
            run = watcher.claim(arrays[0])
            task = _Task(job, work(run, *arrays[1:]), run)
        ticket = next(tickets)
        tasks[ticket] = task, began
        until = time.monotonic() + _PATIENCE_SECONDS if can_park else None
        return np.int64(ticket), np.bool_(task.advance(until))

    def resume(ticket: np.ndarray) -> np.ndarray:
        tasks[int(ticket)][0].advance()
        return ticket

    def finish(ticket: np.ndarray) -> Any:
        task, began = tasks.pop(int(ticket))
        engine.record_stage("exchange", began)
        if task.error is not None:
            raise task.error
        return task.outputs

    can_park = _can_park()
    with devices.placed_on("/device:CPU:0"), _off_card():
        if watcher is not None:
            inputs = [watcher.token() if token is None else token, *inputs]
        ticket, is_done = tf.numpy_function(start, list(inputs), [tf.int64, tf.bool], name="start")
        if can_park:
            ticket.set_shape([])
            is_done.set_shape([])
            with tf.control_dependencies(None):
                parked, done = tf.raw_ops.Switch(data=ticket, pred=is_done)
                resumed = threads.on_own_thread(resume, parked)
                ticket = tf.raw_ops.Merge(inputs=[resumed, done])[0]
        return tf.numpy_function(finish, [ticket], list(dtypes), name="finish")


def received(
    sent: Sequence[tf.Tensor], purpose: CollectiveKey, watcher: Watcher, dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """The results of an exchange that the engine's op has `sent`, with the watcher's token.

    As a rule it is done by then, and no Python runs.
    """
    job, errors = jobs.current(), {}
    ticket, is_pending = shaped(sent[0], [2]), shaped(sent[1], [])

    def work(errand: int) -> Work:
        watcher.catch_up()
        yield Exchange(job, purpose, engine.exchange_of_errand(errand))

    def wait(given: np.ndarray) -> np.ndarray:
        errand, run = given.tolist()
        task = _Task(job, work(errand), run)
        task.advance()
        errors[errand] = task.error
        return given

    def check(given: np.ndarray) -> np.ndarray:
        error = errors.pop(int(given[0]))
        if error is not None:
            raise error
        return given

    def parked() -> tf.Tensor:
        # A copy, since a traceback could keep Python's input alive, and with it the errand.
        copy = tf.gather(ticket, [0, 1])
        with tf.control_dependencies(None):
            return tf.numpy_function(check, [threads.on_own_thread(wait, copy)], tf.int64)

    with devices.placed_on("/device:CPU:0"):
        if _can_park():
            waited = graphs.only_if(is_pending, parked)
        else:
            copy = tf.gather(ticket, [0, 1])
            waited = tf.numpy_function(lambda given: check(wait(given)), [copy], tf.int64)
        with tf.control_dependencies([waited]):
            return list(library.mx_rec_receive(ticket, dtypes))


def _off_card() -> ContextManager[object]:
    """A card would take the Switch, and cannot give its dead output. An emulated HCCL op takes all."""
    is_at_risk = npu.installed() is not None and not devices.is_flagging("_mx_rec_card_op")
    return npu.off_card() if is_at_risk else contextlib.nullcontext()


def _can_park() -> bool:
    return not graphs.building_control_flow() and not tf.get_default_graph().building_function

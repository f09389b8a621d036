"""Evaluation on a card with no host op: the step sends its keys, and a thread answers with rows."""

from __future__ import annotations

import atexit
import collections
import itertools
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from mx_rec.backends import channels
from mx_rec.backends.base import Backend, ReadRows, StagingOptions
from mx_rec.backends.staged import PATIENCE, new_prefix
from mx_rec.compat import tf
from mx_rec.config.table import TableConfig
from mx_rec.log import logger
from mx_rec.native import engine
from mx_rec.native.ops import NO_KEY, Fetched
from mx_rec.native.staged_ops import REPLY_SPECS

_ASK, _CONFIRM = 1, 2
_FAILED_PRECONDITION = 9
_POLL_SECONDS = 0.2  # How long a thread outlives its graph.

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_exiting = threading.Event()
_last_error: collections.deque[tuple[int, str]] = collections.deque(maxlen=1)


class _Reader(NamedTuple):
    config: TableConfig
    read: ReadRows
    rows: Any  # The channels of the two answers.
    ack: Any


class ReadService:
    """One graph's. Nothing is read ahead, since a training step may yet change it.

    A run that is cancelled may leave its answer in the channel, for the next run to find. So a
    step confirms which answer it got before it uses it.
    """

    def __init__(self, backend: Backend, options: StagingOptions) -> None:
        self._backend, self._options, self._prefix = backend, options, new_prefix()
        self._transport = channels.choose(backend, shared_memory=False)
        self._readers: list[_Reader] = []
        self._numbers = itertools.count(1)
        self._latest: dict[int, int] = {}  # By reader: the number of its latest answer.
        requests = self._open("request", to_device=False, capacity=50)
        arguments = weakref.ref(self), requests
        thread = threading.Thread(target=_serve, args=arguments, name="mx_rec reads", daemon=True)
        _threads.add(thread)
        thread.start()

    def add(self, config: TableConfig, keys: tf.Tensor, read: ReadRows) -> Fetched:
        index, options = len(self._readers), self._options
        names = f"{index}_rows", f"{index}_ack"
        self._readers.append(_Reader(config, read, *(self._open(name, True) for name in names)))
        timeout = PATIENCE * options.timeout_seconds
        ends = self._transport.channels(
            self._backend, self._prefix, None, options.device_id, timeout
        )
        length = keys.shape.num_elements()
        specs = [
            *REPLY_SPECS,
            tf.TensorSpec([length, config.dim], tf.float32),
            tf.TensorSpec([length], tf.int32),
        ]
        with self._backend.device_scope():
            ask = tf.constant([_ASK, index, 0], tf.int64)
            number, values, found = ends.call([ask, keys], names[0], specs)
            confirm = tf.concat([tf.constant([_CONFIRM, index], tf.int64), number], 0)
            confirmed = ends.call([confirm], names[1], REPLY_SPECS)
            return Fetched(tf.stop_gradient(values), found > 0).after(confirmed)

    def answer(self, request: list[np.ndarray]) -> None:
        kind, index, number = request[0].tolist()
        reader, timeout = self._readers[index], self._options.timeout_seconds
        reply = reader.rows if kind == _ASK else reader.ack
        try:
            reader.rows.clear()
            reader.ack.clear()
            if kind == _ASK:
                self._latest[index] = number = next(self._numbers)
                reply.send([np.array([number]), *_rows_of(reader, request[1])], timeout)
            elif number == self._latest.get(index):
                reply.send([np.array([number])], timeout)
            else:
                raise RuntimeError(
                    f"A read of table '{reader.config.name}' got the rows of a run that was "
                    "cancelled, or of one on another thread. Run it again."
                )
        except Exception as error:
            logger.error("%s", error)  # The card's own error does not have the text.
            _last_error.append((_FAILED_PRECONDITION, str(error)))
            reply.send_error(_FAILED_PRECONDITION, str(error), timeout)

    def _open(self, suffix: str, to_device: bool, capacity: int = 2) -> Any:
        return engine.Channel(
            f"{self._prefix}_{suffix}",
            transport=self._transport.name,
            to_device=to_device,
            capacity=capacity,
            device=self._options.device_id,
        )


def take_error() -> tuple[int, str] | None:
    """The code and text of the last read that failed, once."""
    try:
        return _last_error.pop()
    except IndexError:
        return None


def _rows_of(reader: _Reader, keys: np.ndarray) -> list[np.ndarray]:
    name, handles = reader.config.name, engine.TableResource.find(reader.config.id).open_handles()
    if len(handles) != 1:
        raise RuntimeError(
            f"Table '{name}' is open in {len(handles)} sessions, and a staged lookup needs just one. "
            "Initialize or restore it, close any other session of its graph, or call "
            "init(swap='in_step')."
        )
    is_key = keys != NO_KEY
    values, found = np.zeros([keys.size, reader.config.dim], np.float32), np.zeros_like(is_key)
    values[is_key], found[is_key] = reader.read(handles[0], keys[is_key])
    return [values, found.astype(np.int32)]


def _serve(service: weakref.ref[ReadService], requests: Any) -> None:
    while service() is not None and not _exiting.is_set():
        request = requests.receive(_POLL_SECONDS)
        alive = service() if request is not None else None
        if alive is not None:
            alive.answer(request)
        del alive


@atexit.register
def _stop() -> None:
    """A thread that came back from native code while Python shuts down would abort the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(10 * _POLL_SECONDS)

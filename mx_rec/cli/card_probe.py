"""One small graph on the card, with the host's end of its channels, for `mx-rec doctor`."""

from __future__ import annotations

import concurrent.futures
import secrets
import threading
import time
from typing import Any, Callable, Sequence, TypeVar

from mx_rec.backends import ascend, channels
from mx_rec.backends.base import Backend
from mx_rec.compat import plugin, tf
from mx_rec.distributed.cards import get_device_id
from mx_rec.native import engine

# A card compiles a graph at its first run, which can take minutes.
DEADLINE_S = 600.0
_POLL_S = 0.005

T = TypeVar("T")


class CheckFailedError(Exception):
    """The card did not do what staged swaps need. The text says what it did."""


class StuckError(CheckFailedError):
    """A run has not ended, so the card cannot be asked anything more."""


def whole_graph_config(iterations: int = 1) -> tf.ConfigProto:
    """As Rec SDK's programs have it: no host op in a step, and batches that go straight to the card."""
    config = ascend.session_config()
    (entry,) = [
        each
        for each in config.graph_options.rewrite_options.custom_optimizers
        if each.name == plugin.ENTRY
    ]
    entry.parameter_map["mix_compile_mode"].b = False
    entry.parameter_map["enable_data_pre_proc"].b = True
    entry.parameter_map["iterations_per_loop"].i = iterations
    return config


class Probe:
    """Build in a graph of its own. The card's runs are on other threads, so no wait here is endless."""

    def __init__(self, backend: Backend, wait_s: float) -> None:
        self.backend = backend
        self.wait_s = wait_s  # How long a check may keep the card waiting.
        self._prefix = f"mx_rec_doctor_{secrets.token_hex(4)}"
        self.card = self.card_end(shared_memory=False)
        self._ends: list[Any] = []
        self._session: tf.Session | None = None
        self._run: concurrent.futures.Future[Any] | None = None

    def card_end(self, shared_memory: bool) -> channels.Channels:
        transport = channels.choose(self.backend, shared_memory)
        return transport.channels(self.backend, self._prefix, None, get_device_id(), DEADLINE_S)

    def open(self, channel: str, to_device: bool, **options: Any) -> Any:
        name = f"{self._prefix}_{channel}"
        end = engine.Channel(name, channels.ACLTDT, to_device, device=get_device_id(), **options)
        self._ends.append(end)
        return end

    def session(self, iterations: int = 1) -> tf.Session:
        if self._session is None:
            self._session = tf.Session(config=whole_graph_config(iterations))
        return self._session

    def start(self, fetches: Any) -> None:
        session = self.session()
        self.start_call(lambda: session.run(fetches))

    def start_call(self, call: Callable[[], object]) -> None:
        self._run = in_background(call)

    def is_running(self) -> bool:
        return self._run is not None and not self._run.done()

    def result(self) -> Any:
        assert self._run is not None
        return result_of(self._run)

    def run(self, fetches: Any) -> Any:
        self.start(fetches)
        return self.result()

    def send(self, end: Any, arrays: Sequence[Any]) -> None:
        if not end.send(list(arrays), DEADLINE_S):
            raise CheckFailedError("a channel that should have had room stayed full")

    def receive(self, end: Any) -> list[Any]:
        """A message that the run in progress sends, or that the last one sent."""
        self.until(lambda: end.size() > 0)
        message = end.receive(self.wait_s)
        if message is None:
            self.result()
            raise CheckFailedError("the run ended, and a message that it was to send never came")
        return message

    def until(self, is_reached: Callable[[], bool]) -> None:
        """Waits for that, or for the run's end."""
        deadline = time.monotonic() + DEADLINE_S
        while self.is_running() and not is_reached():
            if time.monotonic() > deadline:
                raise StuckError(f"the card sent nothing for {DEADLINE_S:g} s")
            time.sleep(_POLL_S)

    def close(self) -> None:
        for end in self._ends:
            end.close()
        if self._session is not None and not self.is_running():
            self._session.close()


def in_background(call: Callable[[], T]) -> concurrent.futures.Future[T]:
    """On a thread that the process does not wait for."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="mx_rec doctor", daemon=True).start()
    return future


def result_of(future: concurrent.futures.Future[T]) -> T:
    if not concurrent.futures.wait([future], DEADLINE_S).done:
        raise StuckError(f"a run did not end in {DEADLINE_S:g} s")
    return future.result()

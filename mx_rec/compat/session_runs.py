"""Wrapping every session's runs, which only Rec SDK mode and the emulated card do."""

from __future__ import annotations

import functools
from typing import Any, Callable

from tensorflow.python.client import session as sessions
from tensorflow.python.framework import errors_impl
from tensorflow.python.util import nest

from mx_rec.compat import tf

LOOP_OP = "IterationOp"  # A run that reaches the op of this name makes `iterations_per_loop` steps.

_wrappers: list[object] = []


def are_wrapped() -> bool:
    return bool(_wrappers)


def wrap(wrapper: Callable[[tf.Session, Callable[[Any], Any], Any, Any], Any]) -> None:
    """A run becomes `wrapper(session, run_once, fetches, feeds)`. `run_once` takes the fetches."""
    stock_run, stock_make_callable = sessions.BaseSession.run, sessions.BaseSession.make_callable

    @functools.wraps(stock_run)
    def run(
        self: tf.Session,
        fetches: Any,
        feed_dict: Any = None,
        options: Any = None,
        run_metadata: Any = None,
    ) -> Any:
        def run_once(some: Any) -> Any:
            return stock_run(self, some, feed_dict, options, run_metadata)

        return wrapper(self, run_once, fetches, feed_dict)

    @functools.wraps(stock_make_callable)
    def make_callable(
        self: tf.Session, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        made = stock_make_callable(self, fetches, feed_list, accept_options)
        # Without a feed list, TensorFlow's own goes round `run`.
        return functools.partial(self.run, fetches) if feed_list is None else made

    sessions.BaseSession.run, sessions.BaseSession.make_callable = run, make_callable
    _wrappers.append(wrapper)


def elements(graph: tf.Graph, fetches: Any, feeds: Any) -> tuple[tuple[Any, ...], frozenset[Any]]:
    """The tensors and ops that a run fetches, and the tensors that it feeds."""
    with graph.as_default():
        fetched = sessions._FetchMapper.for_fetch(fetches).unique_fetches()
    fed = nest.flatten(list(feeds or ()), expand_composites=True)
    return tuple(fetched), frozenset(map(graph.as_graph_element, fed))


def plain(session: Any) -> tf.Session:
    """The session itself, or the one inside a `MonitoredSession`."""
    return session._tf_sess() if hasattr(session, "_tf_sess") else session


def error_with_code(code: int, error: tf.errors.OpError, text: str) -> tf.errors.OpError:
    """An error of the same op, of the class that this status code has."""
    return errors_impl.exception_type_from_error_code(code)(error.node_def, error.op, text)

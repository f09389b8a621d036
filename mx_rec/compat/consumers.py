"""Learning how a program uses a variable: the ops that it builds on it, and its fetches and feeds."""

from __future__ import annotations

import sys
from typing import Any, Callable, Container, NoReturn

from tensorflow.python.client import session

from mx_rec.compat import tf
from mx_rec.compat.variables import RefVariable

_KEY = "_mx_rec_consumers"


def watch(graph: tf.Graph, names: Container[str], see: Callable[[tf.Operation], None]) -> None:
    """From now on, calls `see` with each new op of `graph` that has an input from an op in `names`.

    It is an attribute scope that never ends, and whose function gives no attribute.
    """

    def no_attribute(node: tf.NodeDef) -> None:
        if any(name.partition(":")[0] in names for name in node.input):
            # TensorFlow is iterating over the scopes, and `see` may enter more.
            scopes = graph._attr_scope_map
            graph._attr_scope_map = {key: scopes[key] for key in scopes if key != _KEY}
            try:
                see(graph.get_operation_by_name(node.name))
            finally:
                graph._attr_scope_map = scopes

    graph._attr_scope_map[_KEY] = no_attribute


def is_stateful(op: tf.Operation) -> bool:
    """Whether `op` has a state or an effect, or may write to a ref variable."""
    return op._is_stateful or any(dtype._is_ref_dtype for dtype in op._input_types)


def place(op: tf.Operation, device: str) -> None:
    op._set_device(device)


class WatchedVariable(RefVariable):
    """It is told of fetches, and refuses feeds and what only a resource variable can do."""

    def on_fetch(self) -> None:
        raise NotImplementedError

    def feed_error(self) -> Exception:
        raise NotImplementedError

    def keras_or_tape_message(self) -> str:
        raise NotImplementedError

    def eval(self, session: tf.Session | None = None) -> Any:
        self.on_fetch()
        return super().eval(session)

    # A ref variable has these two only to raise an empty AttributeError.

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.raw_ops.GatherV2(params=self, indices=indices, axis=0, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.raw_ops.GatherNd(params=self, indices=indices, name=name)

    @property
    def _id(self) -> NoReturn:
        raise TypeError(self.keras_or_tape_message())

    _unique_id = _id

    # TensorFlow itself asks a ref variable for these two.

    @property
    def handle(self) -> NoReturn:
        self._refuse_keras_or_tape()
        raise AttributeError(f"{self!r} is a ref variable, and has no handle.")

    @property
    def _shared_name(self) -> str:
        self._refuse_keras_or_tape()
        return super()._shared_name

    def _refuse_keras_or_tape(self) -> None:
        asking = sys._getframe(2).f_globals.get("__name__", "")
        if ("keras" in asking and "optimizer" in asking) or asking.endswith("eager.backprop"):
            raise TypeError(self.keras_or_tape_message())


def _fetch(variable: WatchedVariable) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    variable.on_fetch()
    return [variable], lambda values: values[0]


def _feed(variable: WatchedVariable, value: object = None) -> NoReturn:
    raise variable.feed_error()


session.register_session_run_conversion_functions(WatchedVariable, _fetch, _feed, _feed)

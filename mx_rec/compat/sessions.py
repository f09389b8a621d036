"""Taking over a session's runs, and running GraphDefs with no Python object for each op."""

from __future__ import annotations

import abc
import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterable, Mapping, Sequence

from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
from tensorflow.python.client import session as _session
from tensorflow.python.framework import c_api_util
from tensorflow.python.grappler import cluster, tf_optimizer
from tensorflow.python.ops import script_ops

from mx_rec.compat import tf

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"

_c = _session.tf_session


class Runner(abc.ABC):
    @abc.abstractmethod
    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        targets: Sequence[str],
        options: Any,
        metadata: Any,
    ) -> list[Any]:
        """Tensors and ops go by name. The last two are for `BareSession.run`."""

    @abc.abstractmethod
    def restore_names(self, metadata: tf.RunMetadata) -> None:
        """Makes what `run` recorded speak of the ops of the session's graph."""

    @abc.abstractmethod
    def close(self) -> None: ...


def divert(choose: Callable[[tf.Session], Runner | None]) -> Callable[[], None]:
    """Each new session for which `choose` gives a runner runs through that. Gives the undo."""
    create = _session.BaseSession.__init__

    @functools.wraps(create)
    def create_diverted(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        self._runner = choose(self)
        if self._runner is not None:
            self.__class__ = _diverted(self.__class__)

    _session.BaseSession.__init__ = create_diverted
    return lambda: setattr(_session.BaseSession, "__init__", create)


@functools.lru_cache(maxsize=None)
def _diverted(base: Any) -> type:
    class Diverted(base):
        def run(
            self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
        ) -> Any:
            result = super().run(fetches, feed_dict, options, run_metadata)
            if run_metadata is not None:
                self._runner.restore_names(run_metadata)
            return result

        def make_callable(
            self, fetches: Any, feed_list: Any = None, accept_options: bool = False
        ) -> Callable[..., Any]:
            made = super().make_callable(fetches, feed_list, accept_options)
            if accept_options and feed_list is None:
                return functools.partial(self.run, fetches, None)
            return made

        def partial_run_setup(self, fetches: Any, feeds: Any = None) -> Any:
            raise _unimplemented("partial_run", "Use run")

        def close(self) -> None:
            self._runner.close()
            super().close()

        def _call_tf_sessionrun(
            self, options: Any, feeds: Any, fetches: Any, targets: Any, metadata: Any
        ) -> list[Any]:
            return self._runner.run(
                {_name_of(tensor): value for tensor, value in feeds.items()},
                [_name_of(tensor) for tensor in fetches],
                [_c.TF_OperationName(op) for op in targets],
                options,
                metadata,
            )

        def _make_callable_from_options(self, options: Any) -> Callable[..., list[Any]]:
            if options.tensor_connection:
                raise _unimplemented("tensor_connection", "Connect the tensors in the graph")
            feeds, fetches = [_tensor(self.graph, n) for n in options.feed], list(options.fetch)
            wanted = ([_tensor(self.graph, name) for name in fetches], list(options.target))
            run_options = tf.RunOptions.FromString(options.run_options.SerializeToString())

            def call(*values: Any, run_metadata: tf.RunMetadata | None = None) -> list[Any]:
                if len(values) != len(feeds):
                    message = f"Expected {len(feeds)} feed tensors, but got {len(values)}"
                    raise tf.errors.InvalidArgumentError(None, None, message)
                return self.run(wanted, dict(zip(feeds, values)), run_options, run_metadata)[0]

            return call

    Diverted.__name__ = Diverted.__qualname__ = base.__name__
    return Diverted


def _unimplemented(what: str, remedy: str) -> Exception:
    message = f"The emulated card has no {what}. {remedy}, or a session with no NpuOptimizer."
    return tf.errors.UnimplementedError(None, None, message)


def _tensor(graph: tf.Graph, name: str) -> str:
    return graph.get_tensor_by_name(name if ":" in name else f"{name}:0").name


def _name_of(tensor: Any) -> str:
    return f"{_c.TF_OperationName(tensor.oper)}:{tensor.index}"


class PyFunction:
    """A `PyFunc` node whose attribute `token` is this one's calls `function`, while this lives."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.token: bytes = script_ops._py_funcs.insert(function).encode()


class BareSession:
    """A session over a graph of its own, which grows by whole GraphDefs."""

    def __init__(self, config: tf.ConfigProto) -> None:
        self._graph = tf.Graph()
        self._session = tf.Session(graph=self._graph, config=config)
        self._ops: dict[str, Any] = {}

    def add(self, graph_def: tf.GraphDef, earlier: Iterable[str]) -> None:
        """`earlier` has the inputs, as "op:0" or "^op", that come from what was added before."""
        scoped = c_api_util.ScopedTFImportGraphDefOptions()
        names = [node.name for node in graph_def.node]
        for name in names:
            _c.TF_ImportGraphDefOptionsAddReturnOperation(scoped.options, name)
        for name in earlier:
            if name.startswith("^"):
                op = self.op(name[1:])
                _c.TF_ImportGraphDefOptionsRemapControlDependency(scoped.options, name[1:], op)
            else:
                tensor = self.tensor(name)
                _c.TF_ImportGraphDefOptionsAddInputMapping(
                    scoped.options, name.rpartition(":")[0], tensor.index, tensor
                )
        with c_api_util.tf_buffer(graph_def.SerializeToString()) as data, self._c_graph() as graph:
            results = _c.TF_GraphImportGraphDefWithResults(graph, data, scoped.options)
            self._ops.update(zip(names, _c.TF_ImportGraphDefResultsReturnOperations(results)))
            _c.TF_DeleteImportGraphDefResults(results)
        self._session._extend_graph()

    def op(self, name: str) -> Any:
        return self._ops[name]

    def tensor(self, name: str) -> Any:
        op, _, index = name.rpartition(":")
        return c_api_util.tf_output(self.op(op), int(index))

    def run(self, feeds: Any, fetches: Any, targets: Any, options: Any, metadata: Any) -> list[Any]:
        """Takes what `op` and `tensor` gave."""
        return self._session._call_tf_sessionrun(options, feeds, fetches, targets, metadata)

    def close(self) -> None:
        self._session.close()

    def _c_graph(self) -> ContextManager[Any]:
        graph = self._graph._c_graph
        return graph.get() if hasattr(graph, "get") else contextlib.nullcontext(graph)


def optimized(
    graph_def: tf.GraphDef, kept: Iterable[str], config: tf.ConfigProto, label: str
) -> tf.GraphDef:
    """As Grappler leaves it. The functions that it makes have `label` in their names."""
    meta = tf.MetaGraphDef(graph_def=graph_def)
    meta.collection_def["train_op"].node_list.value.extend(kept)
    host = cluster.Cluster(devices=[NamedDevice(name=HOST, properties={"type": "CPU"})])
    try:
        return tf_optimizer.OptimizeGraph(config, meta, False, label.encode(), host) or graph_def
    except (tf.errors.OpError, ValueError):
        return graph_def  # A session, too, runs the graph as it is when Grappler fails.
    finally:
        host.Shutdown()

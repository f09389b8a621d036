"""The hook that dumps tensors and table rows at chosen steps."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Mapping

import numpy as np

from mx_rec.compat import graphs, inspection, tf, walks
from mx_rec.config import arguments
from mx_rec.distributed import ranks
from mx_rec.files import path_of
from mx_rec.log import logger
from mx_rec.monitor import dump_files, gradients
from mx_rec.monitor.hook import MonitorHook, readable_name
from mx_rec.native.ops import may_be_lazy
from mx_rec.v1.lookups.lookup import sparse_lookup
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.table import Table
from mx_rec.v1.variable import table_of


class DumpHook(MonitorHook):
    """Writes `tensors` as each of `steps` computed them, and variables and `rows` as it left them.

    Args:
        output_dir: Gets a file for each step and rank. `mx-rec compare` reads two such directories.
        steps: A list or a range of global steps, from 1. Runs that do not train are not steps.
        tensors: A list of tensors, variables or their names, or a dict from a label to one.
        rows: A dict from a table or its name to keys. A key with no row gives zeros.

    Raises:
        ValueError: There is nothing to dump, or a tensor is a table's cache or cannot be fetched.

    Example:
        >>> table, loss, train = small_model()
        >>> hook = DumpHook("dump", steps=[1], tensors={"loss": loss}, rows={"items": [1, 9]})
        >>> with tf.train.MonitoredSession(hooks=[hook, GraphModifierHook()]) as session:
        ...     session.run(train)
        >>> np.load("dump/step-1.rank-0.npz")["values_1"].tolist()
        [[0.75, 0.75], [0.0, 0.0]]
    """

    def __init__(
        self,
        output_dir: Any,
        steps: Collection[int],
        tensors: Iterable[Any] | Mapping[str, Any] = (),
        rows: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        self._output_dir = arguments.directory("output_dir", output_dir)
        self._steps = _steps_of(steps)
        self._tensors = _labelled(tensors)
        if not isinstance(rows, (Mapping, type(None))):
            raise TypeError(f"rows must be a dict from a table or its name to keys, not {rows!r}.")
        self._keys = dict(_table_and_keys(table, keys) for table, keys in (rows or {}).items())
        if not self._tensors and not self._keys:
            raise ValueError("DumpHook has nothing to dump. Give it tensors, rows or both.")
        self._in_step: dict[str, str] = {}
        self._after_step: dict[str, str] = {}
        self._reads: dict[str, str] = {}
        self._feeds: dict[str, np.ndarray] = {}
        self._trains: dict[tuple[str, ...], bool] = {}
        self._last_step = 0
        self._is_training = self._has_dumped = False

    def _install(self, graph: tf.Graph) -> None:
        path_of(self._output_dir).mkdir(parents=True, exist_ok=True)
        self._in_step, self._after_step, self._feeds, self._trains = {}, {}, {}, {}
        variables = {v.name: v for v in (*tf.global_variables(), *tf.local_variables())}
        for label, name in self._tensors.items():
            # Read with the step, a variable could be from before its update or after.
            if name in variables:
                self._after_step[label] = readable_name(_checked(variables[name]))
            else:
                self._in_step[label] = _written_out(_tensor_named(graph, name)).name
        for name, keys in self._keys.items():
            table = graph_model.of(graph).table_named(name)
            with graphs.top_level(graph), tf.name_scope("mx_rec/dump/"):
                ids = tf.placeholder(tf.int64, [len(keys)])
                self._reads[name] = sparse_lookup(table, ids, len(keys), is_train=False).name
            self._feeds[ids.name] = keys

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._last_step = self._step(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        self._is_training = self._is_step(run_context)
        if self._is_training and self._last_step + 1 in self._steps:
            return tf.train.SessionRunArgs(self._in_step)
        return None

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if not self._is_training:
            return
        self._runs += 1
        session, expected = run_context.session, self._last_step + 1
        self._last_step = self._step(session)
        # The global step stays in a micro-batch, and moves by two if two optimizers advance it.
        if self._last_step < expected or expected not in self._steps:
            return
        variables, rows = session.run([self._after_step, self._reads], self._feeds)
        values = {**(run_values.results or {}), **variables}
        entries = [dump_files.Entry(label, _storable(values[label])) for label in self._tensors]
        entries += [dump_files.Entry(name, rows[name], keys) for name, keys in self._keys.items()]
        path = dump_files.write(self._output_dir, expected, ranks.get_rank_id(), entries)
        self._has_dumped = True
        logger.debug("Dumped step %d to %s.", expected, path)

    def end(self, session: tf.Session) -> None:
        if not self._has_dumped:
            logger.warning(
                "DumpHook wrote nothing: none of its steps was trained. The step is now %d.",
                self._last_step,
            )

    def _is_step(self, run_context: tf.train.SessionRunContext) -> bool:
        """Whether the run trains. In another, the hook's fetches would take a batch or lack a feed."""
        graph = run_context.session.graph
        fetches = tf.nest.flatten(run_context.original_args.fetches)
        elements = [_element(graph, fetch) for fetch in fetches]
        ops = [getattr(element, "op", element) for element in elements if element is not None]
        names = tuple(op.name for op in ops)
        if names not in self._trains:
            self._trains[names] = any(map(_updates, walks.reach(ops, walks.before)))
        return self._trains[names]


def _element(graph: tf.Graph, fetch: Any) -> Any:
    """None for what is no tensor or op. If that is a mistake, the session will say so."""
    try:
        return graph.as_graph_element(fetch)
    except (TypeError, ValueError, KeyError):
        return None


def _updates(op: tf.Operation) -> bool:
    kinds = {gradient.kind for gradient in gradients.applied_by(op)}
    # Of the assignments, only one that subtracts: a metric adds.
    return bool(kinds - {gradients.Kind.ASSIGN}) or op.type.startswith("AssignSub")


def _steps_of(steps: Any) -> range | frozenset[int]:
    if isinstance(steps, (str, bytes)) or not isinstance(steps, Collection):
        raise TypeError(f"steps must be a list or a range of step numbers, not {steps!r}.")
    if not isinstance(steps, range):
        steps = frozenset(arguments.integer("A step to dump", step, 1) for step in steps)
    if not steps or (isinstance(steps, range) and max(steps[0], steps[-1]) < 1):
        raise ValueError("DumpHook has no step to dump. The first step is 1.")
    return steps


def _labelled(tensors: Any) -> dict[str, str]:
    """Each label's tensor or variable, by name."""
    if isinstance(tensors, (str, *inspection.TENSOR_OR_VARIABLE)):
        tensors = [tensors]
    if not isinstance(tensors, Iterable):
        raise TypeError(f"tensors must be a list or a dict, not {tensors!r}.")
    if not isinstance(tensors, Mapping):
        return {name: name for name in map(_name_of, tensors)}
    for label in tensors:
        if not isinstance(label, str):
            raise TypeError(f"The label of a tensor to dump must be a string, not {label!r}.")
    return {label: _name_of(tensor) for label, tensor in tensors.items()}


def _name_of(tensor: Any) -> str:
    if isinstance(tensor, str):
        return tensor if ":" in tensor else f"{tensor}:0"
    if not isinstance(tensor, inspection.TENSOR_OR_VARIABLE):
        raise TypeError(
            f"DumpHook takes tensors, variables and their names, not {tensor!r}. Of a sparse tensor "
            "or a gradient, give the `values`."
        )
    return _checked(tensor).name


def _checked(variable: Any) -> Any:
    if table_of(variable) is not None:
        raise ValueError(
            f"'{variable.op.name}' is a table's cache, whose rows change places. Name the keys to "
            "dump, in `rows`."
        )
    return variable


def _tensor_named(graph: tf.Graph, name: str) -> tf.Tensor:
    tensor = _element(graph, name)
    if tensor is None:
        raise ValueError(f"DumpHook cannot dump '{name}': the graph has no such tensor.")
    if tensor.dtype in (tf.resource, tf.variant) or not graph.is_fetchable(tensor):
        raise ValueError(
            f"DumpHook cannot dump '{name}': it is a handle, or is inside a cond or a loop. Give a "
            "tensor that Session.run can fetch."
        )
    return tensor


def _written_out(tensor: tf.Tensor) -> tf.Tensor:
    """A name from the graph may be that of lazy rows, which a fetch would give as two numbers."""
    if not may_be_lazy(tensor):
        return tensor
    with graphs.top_level(tensor.graph), tf.name_scope("mx_rec/dump/"):
        return graph_model.of(tensor.graph).backend.kernels.written_out(tensor)


def _table_and_keys(table: Any, keys: Any) -> tuple[str, np.ndarray]:
    name = table.table_name if isinstance(table, Table) else table
    if not isinstance(name, str):
        raise TypeError(f"rows must be a dict from a table or its name to keys, and has {table!r}.")
    if isinstance(keys, (str, bytes)) or not isinstance(keys, Collection) or not len(keys):
        raise TypeError(f"The keys to dump from table '{name}' must be a list, not {keys!r}.")
    what = f"A key to dump from table '{name}'"
    listed = keys.ravel().tolist() if isinstance(keys, np.ndarray) else keys
    return name, np.array([arguments.integer(what, key, -(2**63)) for key in listed], np.int64)


def _storable(value: Any) -> np.ndarray:
    """In a type that NumPy stores without a pickle, and reads without TensorFlow."""
    array = np.asarray(value)
    if array.dtype == object:
        return array.astype(np.bytes_)
    return array.astype(np.float32) if array.dtype == tf.bfloat16.as_numpy_dtype else array

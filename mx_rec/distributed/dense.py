"""The dense variables: the same start on every rank, and then the same updates."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from mx_rec.backends import npu
from mx_rec.compat import graphs, tf
from mx_rec.compat.optimizers import WrappingOptimizer
from mx_rec.config import arguments
from mx_rec.distributed import averaging, collectives, gradient_kind, gradient_origin
from mx_rec.distributed.ranks import get_rank_size


def broadcast_variables(
    var_list: Iterable[tf.Variable] | None = None, root_rank: int = 0
) -> tf.Operation:
    """Gives every rank the root's values of the dense variables.

    Args:
        var_list: By default, the global variables. Tables are always left out.
        root_rank: The rank whose values are sent.

    Returns:
        An op, which every rank must run.

    Example:
        >>> tf.Session().run(broadcast_variables())
    """
    listed = tf.global_variables() if var_list is None else var_list
    variables = [
        v for v in listed if not gradient_kind.is_table(v) and collectives.is_supported(v.dtype)
    ]
    if get_rank_size() == 1 and root_rank == 0:
        return tf.no_op(name="broadcast_variables")
    with tf.name_scope("broadcast_variables"):
        # On Ascend the variables are the card's, and whole-graph mode allows no host op in between.
        values = (npu.hccl_ops() or collectives).broadcast(variables, root_rank)
        return tf.group([tf.assign(variable, value) for variable, value in zip(variables, values)])


class BroadcastHook(tf.train.SessionRunHook):
    """Runs `broadcast_variables` in each new session, so that the ranks start alike.

    Args:
        root_rank: The rank whose values are sent.

    Example:
        >>> weight = tf.Variable(3)
        >>> tf.train.MonitoredSession(hooks=[BroadcastHook()]).run(weight).item()
        3
    """

    def __init__(self, root_rank: int = 0) -> None:
        self._root_rank = root_rank

    def begin(self) -> None:
        self._broadcast = broadcast_variables(root_rank=self._root_rank)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        session.run(self._broadcast)

    def end(self, session: tf.Session) -> None:
        # A hook outlives its graph under Estimator, and must not keep it alive.
        self._broadcast = None


def clip_by_global_norm(
    t_list: Sequence[Any], clip_norm: Any, name: str | None = None
) -> tuple[list[Any], tf.Tensor]:
    """`tf.clip_by_global_norm`, with every rank's shard of the tables' gradients in the norm.

    A rank's gradient of a table covers only its own shard, so TensorFlow's call would clip each rank
    differently. It logs a warning if it gets such a gradient.

    Args:
        t_list: Gradients. The dense ones must be reduced already.
        clip_norm: The largest global norm.
        name: A name scope for the ops.

    Returns:
        The clipped gradients, and the global norm.

    Example:
        >>> tf.Session().run(clip_by_global_norm([tf.constant([3.0, 4.0])], 2.5)[0][0]).tolist()
        [1.5, 2.0]
    """
    t_list, sharded = list(t_list), gradient_kind.Kind.SHARDED
    shards = [t for t in t_list if gradient_kind.of(t) is sharded]
    if not shards:
        return tf.clip_by_global_norm(t_list, clip_norm, name=name)
    others = [t for t in t_list if t is not None and gradient_kind.of(t) is not sharded]
    with tf.name_scope(name, "clip_over_ranks"):
        squares = tf.add_n([tf.reduce_sum(tf.square(shard.values)) for shard in shards])
        squares = _allreduce(squares)
        if others:
            squares += tf.square(tf.cast(tf.global_norm(others), tf.float32))
        return tf.clip_by_global_norm(t_list, clip_norm, use_norm=tf.sqrt(squares))


class DistributedOptimizer(WrappingOptimizer):
    """Reduces each dense gradient over the ranks, once. Tables' gradients pass through as they are.

    That happens in `compute_gradients`, so clipping sees reduced gradients. `apply_gradients` reduces
    those that are not made from its results. A fed gradient counts as reduced if its variable went
    through `compute_gradients`.

    Args:
        optimizer: It applies the gradients.
        reduction: `"sum"` or `"mean"`.
        average_every_steps: If given, each rank applies its own gradients, times the number of ranks
            for `"sum"`, and the variables are averaged this often.

    Raises:
        ValueError: An argument is out of range, or a gradient adds a reduced one to an unreduced one.

    Example:
        >>> weight = tf.Variable(1.0)
        >>> train = DistributedOptimizer(tf.train.GradientDescentOptimizer(0.25)).minimize(weight * 2)
        >>> with tf.train.MonitoredSession(hooks=[BroadcastHook()]) as session:
        ...     session.run(train), session.run(weight).item()
        (None, 0.5)
    """

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        reduction: str = "sum",
        average_every_steps: int | None = None,
    ) -> None:
        super().__init__(optimizer, "Distributed")
        self._reduction = arguments.choice("reduction", reduction, ("sum", "mean"))
        every = average_every_steps
        self._every = None if every is None else arguments.integer("average_every_steps", every, 1)
        self._computed: set[tf.Operation] = set()  # Variables that went through compute_gradients.

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """They come reduced, ready for clipping."""
        pairs = list(self._optimizer.compute_gradients(*args, **kwargs))
        self._computed.update(variable.op for _, variable in pairs)
        return [(self._reduced_once(g, v, False), v) for g, v in pairs]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        """It reduces each gradient that is not made from one that `compute_gradients` gave."""
        pairs = [
            (self._reduced_once(g, v, getattr(v, "op", None) in self._computed), v)
            for g, v in grads_and_vars
        ]
        applied = self._optimizer.apply_gradients(pairs, global_step, name)
        dense = [v for g, v in pairs if g is not None and _is_dense(v)]
        if self._every is None or get_rank_size() == 1 or not dense:
            return applied
        with tf.name_scope("average_variables"):
            return averaging.after(applied, dense, self._every)

    def _reduced_once(self, gradient: Any, variable: Any, is_reduced_if_fed: bool) -> Any:
        if gradient is None or get_rank_size() == 1 or not _is_dense(variable):
            return gradient
        values = tf.convert_to_tensor(getattr(gradient, "values", gradient))
        origins = gradient_origin.origins(values)
        if len(origins) > 1:
            raise ValueError(
                f"The gradient for '{variable.op.name}' mixes one that DistributedOptimizer has "
                "reduced with one of this rank's own. Take all its parts from compute_gradients, or "
                "all from tf.gradients."
            )
        is_reduced = gradient_origin.Origin.REDUCED in origins if origins else is_reduced_if_fed
        return gradient if is_reduced else self._reduce(gradient, variable)

    def _reduce(self, gradient: Any, variable: Any) -> Any:
        ranks = get_rank_size()
        is_mean, is_local = self._reduction == "mean", self._every is not None
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        values = gradient.values if is_sparse else tf.convert_to_tensor(gradient)
        with graphs.counted_as(values.graph, 0):
            if is_local:
                values = values if is_mean else values * ranks
            else:
                if not is_sparse:
                    values.set_shape(variable.shape)
                values = collectives.allgather(values) if is_sparse else _allreduce(values)
                values = values / ranks if is_mean else values
            values = gradient_origin.tag_reduced(values)
            if not is_sparse:
                return values
            indices = gradient.indices if is_local else collectives.allgather(gradient.indices)
            return tf.IndexedSlices(values, indices, gradient.dense_shape)


def _allreduce(values: tf.Tensor) -> tf.Tensor:
    return (npu.hccl_ops() or collectives).allreduce(values, "sum")


def _is_dense(variable: object) -> bool:
    # A `_by_addr` program pairs a table's gradient with a tensor.
    return not isinstance(variable, tf.Tensor) and not gradient_kind.is_table(variable)


def average_variables(var_list: Iterable[tf.Variable] | None = None) -> tf.Operation:
    """Gives every rank the mean of the ranks' values.

    Args:
        var_list: Dense variables; by default, the trainable ones.

    Returns:
        An op, which every rank must run.

    Example:
        >>> tf.Session().run(average_variables())
    """
    variables = list(tf.trainable_variables() if var_list is None else var_list)
    if get_rank_size() == 1:
        return tf.no_op(name="average_variables")
    with tf.name_scope("average_variables"):
        means = [_allreduce(v) / get_rank_size() for v in variables]
        return tf.group([tf.assign(variable, mean) for variable, mean in zip(variables, means)])

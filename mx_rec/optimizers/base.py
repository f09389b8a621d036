"""Lets an optimizer that is written with TensorFlow's own ops train a table."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from mx_rec.compat import estimators, optimizers, tf
from mx_rec.config import arguments, names
from mx_rec.optimizers import pairs
from mx_rec.optimizers.fused import FusedOptimizer, takes_a_step
from mx_rec.v1.lookups import gradients, updates
from mx_rec.v1.variable import CacheVariable

__all__ = ["CustomizedOptimizer", "for_tables"]


class CustomizedOptimizer:
    """For an optimizer of your own: inherit it beside a `tf.compat.v1.train.Optimizer`, in either order.

    The slots that the optimizer makes for a table then follow its rows. In
    `_apply_sparse_duplicate_indices(grad, var)`, gather from and scatter into `var` and its slots at
    `grad.indices`. Those are distinct cache rows, and the only ones that it may write.

    Attributes:
        optimizer_type: Names the slots in checkpoints, in place of the optimizer's name.
        unique_name, base_name, slot_num, derivative: Rec SDK's, for a subclass's own use.

    Example:
        >>> class SignDescent(tf.train.GradientDescentOptimizer, CustomizedOptimizer):
        ...     def _apply_sparse_duplicate_indices(self, grad, var):
        ...         return tf.scatter_sub(var, grad.indices, self._learning_rate * tf.sign(grad.values))
        >>> table = create_table(tf.int64, 1, "items", tf.ones_initializer())
        >>> row = sparse_lookup(table, [7])
        >>> train = SignDescent(0.25).minimize(9 * row, var_list=[table.variable])
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [session.run([row, train])[0].item() for _ in range(3)]
        [1.0, 0.75, 0.5]
    """

    unique_name = ""
    base_name = ""
    optimizer_type = ""
    _slot_num = 0
    _derivative = 1

    def __init_subclass__(cls) -> None:
        # The TensorFlow class usually comes first among the bases, so overriding would not work.
        super().__init_subclass__()
        _TO_TABLES.install(cls)

    def _get_name(self, name: str = "CustomizedOptimizer") -> None:
        # The same in every graph, or a second Estimator.train would not find its own checkpoint.
        self.unique_name = self.base_name = name

    @property
    def slot_num(self) -> int:
        return self._slot_num

    @property
    def derivative(self) -> int:
        return self._derivative

    def get_slot_init_values(self) -> Sequence[float] | None:
        """A new key's value in each slot, in the order they are made. None to use their initializers."""
        return None


def for_tables(optimizer: tf.train.Optimizer) -> tf.train.Optimizer:
    """Lets a stock optimizer train tables as well as dense variables, its slots following the rows.

    Args:
        optimizer: A `tf.compat.v1.train.Optimizer` that writes only the rows of its gradient. Momentum,
            RMSProp and Adadelta do, and Adam does not. Gradient descent has no slots, and needs no copy.

    Returns:
        A copy of it. `minimize(loss)` trains the trainable variables, or the tables if there are none;
        to train both, give `var_list`. In a canned Estimator it trains both.

    Raises:
        TypeError: It is a Keras optimizer, or its learning rate is a schedule.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 1, "items", tf.ones_initializer()), [7])
        >>> train = for_tables(tf.train.MomentumOptimizer(0.25, momentum=0.5)).minimize(row)
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [session.run([row, train])[0].item() for _ in range(3)]
        [1.0, 0.75, 0.375]
    """
    if isinstance(optimizer, (CustomizedOptimizer, FusedOptimizer)):
        return optimizer
    if not isinstance(optimizer, tf.train.Optimizer):
        raise TypeError(
            f"for_tables takes a tf.compat.v1.train.Optimizer, not {optimizer!r}. A Keras optimizer "
            "cannot train a table: use its namesake in mx_rec.optimizers or tf.compat.v1.train."
        )
    rate = optimizers.learning_rate_of(optimizer)
    if takes_a_step(rate):
        raise TypeError(
            f"The learning rate of {optimizer.get_name()} is {rate!r}, and a tf.compat.v1.train "
            "optimizer takes no schedule. Pass schedule(tf.compat.v1.train.get_or_create_global_step"
            "()), or train the tables with an optimizer from mx_rec.optimizers, which takes one."
        )
    stock: type = type(optimizer)
    return optimizers.copy_as(optimizer, _adapted_class(stock))


@functools.lru_cache(maxsize=None)
def _adapted_class(cls: type) -> type:
    def compute_gradients(
        self: Any, loss: Any, var_list: Any = None, *args: Any, **more: Any
    ) -> Any:
        # Beside dense variables the tables may be another optimizer's, but a canned model has none.
        dense = tf.trainable_variables()
        if var_list is None and (not dense or estimators.is_called_by_canned_model()):
            var_list = dense + pairs.table_variables(loss)
        elif var_list is not None:
            var_list = pairs.variables_in(var_list)
        return cls.compute_gradients(self, loss, var_list, *args, **more)  # type: ignore[attr-defined]

    return type(cls.__name__, (cls, CustomizedOptimizer), {"compute_gradients": compute_gradients})


def _slot(
    optimizer: Any, variable: CacheVariable, name: str, first_value: Callable[[], Any]
) -> tf.Variable:
    table = variable.table
    made = optimizer.get_slot(variable, name)
    if made is not None:
        return made
    what = f"The first value of slot '{name}' of table '{table.table_name}'"
    declared = optimizer.get_slot_init_values()
    index = sum(
        optimizer.get_slot(variable, other) is not None for other in optimizer.get_slot_names()
    )
    if declared is not None and index >= len(declared):
        raise ValueError(f"{what} is missing: get_slot_init_values() gives only {len(declared)}.")
    value = _uniform_value(first_value()) if declared is None else declared[index]
    if value is None:
        raise ValueError(f"{what} is not one constant. Give it in get_slot_init_values().")
    stored_name = names.cleaned(f"{optimizer.optimizer_type or optimizer.get_name()}_{name}")
    return pairs.slot(optimizer, table, name, stored_name, arguments.number(what, value))


def _uniform_value(tensor: Any) -> float | None:
    """The one value that fills `tensor`, found without building it at the cache's size."""
    tensor = tf.convert_to_tensor(tensor)
    if tensor.op.type == "Mul":
        left, right = map(_uniform_value, tensor.op.inputs)
        return None if left is None or right is None else left * right
    if tensor.op.type == "Fill":
        tensor = tensor.op.inputs[1]
    if tensor.op.type == "Const" and len(tensor.op.get_attr("value").float_val) == 1:
        return tensor.op.get_attr("value").float_val[0]
    values = tf.get_static_value(tensor)
    return None if values is None or np.unique(values).size != 1 else float(np.ravel(values)[0])


_TO_TABLES = optimizers.SlotInterceptor(
    CacheVariable,
    slot=_slot,
    update=lambda variable, gradient, apply: updates.with_stock_ops(
        variable.table, gradient, apply
    ),
    dense_gradient_error=lambda variable: gradients.dense_gradient_error(variable.table),
)

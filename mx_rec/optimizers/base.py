"""Lets an optimizer that is written with TensorFlow's own ops train a table."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from typing import Any, Callable, Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.core import arguments, gradients, updates
from mx_rec.core.table import Table, table_of
from mx_rec.optimizers import pairs
from mx_rec.optimizers.fused import FusedOptimizer

__all__ = ["CustomizedOptimizer", "for_tables"]

Method = Callable[..., Any]


class CustomizedOptimizer:
    """Inherit it beside a `tf.compat.v1.train.Optimizer`, in either order.

    The slots that the optimizer makes for a table then follow its rows. In
    `_apply_sparse_duplicate_indices(grad, var)`, `grad.indices` are distinct cache rows, and the only
    ones that it may write.
    """

    unique_name = ""
    base_name = ""
    optimizer_type = ""
    _slot_num = 0
    _derivative = 1
    _is_updating_table = False

    def __init_subclass__(cls) -> None:
        # The TensorFlow class usually comes first among the bases, so overriding would not work.
        super().__init_subclass__()
        for name, wrap in _WRAPPERS.items():
            if hasattr(cls, name):
                setattr(cls, name, functools.wraps(getattr(cls, name))(wrap(getattr(cls, name))))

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
    """A copy of a stock optimizer that trains tables too, with its slots following the rows."""
    if isinstance(optimizer, (CustomizedOptimizer, FusedOptimizer)):
        return optimizer
    if not isinstance(optimizer, tf.train.Optimizer):
        raise TypeError(f"for_tables takes a tf.compat.v1.train.Optimizer, not {optimizer!r}.")
    adapted = copy.copy(optimizer)
    stock: type = type(optimizer)
    adapted.__class__ = _adapted_class(stock)
    adapted.__dict__.update(_slots={}, _non_slot_dict={})
    return adapted


@functools.lru_cache(maxsize=None)
def _adapted_class(cls: type) -> type:
    return type(cls.__name__, (cls, CustomizedOptimizer), {})


def _slot(optimizer: Any, table: Table, name: str, first_value: Callable[[], Any]) -> tf.Variable:
    made = optimizer.get_slot(table.variable, name)
    if made is not None:
        return made
    what = f"The first value of slot '{name}' of table '{table.table_name}'"
    declared = optimizer.get_slot_init_values()
    index = sum(
        optimizer.get_slot(table.variable, other) is not None
        for other in optimizer.get_slot_names()
    )
    if declared is not None and index >= len(declared):
        raise ValueError(f"{what} is missing: get_slot_init_values() gives only {len(declared)}.")
    value = _uniform_value(first_value()) if declared is None else declared[index]
    if value is None:
        raise ValueError(f"{what} is not one constant. Give it in get_slot_init_values().")
    stored_name = re.sub(
        r"[^A-Za-z0-9_.]", "_", f"{optimizer.optimizer_type or optimizer.get_name()}_{name}"
    )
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


def _zeros_slot(method: Method) -> Method:
    def make(self: Any, var: Any, slot_name: str, op_name: str) -> Any:
        table = table_of(var)
        if table is None:
            return method(self, var, slot_name, op_name)
        return _slot(self, table, slot_name, lambda: 0.0)

    return make


def _slot_from_value(method: Method) -> Method:
    def make(self: Any, var: Any, val: Any, slot_name: str, op_name: str) -> Any:
        table = table_of(var)
        if table is None:
            return method(self, var, val, slot_name, op_name)
        return _slot(self, table, slot_name, lambda: val)

    return make


def _slot_from_initializer(method: Method) -> Method:
    def make(
        self: Any, var: Any, initializer: Any, shape: Any, dtype: Any, slot_name: str, op_name: str
    ) -> Any:
        table = table_of(var)
        if table is None:
            return method(self, var, initializer, shape, dtype, slot_name, op_name)
        row_shape = [1, table.dim]
        return _slot(
            self,
            table,
            slot_name,
            lambda: initializer(row_shape) if callable(initializer) else initializer,
        )

    return make


def _sparse_update(method: Method) -> Method:
    def update(self: Any, grad: Any, var: Any) -> Any:
        table = table_of(var)
        if table is None or self._is_updating_table:
            return method(self, grad, var)
        self._is_updating_table = True
        try:
            # TensorFlow's own method only sums repeated rows, with ops that have no static shape.
            is_stock = inspect.unwrap(method) is tf.train.Optimizer._apply_sparse_duplicate_indices
            apply = type(self)._apply_sparse if is_stock else method
            return updates.outside_engine(table, grad, lambda rows: apply(self, rows, var))
        finally:
            self._is_updating_table = False

    return update


def _dense_update(method: Method) -> Method:
    def update(self: Any, grad: Any, var: Any) -> Any:
        table = table_of(var)
        if table is not None:
            raise gradients.dense_gradient_error(table)
        return method(self, grad, var)

    return update


_WRAPPERS = {
    "_zeros_slot": _zeros_slot,
    "_get_or_make_slot": _slot_from_value,
    "_get_or_make_slot_with_initializer": _slot_from_initializer,
    "_apply_sparse_duplicate_indices": _sparse_update,
    "_apply_dense": _dense_update,
}

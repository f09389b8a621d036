"""Wrapping a `tf.compat.v1.train.Optimizer`, and intercepting the private methods of one."""

from __future__ import annotations

import copy
import functools
import inspect
from dataclasses import dataclass
from typing import Any, Callable

from mx_rec.compat import tf
from mx_rec.compat.variables import StandIn, beside

Method = Callable[..., Any]

_IS_INTERCEPTING = "_mx_rec_is_intercepting"


class WrappingOptimizer(tf.train.Optimizer):
    """Leaves the gradients, slots and variables to another optimizer, `self._optimizer`."""

    def __init__(self, optimizer: tf.train.Optimizer, name: str) -> None:
        if not isinstance(optimizer, tf.train.Optimizer):
            raise TypeError(
                f"{type(self).__name__} wraps a tf.compat.v1.train.Optimizer, not {optimizer!r}. For "
                "a Keras optimizer, use its namesake there or in mx_rec.optimizers."
            )
        super().__init__(use_locking=False, name=name)
        self._optimizer = optimizer

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> list[tf.Variable]:
        return self._optimizer.variables()


def learning_rate_of(optimizer: tf.train.Optimizer) -> Any:
    """A stock optimizer's, as it was given. None if it has another name for it."""
    return getattr(optimizer, "_learning_rate", getattr(optimizer, "_lr", None))


def copy_as(optimizer: tf.train.Optimizer, subclass: type) -> tf.train.Optimizer:
    """An instance of `subclass` with the settings of `optimizer`, and none of its variables."""
    made = copy.copy(optimizer)
    made.__class__ = subclass
    made._slots, made._non_slot_dict = {}, {}
    return made


@dataclass(frozen=True)
class SlotInterceptor:
    """What an optimizer does for variables of one class, in place of its own methods.

    `slot(optimizer, variable, name, first_value)` gives a slot. `first_value()` builds what the
    optimizer would fill it with. `update(variable, gradient, apply)` gives the op of a sparse update,
    where `apply(gradient, weights)` builds the optimizer's own, for a gradient that names each row
    once. `weights` is the variable or a `StandIn` for it, whose slots are then stand-ins too.
    """

    variables: type
    slot: Callable[[Any, Any, str, Callable[[], Any]], tf.Variable]
    update: Callable[[Any, Any, Callable[[tf.IndexedSlices, Any], Any]], tf.Operation]
    dense_gradient_error: Callable[[Any], Exception]

    def install(self, cls: type) -> None:
        """Wraps the methods that `cls` has, wherever among its bases they come from."""
        for name, wrap in (
            ("get_slot", self._get_slot),
            ("_zeros_slot", self._zeros_slot),
            ("_get_or_make_slot", self._slot_from_value),
            ("_get_or_make_slot_with_initializer", self._slot_from_initializer),
            ("_apply_sparse_duplicate_indices", self._sparse_update),
            ("_apply_dense", self._dense_update),
        ):
            method = getattr(cls, name, None)
            if method is not None:
                setattr(cls, name, functools.wraps(method)(wrap(method)))

    def _get_slot(self, method: Method) -> Method:
        def get(optimizer: Any, var: Any, name: str) -> Any:
            if not isinstance(var, StandIn):
                return method(optimizer, var, name)
            return beside(var, method(optimizer, var.original, name))

        return get

    def _zeros_slot(self, method: Method) -> Method:
        def make(optimizer: Any, var: Any, slot_name: str, op_name: str) -> Any:
            if not isinstance(var, self.variables):
                return method(optimizer, var, slot_name, op_name)
            return self.slot(optimizer, var, slot_name, lambda: 0.0)

        return make

    def _slot_from_value(self, method: Method) -> Method:
        def make(optimizer: Any, var: Any, val: Any, slot_name: str, op_name: str) -> Any:
            if not isinstance(var, self.variables):
                return method(optimizer, var, val, slot_name, op_name)
            return self.slot(optimizer, var, slot_name, lambda: val)

        return make

    def _slot_from_initializer(self, method: Method) -> Method:
        def make(
            optimizer: Any,
            var: Any,
            initializer: Any,
            shape: Any,
            dtype: Any,
            slot_name: str,
            op_name: str,
        ) -> Any:
            def one_row() -> Any:
                row_shape = [1, *var.shape.as_list()[1:]]
                return initializer(row_shape) if callable(initializer) else initializer

            if not isinstance(var, self.variables):
                return method(optimizer, var, initializer, shape, dtype, slot_name, op_name)
            return self.slot(optimizer, var, slot_name, one_row)

        return make

    def _sparse_update(self, method: Method) -> Method:
        # TensorFlow's own method only sums repeated rows, with ops that have no static shape.
        is_stock = inspect.unwrap(method) is tf.train.Optimizer._apply_sparse_duplicate_indices

        def update(optimizer: Any, grad: Any, var: Any) -> Any:
            # Each class in a chain of subclasses has a wrapper, and only the outermost intercepts.
            if not isinstance(var, self.variables) or getattr(optimizer, _IS_INTERCEPTING, False):
                return method(optimizer, grad, var)
            apply = type(optimizer)._apply_sparse if is_stock else method
            setattr(optimizer, _IS_INTERCEPTING, True)
            try:
                return self.update(var, grad, functools.partial(apply, optimizer))
            finally:
                setattr(optimizer, _IS_INTERCEPTING, False)

        return update

    def _dense_update(self, method: Method) -> Method:
        def update(optimizer: Any, grad: Any, var: Any) -> Any:
            if isinstance(var, self.variables):
                raise self.dense_gradient_error(var)
            return method(optimizer, grad, var)

        return update

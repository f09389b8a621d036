"""Gives a Keras optimizer a part that updates the weights which it cannot update itself."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
from typing import Any, ContextManager, Iterator, Sequence

from mx_rec.compat import callers, tf, trackables
from mx_rec.compat.keras import IS_KERAS_3, keras

_STOCK = "_mx_rec_stock_class"


class Delegate(abc.ABC):
    """Takes some gradients out of each step. The optimizer still clips them, with its own."""

    has_peers = False  # Other processes make the same steps.

    def all_finite(self, is_finite: tf.Tensor) -> tf.Tensor:
        """Whether a loss scaler applies the step, given whether this process's gradients are finite."""
        return is_finite

    @abc.abstractmethod
    def joined(self, optimizer: Any, pairs: list[tuple[Any, Any]]) -> ContextManager[list[Any]]:
        """Surrounds a whole step. Gives the gradients to apply, with their weights."""

    @abc.abstractmethod
    def takes(self, weight: Any) -> bool:
        """Such a weight has no elements."""

    @abc.abstractmethod
    def build(self, optimizer: Any, weights: Sequence[Any]) -> dict[str, tf.Variable]:
        """Gives its variables for these weights, which are then saved with the optimizer's own."""

    @abc.abstractmethod
    def as_tensors(self, pairs: Sequence[tuple[Any, Any]]) -> ContextManager[list[tf.Tensor]]:
        """The gradients as a loss scaler can check and divide them. `step` then gets the results."""

    @abc.abstractmethod
    def step(self, optimizer: Any, pairs: Sequence[tuple[Any, Any]]) -> ContextManager[None]:
        """Holds gradients and their weights, while the optimizer applies the others."""

    @abc.abstractmethod
    def to_clip(self) -> list[tf.Tensor]:
        """The step's gradients, unscaled and accumulated."""

    @abc.abstractmethod
    def update(self, optimizer: Any, clipped: Sequence[tf.Tensor]) -> None:
        """Called only in a step that updates, and before `optimizer.iterations` moves on."""


class Delegating:
    """The first base of an optimizer's class, once `delegate` has changed that."""

    mx_rec_delegate: Delegate

    def _clip_gradients(self, grads: Sequence[Any]) -> list[Any]:
        own = list(grads)
        stock: Any = super()
        clipped = list(stock._clip_gradients(own + self.mx_rec_delegate.to_clip()))
        self.mx_rec_delegate.update(self, clipped[len(own) :])
        return clipped[: len(own)]

    @contextlib.contextmanager
    def _others(self: Any, pairs: list[tuple[Any, Any]]) -> Iterator[list[tuple[Any, Any]]]:
        delegate = self.mx_rec_delegate
        is_taken = [gradient is not None and delegate.takes(weight) for gradient, weight in pairs]
        taken = list(itertools.compress(pairs, is_taken))
        others = [pair for pair, is_gone in zip(pairs, is_taken) if not is_gone]
        if taken:
            _build(self, [weight for _, weight in pairs])
            if all(gradient is None for gradient, _ in others):  # Or it would not count the step.
                others.append((tf.zeros(taken[0][1].shape), taken[0][1]))
        with delegate.step(self, taken):
            yield others

    if IS_KERAS_3:

        def build(self, variables: Sequence[Any]) -> None:
            stock: Any = super()
            stock.build(variables)
            self._delegated_variables()

        def _delegated_variables(self: Any) -> dict[str, tf.Variable]:
            """Their shapes vary, as those of Keras's own variables cannot."""
            variables = self.mx_rec_delegate.build(self, self._trainable_variables)
            for name, variable in variables.items():
                trackables.track(self, name, variable)
            return variables

        def save_own_variables(self, store: Any) -> None:
            stock: Any = super()
            stock.save_own_variables(store)
            for name, variable in self._delegated_variables().items():
                store[name] = variable.numpy()

        def load_own_variables(self, store: Any) -> None:
            stock: Any = super()
            stored = list(store.keys())
            stock.load_own_variables({name: store[name] for name in stored if name.isdigit()})
            for name, variable in self._delegated_variables().items():
                if name in stored:
                    variable.assign(store[name][...])

        def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
            stock: Any = super()
            pairs = _paired(self, grads, trainable_variables)
            if not pairs:
                return stock.apply(grads, trainable_variables)
            with self.mx_rec_delegate.joined(self, pairs) as pairs, self._others(pairs) as others:
                return stock.apply(*map(list, zip(*others)))

        def __setattr__(self, name: str, value: Any) -> None:
            # A LossScaleOptimizer sets this as it wraps one, also when `compile` adds it unasked.
            for frame in itertools.islice(callers.frames(), 8 * (name == "loss_scale_factor")):
                outer = frame.f_locals.get("self")
                if isinstance(outer, keras.optimizers.LossScaleOptimizer):
                    _adapt_scaler(outer)
            super().__setattr__(name, value)

    else:

        def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            stock: Any = super()
            joined = self.mx_rec_delegate.joined(self, list(grads_and_vars))
            with joined as pairs, self._others(pairs) as others:
                return stock.apply_gradients(others, *args, **kwargs)

        def aggregate_gradients(self, grads_and_vars: Any) -> Any:
            # A LossScaleOptimizer calls this just before it checks the gradients.
            stock: Any = super()
            aggregate = stock.aggregate_gradients
            # With one replica Keras's own sums nothing, and its custom_gradient leaks the graph.
            is_idle = aggregate.__func__ is keras.optimizers.Optimizer.aggregate_gradients
            is_idle = is_idle and not tf.distribute.has_strategy()
            pairs = list(grads_and_vars if is_idle else aggregate(grads_and_vars))
            caller = self.mx_rec_delegate.has_peers and callers.locals_of("apply_gradients", 4)
            if caller and getattr(caller["self"], "dynamic", False):
                return _overflowing_together(self.mx_rec_delegate, pairs)
            return pairs


# Arguments of its former optimizers that Keras takes with a warning, and then does not use.
_DROPPED_BY_KERAS = {"lr": "learning_rate", "decay": "a schedule as the learning_rate"}


class Portable(keras.optimizers.Optimizer):
    """A base for optimizers of ours, which are then written once for Keras 2 and 3."""

    def __init__(self, learning_rate: Any, **options: Any) -> None:
        for old, new in _DROPPED_BY_KERAS.items():
            if old in options:
                raise TypeError(f"{type(self).__name__} has no argument '{old}'. Pass {new}.")
        if IS_KERAS_3:
            super().__init__(learning_rate=learning_rate, **options)
        else:
            super().__init__(**options)
            self._learning_rate = self._build_learning_rate(learning_rate)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if not IS_KERAS_3:
            config["learning_rate"] = self._serialize_hyperparameter(self._learning_rate)
        return config

    def build(self, variables: Sequence[Any]) -> None:
        if getattr(self, "built" if IS_KERAS_3 else "_built", False):
            return
        super().build(variables)
        if not IS_KERAS_3:
            self._built = True
        self._build_slots(variables)

    def _build_slots(self, variables: Sequence[Any]) -> None:
        raise NotImplementedError

    def _new_slot(self, variable: Any, name: str, shape: Sequence[int], value: float = 0.0) -> Any:
        if IS_KERAS_3:
            name = f"{getattr(variable, 'path', variable.name)}_{name}".replace("/", "_")
            start = keras.initializers.Constant(value)
            return self.add_variable(tuple(shape), start, variable.dtype, name=name)
        start = tf.fill(tf.constant(shape, tf.int64), tf.constant(value, variable.dtype))
        return self.add_variable_from_reference(variable, name, initial_value=start)

    def _slot(self, slots: Sequence[Any], variable: Any) -> tf.Variable:
        """That of `variable`, among one for each that the optimizer was built with."""
        if IS_KERAS_3:
            return slots[self._get_variable_index(variable)].value
        return slots[self._index_dict[self._var_key(variable)]]

    def _rate(self, given: Any, dtype: tf.DType) -> tf.Tensor:
        """Only Keras 3 gives `update_step` the learning rate."""
        return tf.cast(given if IS_KERAS_3 else self.learning_rate, dtype)


def with_distinct_rows(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """For `update_step`. Keras 2 has summed repeated rows by then."""
    if not IS_KERAS_3:
        return gradient
    rows, places = tf.unique(gradient.indices)
    return tf.IndexedSlices(tf.unsorted_segment_sum(gradient.values, places, tf.size(rows)), rows)


class _Scaling:
    """Keras 3's LossScaleOptimizer would make dense tensors of `IndexedSlices`."""

    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        stock: Any = super()
        pairs = _paired(self, grads, trainable_variables)
        with self.inner_optimizer.mx_rec_delegate.as_tensors(pairs) as tensors:
            return stock.apply(tensors if pairs else grads, trainable_variables)

    def check_finite(self: Any, grads: Sequence[Any]) -> tf.Tensor:
        stock: Any = super()
        return self.inner_optimizer.mx_rec_delegate.all_finite(stock.check_finite(grads))


def _overflowing_together(part: Delegate, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """One gradient gets a NaN if any process has one that is not finite."""
    checks = [tf.reduce_all(tf.is_finite(getattr(g, "values", g))) for g, _ in pairs]
    has_overflow = tf.logical_not(part.all_finite(tf.reduce_all(checks)))
    index = min(range(len(pairs)), key=lambda i: isinstance(pairs[i][0], tf.IndexedSlices))
    gradient, weight = pairs[index]
    nan = tf.constant(float("nan"), gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):  # It may have no element to change.
        rows = tf.cast(has_overflow, tf.int32)
        gradient = tf.IndexedSlices(
            tf.concat([gradient.values, tf.fill([rows, *weight.shape[1:]], nan)], 0),
            tf.concat([gradient.indices, tf.zeros([rows], gradient.indices.dtype)], 0),
            gradient.dense_shape,
        )
    else:
        gradient = tf.where_v2(has_overflow, nan, gradient)
    return [*pairs[:index], (gradient, weight), *pairs[index + 1 :]]


def _paired(optimizer: Any, grads: Sequence[Any], weights: Any) -> list[tuple[Any, Any]]:
    """Empty if they do not pair, which Keras then reports."""
    weights = list(optimizer._trainable_variables if weights is None else weights)
    return list(zip(grads, weights)) if len(grads) == len(weights) else []


def _build(optimizer: Any, weights: list[Any]) -> None:
    """With every weight, as `load_model` builds it."""
    if not IS_KERAS_3:
        with tf.name_scope(optimizer.name or "optimizer"), tf.init_scope():
            optimizer.build(weights)
    elif not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(weights)
        optimizer.built = True


@functools.lru_cache(maxsize=None)
def _subclass(base: Any, stock: Any) -> type:
    members = {_STOCK: stock, "__module__": stock.__module__, "__doc__": stock.__doc__}
    return type(stock)(stock.__name__, (base, stock), members)


def _adapt_scaler(scaler: Any) -> None:
    if IS_KERAS_3 and not isinstance(scaler, _Scaling):
        scaler.__class__ = _subclass(_Scaling, stock_class(scaler))


def inner(optimizer: Any) -> Any:
    """The optimizer itself, or the one in a LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def stock_class(optimizer: Any) -> Any:
    return getattr(optimizer, _STOCK, type(optimizer))


def delegate(optimizer: Any, base: Any, part: Delegate) -> None:
    """In place: `inner(optimizer)` becomes an instance of `base` too, which is a `Delegating`."""
    target = inner(optimizer)
    target.__class__ = _subclass(base, stock_class(target))
    target.mx_rec_delegate = part
    if IS_KERAS_3:
        target._delegated_variables()
    if target is not optimizer:
        _adapt_scaler(optimizer)


def steps_applied(optimizer: Any) -> tf.Tensor:
    """Each micro-batch counts, where `iterations` counts updates."""
    return tf.convert_to_tensor(optimizer._iterations)


def learning_rate(rule: Any, driver: Any) -> tf.Tensor:
    """That of the optimizer `rule`, in the step that `driver` is applying."""
    rate = rule._learning_rate
    if rule is not driver and isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return tf.cast(rate(steps_applied(driver)), tf.float32)
    return tf.cast(tf.convert_to_tensor(rule.learning_rate), tf.float32)


def has_decay(rule: Any) -> bool:
    return tf.is_tensor(rule.weight_decay) or bool(rule.weight_decay)


def decays(rule: Any, weight: Any) -> bool:
    """Whether it has a weight decay, and `exclude_from_weight_decay` has not named this weight."""
    if not has_decay(rule):
        return False
    if hasattr(rule, "_is_excluded_from_weight_decay"):
        return not rule._is_excluded_from_weight_decay(weight)
    return bool(rule._use_weight_decay(weight))

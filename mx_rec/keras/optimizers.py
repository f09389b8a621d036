"""`for_tables`: lets a Keras optimizer update tables, and keeps that through `load_model`."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.compat import keras_optimizers
from mx_rec.compat.keras import keras
from mx_rec.keras import ranks, rules
from mx_rec.keras.updates import TableUpdater
from mx_rec.log import info_once

_OWN_CONFIG = "mx_rec"
# These act on a whole step, so they belong to the optimizer that applies it.
_OPTIONS_OF_A_STEP = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)

_register = keras.utils.register_keras_serializable("mx_rec", "ForTables")


@_register
class _ForTables(keras_optimizers.Delegating):
    """Every adapted class is stored under this one's name, with its stock class in its config."""

    mx_rec_delegate: TableUpdater

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _register(cls)

    def get_config(self) -> dict[str, Any]:
        stock: Any = super()
        kind, rule = keras_optimizers.stock_class(self), self.mx_rec_delegate.rule
        own = {
            "optimizer": _name_of(kind),
            "tables": rule and {"optimizer": _name_of(type(rule)), "arguments": rule.get_config()},
        }
        return {**stock.get_config(), _OWN_CONFIG: own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        own = config.pop(_OWN_CONFIG)
        rule = own["tables"]
        tables = rule and _revived(rule["optimizer"], rule["arguments"], custom_objects)
        return for_tables(_revived(own["optimizer"], config, custom_objects), tables)


def _name_of(kind: type) -> str:
    return str(keras.utils.get_registered_name(kind))


def _revived(name: str, config: dict[str, Any], custom_objects: Any) -> Any:
    kind: Any = keras.utils.get_registered_object(name, custom_objects)
    kind = kind or getattr(keras.optimizers, name, None)
    if keras.optimizers.Optimizer not in getattr(kind, "__mro__", ()):
        raise ValueError(
            f"The model was saved with the optimizer {name!r}, which is unknown here. Pass its class "
            "in custom_objects, or load with compile=False."
        )
    return kind.from_config(dict(config))


def for_tables(optimizer: Any, tables: Any = None) -> Any:
    """Lets a Keras optimizer update the tables of `Embedding` layers, as well as other weights.

    SGD, Adagrad, Ftrl, Adam, AdamW, `RowwiseAdagrad` and `RowwiseAdam` have fused rules. Only the rows
    that a step uses change, so the Adams, Ftrl and any weight decay become lazy. Schedules, clipping,
    loss scaling and gradient accumulation apply to the tables too. See docs/keras.md#optimizers.

    Args:
        optimizer: An optimizer or its name, or a `LossScaleOptimizer` around one.
        tables: Another such optimizer, whose rule, learning rate and weight decay the tables follow.
            `optimizer` may then be of any kind.

    Returns:
        The same optimizer, changed in place. `load_model` gives it back as it is now.

    Raises:
        TypeError: It is given no Keras optimizer, or one of `keras.optimizers.legacy`.
        ValueError: The tables would have no fused rule, or the optimizer has `use_ema`.

    Example:
        >>> import keras
        >>> items = Embedding(2, name="items", embeddings_initializer="ones")
        >>> optimizer = for_tables(keras.optimizers.RMSprop(), tables=keras.optimizers.SGD(0.25))
        >>> with tf.GradientTape() as tape:
        ...     loss = tf.reduce_sum(items(tf.constant([7, 7, 8]), training=True))
        >>> weights = items.trainable_weights
        >>> _ = optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        >>> items.table.read([7, 8]).numpy().tolist()
        [[0.5, 0.5], [0.75, 0.75]]
    """
    optimizer = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    driver = _checked("optimizer", keras_optimizers.inner(optimizer))
    if driver.use_ema:
        raise ValueError(
            f"{type(driver).__name__} has use_ema, and a table keeps no moving average of its rows. "
            "Pass use_ema=False."
        )
    if tables is None and isinstance(driver, _ForTables):
        return optimizer
    if tables is not None:
        tables = keras.optimizers.get(tables) if isinstance(tables, str) else tables
        _check_rule(_checked("tables", tables), driver)
    rule = driver if tables is None else tables
    if rules.is_lazy(rule):
        info_once(
            "%s is lazy on tables: a step changes only the rows that it uses, where on a Keras "
            "Embedding it changes every row.",
            type(rule).__name__,
        )
    keras_optimizers.delegate(optimizer, _ForTables, ranks.updater(tables))
    return optimizer


def _checked(argument: str, optimizer: Any) -> Any:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = type(optimizer)
        raise TypeError(
            f"for_tables takes one of keras.optimizers as its {argument}, and not "
            f"{kind.__module__}.{kind.__name__}. Those of keras.optimizers.legacy will not do."
        )
    return optimizer


def _check_rule(rule: Any, driver: Any) -> None:
    if rule is driver or isinstance(rule, _ForTables) or isinstance(driver, _ForTables):
        raise ValueError(
            "for_tables(optimizer, tables=...) takes two optimizers that it has not seen before. "
            "Make new ones."
        )
    for option in _OPTIONS_OF_A_STEP:
        if getattr(rule, option, None):
            raise ValueError(
                f"The tables' {type(rule).__name__} has {option}, which acts on a whole step. Give "
                f"it to the {type(driver).__name__}, and it covers the tables too."
            )


def check_adapted(table: str, optimizers: Sequence[Any]) -> None:
    """For the optimizers that are applying a gradient to this table, from the innermost outwards."""
    if not any(isinstance(keras_optimizers.inner(each), _ForTables) for each in optimizers):
        kind = type(keras_optimizers.inner(optimizers[0]))
        is_ours = issubclass(kind, keras_optimizers.Portable)
        name, module = kind.__name__, "mx_rec.keras" if is_ours else "keras.optimizers"
        raise TypeError(
            f"{name} cannot update table '{table}' as it is. Pass it through for_tables: "
            f"model.compile(mx_rec.keras.for_tables({module}.{name}()), ...)."
        )

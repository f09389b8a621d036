"""Notices an optimizer that trains beside one from `for_tables`, with this rank's gradients alone."""

from __future__ import annotations

import gc
import weakref

from mx_rec.compat import keras_optimizers
from mx_rec.compat.keras import IS_KERAS_3, keras
from mx_rec.compat.keras_models import steps_so_far
from mx_rec.log import logger

_FIRST_LOOK, _LAST_LOOK = 2, 16  # Steps. Another optimizer may take only every few of them.
_BASES = (keras.optimizers.Optimizer, *(() if IS_KERAS_3 else [keras.optimizers.legacy.Optimizer]))


class StockOptimizers:
    """Keras lists its optimizers nowhere, so the process's objects are searched, once."""

    def __init__(self) -> None:
        self._steps = 0
        self._counts: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def note_step(self) -> None:
        self._steps += 1
        if self._steps == _FIRST_LOOK:
            self._counts.update((each, steps_so_far(each)) for each in _stock_optimizers())
        elif _FIRST_LOOK < self._steps <= _LAST_LOOK:
            for optimizer, count in list(self._counts.items()):
                if steps_so_far(optimizer) > count and _is_stock(optimizer):
                    del self._counts[optimizer]
                    logger.warning(
                        "%s applies this rank's gradients alone, so the ranks' weights drift apart. "
                        "Pass it through for_tables too, which averages them.",
                        type(optimizer).__name__,
                    )


def _stock_optimizers() -> list[object]:
    """An instance refers to its class. `gc.get_objects` would break a tuple that a thread is filling."""
    kinds = list(_BASES)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds and _is_stock(each)]


def _is_stock(optimizer: object) -> bool:
    return not isinstance(keras_optimizers.inner(optimizer), keras_optimizers.Delegating)

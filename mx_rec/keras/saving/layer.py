"""What makes each way of saving a layer save its table."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from mx_rec.compat import keras_weights, trackables
from mx_rec.embedding import packing
from mx_rec.keras.saving import checkpoints  # noqa: F401  It registers the saver.
from mx_rec.keras.saving.handle import HandleVariable
from mx_rec.keras.saving.packed import PackedTable


class SavesTable:
    """A base of a Keras layer that has one table. It comes before `Layer`."""

    name: str

    def _save_table_with(self, table: HandleVariable, token: Any) -> None:
        """Called once. `token` is the weight that stands for the table among trainable ones."""
        self._packed_table = PackedTable(table)
        weight = keras_weights.add(self, "packed_table", self._packed_table)
        self._ids_of_table_weights = frozenset([id(token), id(weight)])
        for parent in (self, token, weight):  # A checkpoint may be given only a list of weights.
            trackables.track(parent, "table_handle", table)

    def save_own_variables(self, store: Any) -> None:
        for index, weight in enumerate(self._other_weights()):
            store[str(index)] = weight.numpy()
        for index, piece in enumerate(self._packed_table.pieces()):
            store[packing.piece_name(index)] = np.frombuffer(piece, np.uint8)

    def load_own_variables(self, store: Any) -> None:
        stored = set(store.keys())
        names = list(
            itertools.takewhile(stored.__contains__, map(packing.piece_name, itertools.count()))
        )
        if not names:
            raise ValueError(
                f"The file has no table for layer '{self.name}'. It was saved from a model that has "
                "another kind of layer there. Load it into that model, and then use mx_rec.convert."
            )
        self._packed_table.load(np.asarray(store[name]) for name in names)
        for index, weight in enumerate(self._other_weights()):
            weight.assign(store[str(index)])

    def _other_weights(self) -> list[Any]:
        """Those that a subclass adds."""
        own = keras_weights.own(self)
        return [weight for weight in own if id(weight) not in self._ids_of_table_weights]

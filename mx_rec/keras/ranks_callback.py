"""The callback that keeps `fit` in step on several ranks."""

from __future__ import annotations

import numbers
from typing import Any, Mapping, Sequence

import numpy as np

from mx_rec.compat.keras import keras
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.keras import ranks, ranks_exchanges


class SyncRanksCallback(keras.callbacks.Callback):
    """Keeps `fit` in step under `mpiexec`. List it first, on every rank. In one process it is idle.

    Every rank starts with rank 0's weights, frozen ones included. An epoch ends on all ranks when
    one's data does. The later callbacks, and the history, get each metric's mean over the ranks, and
    if one rank stops training, all do. See docs/distributed.md#keras.

    Raises:
        ValueError: From `fit`, if the ranks' epochs have different known lengths.
        RuntimeError: From `fit`, if their trainable weights have drifted apart.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input([], dtype="int64"), Embedding(1, name="items")])
        >>> model.compile(for_tables("sgd"), "mse")
        >>> callbacks = [SyncRanksCallback(), keras.callbacks.EarlyStopping("loss")]
        >>> model.fit(np.arange(4), np.ones(4), callbacks=callbacks, verbose=0).epoch
        [0]
    """

    def on_train_begin(self, logs: Any = None) -> None:
        if get_rank_size() == 1:
            return
        lengths = [
            each["steps"] for each in ranks_exchanges.reports(steps=self.params.get("steps"))
        ]
        known = {length for length in lengths if length is not None}
        # Keras 2 would take the shorter epoch for a lack of data, and train no further one.
        if len(known) > 1 or (known and None in lengths):
            raise ValueError(
                f"The ranks' epochs have {lengths} steps, and each step needs every rank. Give them "
                f"equal shares of the data, or end each dataset with .take({min(known)})."
            )
        self._has_broadcast = False
        self._broadcast_once()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if get_rank_size() > 1:
            self._broadcast_once()

    def _broadcast_once(self) -> None:
        """The first step may be what builds the model. Its optimizer has then done the trained ones."""
        if not self._has_broadcast and self.model.built:
            ranks_exchanges.broadcast(ranks.dense(self.model.weights))
            self._has_broadcast = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if get_rank_size() == 1:
            return
        own = {k: float(v) for k, v in (logs or {}).items() if isinstance(v, numbers.Real)}
        weights = ranks.dense(self.model.trainable_weights)
        sizes = [float(np.abs(weight.numpy()).sum(dtype=np.float64)) for weight in weights]
        reports = ranks_exchanges.reports(
            logs=own, sizes=sizes, stops=bool(self.model.stop_training)
        )
        if any(report.get("stops") for report in reports):
            self.model.stop_training = True
        if any(report.get("has_ended") for report in reports):
            return
        _check_equal(weights, [report["sizes"] for report in reports])
        of_ranks: list[Mapping[str, float]] = [report["logs"] for report in reports]
        for name in dict.fromkeys(name for each in of_ranks for name in each):
            logs[name] = float(np.mean([each[name] for each in of_ranks if name in each]))

    def on_train_end(self, logs: Any = None) -> None:
        while get_rank_size() > 1:
            if all(
                report.get("has_ended")
                for report in ranks_exchanges.reports(has_ended=True, stops=True)
            ):
                return


def _check_equal(weights: Sequence[Any], sizes: Sequence[Sequence[float]]) -> None:
    for rank, theirs in enumerate(sizes):
        for weight, first, other in zip(weights, sizes[0], theirs):
            if abs(first - other) > 1e-4 * max(first, other):
                raise RuntimeError(
                    f"The weight '{getattr(weight, 'path', weight.name)}' differs between rank 0 and "
                    f"rank {rank}. Pass every optimizer through for_tables, which averages its "
                    "gradients, and change weights on all ranks or on none."
                )

"""What a random program's table must hold, in float64 and dicts."""

import numpy as np

from tests.support import rounding
from tests.support.reference import OPTIMIZERS


class Reference:
    def __init__(self, table, first_rows, seed):
        self.seed = seed
        self.table, self.first_rows, self.threshold = table, first_rows, table.admit
        self.rows, self.slots, self.counts, self.stamps = {}, {}, {}, {}
        self.clock, self.updates = None, 0
        self.sums = {}  # The gradients of the round that is under way.
        self.unrounded = set()  # The keys of a 16-bit table that the last update moved.

    def observe(self, batch):
        """Counts, stamps and admits a training batch's keys."""
        if len(batch["time"]):
            self.clock = max(self.clock or 0, batch["time"].max())
        features = [lookup.feature for lookup in self.table.lookups]
        keys = [key for key in batch["ids"][:, features].ravel().tolist() if key != -1]
        for key in keys:
            self.counts[key] = self.counts.get(key, 0) + self.table.coefficient
            self.stamps[key] = self.clock
        for key in keys:
            if self.counts[key] >= (self.threshold or 0):
                self.rows.setdefault(key, self.first_rows[key])

    def losses(self, batch, accumulate=False):
        """Each example's."""
        losses = np.zeros(len(batch["label"]))
        for lookup in self.table.lookups:
            missing = np.full(self.table.dim, lookup.default or 0.0)
            for i, label in enumerate(batch["label"]):
                for bag in _bags(lookup, batch["ids"][i, lookup.feature], batch["weights"][i]):
                    parts = (self.rows.get(key, missing) * share for key, share in bag)
                    error = sum(parts, np.zeros(self.table.dim)) - label
                    losses[i] += lookup.scale * np.sum(error**2) / 2
                    for key, share in bag:
                        if accumulate and lookup.is_grad and key in self.rows:
                            self.sums[key] = self.sums.get(key, 0) + lookup.scale * error * share
        return losses

    def update(self):
        self.updates += 1
        name = self.table.optimizer
        rule = OPTIMIZERS["adagrad" if name == "wrapped" else name][1]
        for key in set(self.sums) - set(self.table.padding):
            slots = self.slots.setdefault(key, {})
            self.rows[key] = rule(self.rows[key], self.sums[key], slots, self.updates)
            if self.table.dtype != "float32":
                self.unrounded.add(key)
        self.sums = {}

    def round_as(self, found):
        """Takes the table's updated rows, which must be its own with the same noise.

        The table computes in float32, which now and then tips a rounding the other way.
        """
        for key in self.unrounded & set(self.rows):
            row, noise = (
                self.rows[key],
                rounding.noise(self.seed, key, self.updates - 1, self.table.dim),
            )
            margin = 4e-6 * (1 + abs(row))
            least, most = (
                rounding.stochastic(row + m, self.table.dtype, noise) for m in (-margin, margin)
            )
            assert np.all((least <= found[key]) & (found[key] <= most)), (key, found[key], row)
            self.rows[key] = found[key].astype(np.float64)
        self.unrounded = set()

    def evict(self):
        expire = self.table.expire
        for key in [k for k, at in self.stamps.items() if expire and self.clock - at >= expire]:
            for kept in (self.rows, self.slots, self.counts, self.stamps):
                kept.pop(key, None)

    def read(self, keys):
        return np.array([self.rows.get(key, np.zeros(self.table.dim)) for key in keys])


def _bags(lookup, ids, weights):
    """For each row of the result: its keys, and the share that each has in it."""
    if lookup.combiner is None:
        return [[(key, 1.0)] for key in ids.tolist()]
    weights = np.float64(weights if lookup.is_weighted else np.ones(len(ids)))[ids != -1]
    total = {"sum": 1, "mean": weights.sum(), "sqrtn": np.linalg.norm(weights)}[lookup.combiner]
    return [[(key, weight / total) for key, weight in zip(ids[ids != -1].tolist(), weights)]]

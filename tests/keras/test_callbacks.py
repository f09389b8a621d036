"""The callbacks for eviction, statistics and silent faults."""

import logging
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from mx_rec.keras import (
    EvictCallback,
    SilentFaultCallback,
    StatisticsCallback,
    callbacks,
    for_tables,
)
from mx_rec.monitor import SilentFaultError
from tests.keras.reference import BATCH, DIM, WIDTH, data, keras, layer_in, model_of

pytestmark = pytest.mark.releases


class Timed(keras.Model):
    """Its first step builds it."""

    def __init__(self):
        super().__init__()
        self.items = layer_in(eviction_threshold=60)
        self.compile(for_tables("sgd"), "mse")

    def call(self, pairs):
        return self.items(pairs[:, 0], timestamps=pairs[:, 1])

    def train(self, callback, *keys):
        """A step for each key, 100 seconds of the data's time after the key before it."""
        pairs = np.array([[key, 1000 + 100 * key] for key in keys])
        self.fit(
            pairs, np.ones([len(keys), DIM]), 1, shuffle=False, verbose=0, callbacks=[callback]
        )
        return np.flatnonzero(self.items.table.read(np.arange(10)).numpy().any(1)).tolist()


def fit(model, ids, labels, *callbacks):
    ids, labels = ids.reshape(-1, WIDTH), labels.reshape(-1, 1)
    model.fit(ids, labels, BATCH, shuffle=False, verbose=0, callbacks=list(callbacks))


def test_steps_count_across_fit_calls():
    model = Timed()
    assert model.train(EvictCallback(evict_step_interval=1), 0) == [0]
    assert model.train(EvictCallback(evict_step_interval=3), 1) == [0, 1]
    assert model.train(EvictCallback(evict_step_interval=3), 2, 3) == [2, 3]


def test_seconds_count_across_a_restart(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(callbacks, "monotonic", lambda: now[0])
    model = Timed()
    assert model.train(EvictCallback(100), 0, 1) == [0, 1]
    now[0] = 60
    assert model.train(EvictCallback(100), 2) == [0, 1, 2]
    tf.train.Checkpoint(model=model).write("saved")
    model = Timed()
    tf.train.Checkpoint(model=model).read("saved")
    now[0] = 101
    assert model.train(EvictCallback(100), 3) == [3]
    assert model.train(EvictCallback(100), 4) == [3, 4]


def test_statistics_reach_the_log_and_tensorboard(caplog):
    model, (ids, labels) = model_of(layer_in("cache")), data(5)
    model.compile(for_tables("sgd"), "mse", steps_per_execution=2)
    with caplog.at_level(logging.INFO, "mx_rec"):
        fit(model, ids, labels, StatisticsCallback(2, "logs"))
    expected = {step: len(set(ids[:step].ravel()) - {-1}) for step in (2, 4, 5)}
    for step, keys in expected.items():
        assert f"Step {step}, table 'items': {keys} keys" in caplog.text
    (path,) = Path("logs").iterdir()
    written = {
        event.step: value.simple_value
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag == "mx_rec/items/keys"
    }
    assert written == expected


def test_a_spike_stops_training_and_refuses_saves_until_it_is_cleared():
    model, (ids, labels) = model_of(layer_in()), data(6)
    model.compile(for_tables(keras.optimizers.SGD(1e-9)), "mse")
    fit(model, ids[:1], labels[:1])  # Its step is traced before there is a guard.
    guard = SilentFaultCallback("stop", warmup_samples=2)
    labels[3] *= 1e6
    with pytest.raises(SilentFaultError, match=r"'items'.* in step 5 on rank 0"):
        fit(model, ids, labels, guard)
    assert [event.tensor for event in guard.events] == guard.watched and len(guard.watched) == 2
    assert guard.strikes == 1
    saves = [
        lambda: tf.train.Checkpoint(model=model).write("saved"),
        lambda: model.save_weights("model.weights.h5"),
        lambda: tf.saved_model.save(model, "export"),
    ]
    for save in saves:
        with pytest.raises(Exception, match="suspect"):
            save()
    guard.clear()
    saves[0]()


def test_a_step_that_the_loss_scaler_skips_is_no_fault():
    model, (ids, labels) = model_of(layer_in()), data(3)
    model.compile(
        for_tables(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD())), "mse"
    )
    labels[1] = np.inf
    guard = SilentFaultCallback("stop")
    fit(model, ids, labels, guard)
    assert guard.watched and not guard.events


def test_the_guard_refuses_an_optimizer_that_it_cannot_see_into():
    model = keras.Sequential([keras.Input([WIDTH]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(TypeError, match=r"SGD.*for_tables"):
        fit(model, *data(1), SilentFaultCallback())


def test_a_train_step_with_optimizers_of_its_own_is_counted_and_watched():
    class Own(Timed):
        def __init__(self):
            super().__init__()
            self.compile()
            self.steppers = {"tables": for_tables("sgd")}

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(self(batch[0], training=True))
            weights = self.items.trainable_weights
            self.steppers["tables"].apply_gradients(zip(tape.gradient(loss, weights), weights))
            return {"total": loss}

    model, guard = Own(), SilentFaultCallback()
    assert model.train(EvictCallback(evict_step_interval=2), 0, 1, 2) == [1, 2]
    model.train(guard, 3)
    assert guard.watched == [model.items.name]

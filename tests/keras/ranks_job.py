"""One rank of a job of Keras scenarios. Each rank trains its share of the reference's batches."""

import gc
import json
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import mx_rec
from mx_rec.distributed import barrier
from mx_rec.keras import (
    Embedding,
    EmbeddingCollection,
    EvictCallback,
    SilentFaultCallback,
    SyncRanksCallback,
    for_tables,
    ranks_exchanges,
)
from mx_rec.log import logger
from mx_rec.native import engine
from mx_rec.util import get_rank_id, get_rank_size
from mx_rec.util.initialize import init
from tests.convert import support as graphs
from tests.keras import reference
from tests.keras.reference import (
    BATCH,
    DIM,
    IS_KERAS_3,
    KERNEL,
    WIDTH,
    Reference,
    head,
    keras,
    layer_in,
    model_of,
)
from tests.keras.test_training import CLIPS
from tests.support import search
from tests.support.rounding import nearest

RANK, RANKS = get_rank_id(), get_rank_size()
IDS, LABELS = reference.data(6)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def share(batches):
    return batches[:, RANK::RANKS]


def dataset(ids=IDS, labels=LABELS):
    return tf.data.Dataset.from_tensor_slices((share(ids), share(labels)))


def compiled(model, optimizer=None, **arguments):
    model.compile(for_tables(optimizer or keras.optimizers.Adagrad(0.1)), "mse", **arguments)
    return model


def kernel_of(model):
    (kernel,) = (w for w in model.weights if tuple(w.shape) == KERNEL.shape)
    return kernel


def of_ranks(value):
    return [each["value"] for each in ranks_exchanges.reports(value=value)]


def check(expected, model, table=None):
    table, keys = table or expected.table, list(expected.rows)
    assert_allclose(table.read(keys), [expected.rows[key] for key in keys], atol=2e-5)
    assert_allclose(kernel_of(model).numpy(), expected.kernel, atol=2e-5)
    sizes, kernels = zip(*of_ranks([table.size(), kernel_of(model).numpy().tolist()]))
    assert all(kernel == kernels[0] for kernel in kernels)
    if table.config.replicated:
        assert set(sizes) == {len(keys)}
    else:
        assert sum(sizes) == len(keys) and min(sizes) > 0


def step_by_hand(model, optimizer, ids, labels, forward=None):
    with tf.GradientTape() as tape:
        outputs = forward(ids) if forward else model(ids, training=True)
        loss = tf.reduce_mean(tf.square(outputs - labels))
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))


@scenario
def fit_starts_equal_and_follows_one_process():
    layer = layer_in("ssd")
    model = compiled(model_of(layer), keras.optimizers.Adam(0.1), steps_per_execution=4)
    kernel_of(model).assign(KERNEL + RANK)
    model.fit(dataset(), verbose=0)
    expected = Reference(layer, reference.adam).fit(IDS, LABELS)
    if RANK == RANKS - 1:  # Alone, and while the others may still be in their last update.
        ids = IDS[0] + np.arange(BATCH)[:, None] * 30
        assert_allclose(model.predict(ids, verbose=0), expected.predict(ids), atol=1e-4)
        loss = np.mean((expected.predict(ids) - LABELS[0]) ** 2)
        assert model.evaluate(ids, LABELS[0], verbose=0) == pytest.approx(loss, rel=1e-4)
    check(expected, model)


@scenario
def bfloat16_exchanges_round_rows_and_gradients():
    init(exchange_dtype=tf.bfloat16, peer_timeout_seconds=90)
    layer, keys = layer_in(), np.arange(20)
    start, *gradients = np.random.RandomState(0).randn(1 + RANKS, 20, DIM).astype(np.float32)
    layer.table.assign(keys, start)
    with tf.GradientTape() as tape:
        rows = layer(keys, training=True)
        loss = tf.reduce_sum(rows * gradients[RANK])
    weights = layer.trainable_weights
    for_tables(keras.optimizers.SGD(1.0)).apply_gradients(
        zip(tape.gradient(loss, weights), weights)
    )
    assert_allclose(rows, nearest(start, "bfloat16"), rtol=0)
    assert_allclose(
        layer.table.read(keys), start - nearest(gradients, "bfloat16").mean(0), atol=1e-6
    )


@scenario
def a_live_table_is_changed_by_all_and_searched_by_one():
    keys, rows = np.arange(50), search.small_numbers(50, DIM)
    for is_dp in (False, True):
        table = layer_in("ssd", is_dp=is_dp).table
        table.assign(keys, rows)
        with pytest.raises((ValueError, tf.errors.OpError), match="different arguments"):
            table.remove([RANK])
        assert tf.function(table.remove)(tf.range(40, 60)) == 10
        if RANK == 1:
            search.assert_same(table.export(), [keys[:40], rows[:40]])
            search.assert_same(table.top_k(rows, 9), search.top_k(keys[:40], rows[:40], rows, 9))
        barrier()


@scenario
def clipping_covers_every_shard():
    for option, is_dp in [*((option, False) for option in CLIPS), ("global_clipnorm", True)]:
        layer = layer_in(is_dp=is_dp)
        model, optimizer = model_of(layer), for_tables(keras.optimizers.SGD(0.1, **{option: 0.3}))
        for batch in zip(share(IDS[:3]), share(LABELS[:3])):
            step_by_hand(model, optimizer, *batch)
        check(Reference(layer, reference.sgd, clip=CLIPS[option]).fit(IDS[:3], LABELS[:3]), model)


@scenario
def keys_are_admitted_by_all_ranks_counts_and_others_are_not_in_the_norm():
    layer = layer_in(access_threshold=RANKS, padding_keys=[5])
    optimizer = for_tables(keras.optimizers.SGD(1.0, clipnorm=1.0))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant([7, 5, 100 + RANK]), training=True))
    optimizer.apply_gradients([(tape.gradient(loss, layer.token), layer.token)])
    (start,) = reference.initial_rows(layer.table, [7])
    assert_allclose(layer.table.read([7, 100]), [start - DIM**-0.5, np.zeros(DIM)], atol=1e-6)


@scenario
def one_ranks_overflow_skips_the_step_on_all():
    for has_dense in (True, False):
        layer = layer_in()
        model = model_of(layer) if has_dense else keras.Sequential([layer])
        scaling = keras.mixed_precision.LossScaleOptimizer
        optimizer = for_tables(scaling(keras.optimizers.Adagrad(0.1), initial_scale=1024))
        ids, labels = IDS[:3], LABELS[:3].copy()
        labels[1, 1] = np.inf
        if not has_dense:
            layer.table.assign([7], np.zeros([1, DIM]))
            ids, labels = np.full([1, BATCH], 7), labels[1:2]
        model.compile(optimizer, "mse")
        model.fit(dataset(ids, labels), verbose=0)
        assert (
            float((optimizer.dynamic_scale if IS_KERAS_3 else optimizer.loss_scale).numpy()) == 512
        )
        if has_dense:
            expected = Reference(layer).fit(ids[::2], labels[::2])
            expected.gradients(ids[1], labels[0])  # Its keys have rows.
            check(expected, model)
        else:
            assert not layer.table.read([7]).numpy().any()


@scenario
def a_shared_layer_in_nested_functions():
    layer, top = layer_in(), head()
    model = keras.Sequential([keras.Input([WIDTH], dtype="int64"), layer, top])
    optimizer = for_tables(keras.optimizers.Adagrad(0.1))
    look_up = tf.function(lambda ids: layer(ids, training=True))

    def forward(ids):
        return top(tf.concat([look_up(ids[:, :1]), look_up(ids[:, 1:])], 1))

    step = tf.function(lambda *batch: step_by_hand(model, optimizer, *batch, forward))
    for i, batch in enumerate(zip(share(IDS), share(LABELS))):
        if RANK == 1 and i == 2:  # One rank traces more often than the others.
            step = tf.function(lambda *batch: step_by_hand(model, optimizer, *batch, forward))
        step(*batch)
    check(Reference(layer).fit(IDS, LABELS), model)


@scenario
def a_collection_beside_a_keras_embedding_with_default_seeds():
    words = Embedding(2, name="words", key_dtype="string", combiner="sum")
    users = Embedding(2, name="users", is_dp=True)
    features = EmbeddingCollection({"text": words, "user": users})
    dense = keras.layers.Embedding(RANKS + 1, 2, embeddings_initializer="zeros")
    batch = {"text": tf.ragged.constant([["a", f"w{RANK}"], []]), "user": tf.constant([RANK, 9])}
    optimizer = for_tables(keras.optimizers.SGD(1.0))
    with tf.GradientTape() as tape:
        results = [*features(batch, training=True).values(), dense(tf.constant([0, RANK + 1]))]
        loss = sum(map(tf.reduce_sum, results))
    before = [words.table.read(["a", "w1"]), users.table.read([9, 1])]
    weights = features.trainable_weights + dense.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    after = [words.table.read(["a", "w1"]), users.table.read([9, 1])]
    for moved in [*np.subtract(before, after), -dense.weights[0].numpy()[:2]]:
        assert_allclose(moved, [[1, 1], [1 / RANKS] * 2], atol=1e-6)
    assert len(set(of_ranks(str(after[1].numpy().tolist())))) == 1


@scenario
def a_model_that_its_first_step_builds_starts_equal():
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.items, self.flat = layer_in(), keras.layers.Flatten()
            start = keras.initializers.Constant((KERNEL + RANK).tolist())
            self.top = keras.layers.Dense(1, use_bias=False, kernel_initializer=start)

        def call(self, ids):
            return self.top(self.flat(self.items(ids)))

    options = {"gradient_accumulation_steps": 2} if IS_KERAS_3 else {}
    model = compiled(Late(), keras.optimizers.Adagrad(0.1, global_clipnorm=0.3, **options))
    model.fit(dataset(), verbose=0, callbacks=[SyncRanksCallback()])
    expected = Reference(model.items, clip=CLIPS["global_clipnorm"])
    check(expected.fit(IDS, LABELS, accumulated=1 + IS_KERAS_3), model)


@scenario
def epochs_end_together_and_share_their_metrics():
    layer = layer_in()
    model, steps = compiled(model_of(layer)), 3 + 2 * RANK
    own = dataset(IDS[:steps], LABELS[:steps])
    with pytest.raises(ValueError, match=r"epochs have \[3, 5"):
        model.fit(own, verbose=0, callbacks=[SyncRanksCallback()])

    def stop(epoch, logs):
        model.stop_training |= epoch == 1 and RANK == 1

    callbacks = [SyncRanksCallback(), keras.callbacks.LambdaCallback(on_epoch_end=stop)]
    validation = (IDS[5], LABELS[5]) if RANK == 0 else None
    unknown = own.filter(lambda *_: True)
    history = model.fit(
        unknown, epochs=9, validation_data=validation, verbose=0, callbacks=callbacks
    ).history
    expected = Reference(layer).fit(IDS[:3], LABELS[:3]).fit(IDS[:3], LABELS[:3])
    check(expected, model)
    loss = np.mean((expected.predict(IDS[5]) - LABELS[5]) ** 2)
    assert history["val_loss"][1] == pytest.approx(loss, rel=1e-4)
    assert len(set(of_ranks(history["loss"][1]))) == 1


@scenario
def ranks_that_would_drift_apart_are_refused():
    model = model_of(layer_in())
    optimizer = for_tables(keras.optimizers.SGD(0.1 * (1 + RANK)))
    with pytest.raises(RuntimeError, match=r"optimizers differ.*learning rate 0.1"):
        step_by_hand(model, optimizer, IDS[0], LABELS[0])

    def move(batch, logs):
        kernel_of(model).assign(KERNEL + RANK)

    callbacks = [SyncRanksCallback(), keras.callbacks.LambdaCallback(on_train_batch_end=move)]
    with pytest.raises(RuntimeError, match=r"kernel.* differs between rank 0 and rank 1"):
        compiled(model).fit(dataset().take(1), verbose=0, callbacks=callbacks)
    init(sync_mode="async")
    with pytest.raises(ValueError, match="sync_mode 'sync' alone"):
        layer_in()


@scenario
def a_stock_optimizer_and_a_late_broadcast_get_warnings():
    for wrap in (tf.function, lambda step: step):
        layer, bias, own = layer_in(), tf.Variable(float(RANK)), tf.Variable(0.0)
        adapted, stock = for_tables("sgd"), keras.optimizers.RMSprop()
        stock.build([own])

        def step(ids, layer=layer, bias=bias, own=own, adapted=adapted, stock=stock):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(ids, training=True)) + bias + own
            *gradients, last = tape.gradient(loss, [layer.token, bias, own])
            adapted.apply_gradients(zip(gradients, [layer.token, bias]))
            stock.apply_gradients([(last, own)])

        with mock.patch.object(logger, "warning") as warning:
            for ids, run in zip(share(IDS[:4]), [wrap(step)] * 4):
                run(ids)
        said = [call.args[0] % call.args[1:] for call in warning.call_args_list]
        assert sum("RMSprop applies this rank's gradients alone" in line for line in said) == 1
        is_late = RANK > 0 and wrap is not tf.function
        assert (len(said), "set_random_seed" in said[0]) == (1 + is_late, is_late), said


@scenario
def a_converted_model_follows_the_original_on_the_joined_batch():
    keras.utils.set_random_seed(0)
    matrix = keras.layers.Embedding(int(IDS.max() - IDS.min()) + 1, DIM)
    original, ids = model_of(matrix), IDS[:3] - IDS.min()
    original.compile(keras.optimizers.SGD(0.1), "mse")
    model = mx_rec.convert(original, min_rows=1)
    barrier()
    model.fit(dataset(ids, LABELS[:3]), verbose=0)
    original.fit(tf.data.Dataset.from_tensor_slices((ids, LABELS[:3])), verbose=0)
    assert model.conversion_report.variables[0].table
    assert_allclose(model(ids[0]), original(ids[0]), atol=1e-5)
    barrier()


@scenario
def a_graphs_trained_variable_stays():
    with tf.Graph().as_default():
        graphs.simple()
        hook = mx_rec.graph.ConvertHook(min_rows=100)
        hook.begin()
    assert "stays: it is trained on several ranks" in str(hook.report)


@scenario
def shards_and_replicas_evict_by_the_clock_of_all_ranks():
    key, now = keras.Input([], dtype="int64"), keras.Input([], dtype="int64")
    layers = [layer_in(name=f"t{dp}", is_dp=dp, eviction_threshold=60) for dp in (False, True)]
    model = compiled(
        keras.Model([key, now], layers[0](key, timestamps=now) + layers[1](key, timestamps=now))
    )
    keys, times = np.arange(3) * 10 + RANK, np.array([1000, 1000 + 60 * (RANK == 1), 1000])
    callbacks = [EvictCallback(evict_step_interval=2)]
    model.fit([keys, times], np.ones([3, DIM]), 1, shuffle=False, verbose=0, callbacks=callbacks)
    for layer in layers:
        has_row = layer.table.read([0, 1, 10, 11, 20, 21]).numpy().any(1)
        assert has_row.tolist() == [False] * 2 + [True] * 4


@scenario
def a_fault_on_one_rank_refuses_the_save_of_another():
    model, guard = compiled(model_of(layer_in())), SilentFaultCallback("refuse_checkpoint")
    labels = LABELS[:1].copy()
    labels[0, 1] = np.nan
    model.fit(dataset(IDS[:1], labels), verbose=0, callbacks=[guard])
    if RANK == 0:
        with pytest.raises(Exception, match="suspect"):
            tf.train.Checkpoint(model=model).write("faulty")
    assert {event.rank for event in guard.events} <= {1} and (guard.events or RANK != 1)
    of_ranks(None)  # The guards live until the save has been tried.


@scenario
def rank_0_saves_for_all():
    layer = layer_in()
    model = compiled(model_of(layer))
    model.fit(dataset(IDS[:3], LABELS[:3]), verbose=0)
    if RANK == 0:
        tf.train.Checkpoint(model=model).write("saved")
    else:
        with pytest.raises(ValueError, match="rank 0 saves"):
            tf.train.Checkpoint(model=model).write("saved")
    for refused in (
        lambda: model.save(f"model-{RANK}.keras"),
        lambda: model.save_weights(f"model-{RANK}.weights.h5"),
        lambda: model.get_weights(),
        lambda: tf.saved_model.save(model, f"export-{RANK}"),
    ):
        with pytest.raises(ValueError, match="spread over"):
            refused()
    barrier()
    check(*resumed("saved"))


def resumed(path):
    """The reference and the model after the steps that follow those of `rank_0_saves_for_all`."""
    layer = layer_in()
    model = compiled(model_of(layer))
    tf.train.Checkpoint(model=model).read(path)
    model.fit(dataset(IDS[3:], LABELS[3:]), verbose=0)
    return Reference(layer).fit(IDS, LABELS), model


@scenario
def strings_and_evictions_cover_every_shard():
    sizes = {"device_vocabulary_size": "auto", "host_vocabulary_size": 20, "when_full": "evict"}
    layer = Embedding(DIM, name="words", key_dtype="string", keep_strings=True, **sizes)
    for step in range(20):
        layer(tf.constant([f"{step} {RANK} {i}" for i in range(4)]), training=True)
    layer.table.assign(["best"], np.full([1, DIM], 9.0))
    words = set(layer.table.export()[0].numpy())
    assert {b"19 %d %d" % (rank, i) for rank in range(RANKS) for i in range(4)} < words
    assert len(words) <= 20 * RANKS and b"" not in words
    assert layer.table.top_k(np.ones(DIM), 1)[1].numpy().tolist() == [b"best"]
    barrier()


@scenario
def a_dropped_model_frees_its_shards():
    layer = layer_in()
    model, handle = compiled(model_of(layer)), layer.table.handle_variable.opened.number
    model.fit(dataset().take(1), verbose=0)
    model.predict(IDS[0], verbose=0)
    del layer, model
    keras.backend.clear_session()
    with pytest.raises(engine.EngineError):
        for _ in range(100):
            gc.collect()
            engine.stats_at(handle)
            time.sleep(0.1)


def a_rank_that_skips_the_update_fails_the_job():
    layer = layer_in()
    model = model_of(layer)
    if RANK == 0:
        step_by_hand(model, for_tables("sgd"), IDS[0], LABELS[0])
    for _ in range(2):
        model(IDS[0], training=True)


def main(names):
    results = {}
    for name in names:
        init(peer_timeout_seconds=90)
        start = time.process_time()
        try:
            SCENARIOS[name]()
            results[name] = ""
        except BaseException:
            results[name] = traceback.format_exc()
        print(f"{name}: {time.process_time() - start:.2f} CPU-seconds {results[name]}", flush=True)
        Path(f"results-{RANK}.json").write_text(json.dumps(results))
        barrier()
    init()
    a_rank_that_skips_the_update_fails_the_job()


if __name__ == "__main__":
    main(sys.argv[1:])

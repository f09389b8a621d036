"""A frozen model against the live one, and against rows that the test chose."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import GraphModifierHook
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.native import checkpoint_ops
from mx_rec.optimizers import lazy_adam
from mx_rec.saver import bundle
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.freeze import freeze
from mx_rec.saver.freezing import rows as frozen_rows
from mx_rec.util.initialize import ConfigInitializer
from mx_rec.v1.model import graph_model
from tests.serving.support import (
    HIGHEST,
    KEYS,
    LOWEST,
    export,
    gather,
    make_checkpoint,
    rows_for,
    serve,
    serve_without_mx_rec,
)
from tests.support.models import initialized_session, make_table, started_session

ROWS = rows_for(KEYS)
ASKED = np.array([[LOWEST, HIGHEST, -1], [7, 7, 99], [LOWEST + 1, 0, 2**32], [-1, -1, -1]])


def restored_session(keys=KEYS, rows=ROWS):
    session = initialized_session()
    tables = [v for v in tf.global_variables() if v.op.name == "items"]
    tf.train.Saver(tables).restore(session, make_checkpoint("known/model", items=(keys, rows)))
    return session


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)


def lookups_in_control_flow(table, ids):
    def look(keys):
        return sparse_lookup(table, keys, is_train=False, combiner="sum")

    def inner_loop(i, total):
        def add(j, sums):
            return j + 1, sums + tf.cond(j > 0, lambda: look(ids[i][j:]), lambda: sums)

        return i + 1, total + tf.while_loop(lambda j, _: j < 3, add, [0, total])[1]

    return {
        "taken": tf.cond(tf.size(ids) > 0, lambda: look(ids + 0), lambda: tf.zeros([1, 4])),
        "skipped": tf.cond(tf.size(ids) < 0, lambda: look(ids + 0), lambda: tf.ones([1, 4])),
        "hoisted": tf.cond(tf.size(ids) > 0, lambda: look(ids), lambda: tf.zeros([1, 4])),
        "nested": tf.while_loop(lambda i, _: i < tf.shape(ids)[0], inner_loop, [0, tf.zeros(4)])[1],
    }


def export_everything(directory):
    """A trained model with each kind of lookup. Gives its inputs, and its live outputs."""
    items, words = make_table(tier="ddr"), make_table("words", 3, key_dtype=tf.string)
    ids, texts = tf.placeholder(tf.int64, [None, 3]), tf.placeholder(tf.string, [None])
    weights = tf.placeholder(tf.float32, [None, 3])
    loss = tf.nn.l2_loss(sparse_lookup(items, ids) - 1) + tf.nn.l2_loss(sparse_lookup(words, texts))
    optimizer = lazy_adam.create_hash_optimizer(0.1)
    train = optimizer.minimize(loss, var_list=[items.variable, words.variable])

    Path("vocabulary.txt").write_text("a\nb\nc\nd\n")
    vocabulary = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer("vocabulary.txt", tf.string, -2, tf.int64, -1), -1
    )
    held = tf.where(ids > 0)
    sparse = tf.SparseTensor(held, tf.gather_nd(ids, held), tf.shape(ids, out_type=tf.int64))
    kernel = tf.get_variable(
        "kernel",
        [4, 2],
        initializer=tf.glorot_uniform_initializer(seed=0),
        partitioner=tf.fixed_size_partitioner(2),
    )
    bias = tf.Variable([1.0, 2.0], use_resource=False)

    def read(table, keys, **arguments):
        return sparse_lookup(table, keys, is_train=False, **arguments)

    outputs = {
        "plain": read(items, ids),
        "scalar": read(items, ids[0, 0]),
        "none": read(items, ids[:0]),
        "default": read(items, ids, serving_default_value=[1.0, 2.0, 3.0, 4.0]),
        "mean": read(items, ids, combiner="mean", weights=weights, serving_default_value=0.5),
        "sqrtn": read(items, sparse, combiner="sqrtn"),
        "words": read(words, texts),
        "listed": read(items, vocabulary.lookup(texts)),
        "dense": tf.matmul(read(items, ids[:, 0]), kernel) + bias,
        **lookups_in_control_flow(items, ids),
    }
    inputs = {"ids": ids, "texts": texts, "weights": weights}
    values = {
        "ids": ASKED,
        "texts": np.array([b"b", b"", b"unseen", "caf\xe9".encode(), b"d"]),
        "weights": np.abs(rows_for(ASKED, 3)),
    }
    with started_session() as session:
        session.run(tf.tables_initializer())
        session.run(train, {ids: KEYS.reshape(3, 3), texts: ["b", "caf\xe9"]})
        session.run(train, {ids: np.arange(100, 130).reshape(10, 3), texts: ["d"]})
        live = session.run(outputs, {inputs[name]: value for name, value in values.items()})
        assets = tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS)
        init = tf.tables_initializer()
        export(session, inputs, outputs, directory, assets_collection=assets, main_op=init)
    Path("vocabulary.txt").unlink()
    assert live["plain"][0, :2].all() and live["words"][[0, 3, 4]].all() and live["listed"][0].all()
    return values, live


@pytest.mark.smoke
def test_a_process_without_mx_rec_predicts_the_same():
    jobs, expected = [], []
    was_function_style = tf.control_flow_v2_enabled()
    try:
        for style, choose in enumerate([tf.disable_control_flow_v2, tf.enable_control_flow_v2]):
            choose()
            with tf.Graph().as_default():
                values, live = export_everything(f"export-{style}")
            freeze(f"export-{style}", f"frozen-{style}")
            shutil.rmtree(f"export-{style}")
            jobs.append((f"frozen-{style}", ["serve"], "serving_default", values))
            expected.append(live)
    finally:
        (tf.enable_control_flow_v2 if was_function_style else tf.disable_control_flow_v2)()
    for from_each_loader, live in zip(serve_without_mx_rec(jobs), expected):
        for results in from_each_loader:
            assert_same(results, live)


@pytest.mark.parametrize("held", [0, 1, 3, len(KEYS)])
@pytest.mark.parametrize("float16", [False, True])
def test_each_key_gives_its_row_or_the_default(held, float16, monkeypatch):
    monkeypatch.setattr(frozen_rows, "SLICE_BYTES", 32)
    keys, rows = KEYS[:held], ROWS[:held]
    ids = tf.placeholder(tf.int64, [None, None])
    result = sparse_lookup(make_table(), ids, is_train=False, serving_default_value=9.0)
    with restored_session(keys, rows) as session:
        export(session, {"ids": ids}, {"rows": result})
    (table,) = freeze("export", "frozen", float16=float16)

    stored = rows.astype(np.float16).astype(np.float32) if float16 else rows
    asked = np.concatenate([ASKED, KEYS.reshape(3, 3)])
    assert_same(serve("frozen", {"ids": asked}), {"rows": gather(keys, stored, asked, 9.0)})
    errors = np.abs(stored - rows)
    assert (table.name, table.keys, table.dim) == ("items", held, 4)
    assert table.max_abs_error == errors.max(initial=0)
    assert table.rms_error == pytest.approx(np.sqrt(np.square(errors).sum() / max(errors.size, 1)))


@pytest.mark.releases
def test_int8_rows_are_within_half_a_step_of_their_own_scale(monkeypatch):
    monkeypatch.setattr(frozen_rows, "SLICE_BYTES", 32)
    rows = ROWS * np.float32([1, 1e-20, 1e20, 0, 1, 1e-3, 1e3, 1, 1])[:, None]
    ids = tf.placeholder(tf.int64, [None])
    result = sparse_lookup(make_table(), ids, is_train=False, serving_default_value=9.0)
    with restored_session(KEYS, rows) as session:
        export(session, {"ids": ids}, {"rows": result})
    (table,) = freeze("export", "frozen", int8=True)
    *got, unknown = serve("frozen", {"ids": [*KEYS, 99]})["rows"]
    errors = np.abs(np.float64(got) - rows)
    assert (errors <= np.abs(rows).max(1, keepdims=True) / 253.9).all() and (unknown == 9).all()
    assert (table.dtype, table.bytes, table.max_abs_error) == ("int8", 10 * 20, errors.max())
    assert table.rms_error == pytest.approx(np.sqrt(np.square(errors).mean()))
    assert serve("frozen", {"ids": KEYS[:0]})["rows"].shape == (0, 4)

    with pytest.raises(ValueError, match="only one of them"):
        freeze("export", "both", int8=True, float16=True)
    with restored_session(KEYS[:1], np.float32([[1, np.nan, 2, 3]])) as session:
        export(session, {"ids": ids}, {"rows": result}, "nan")
    with pytest.raises(ValueError, match="Key 7 of table 'items' has the value nan, and int8"):
        freeze("nan", "refused", int8=True)


@pytest.mark.releases
@pytest.mark.parametrize("is_lowered", [False, True])
def test_training_lookups_only_read_once_frozen(is_lowered):
    table, ids = make_table(), tf.placeholder(tf.int64, [None, 3])
    outputs = {
        "plain": sparse_lookup(table, ids),
        "pooled": sparse_lookup(table, ids[:, :2], combiner="sum"),
        "hoisted": tf.cond(tf.size(ids) > 0, lambda: sparse_lookup(table, ids), lambda: 0.0),
    }
    if is_lowered:
        loss = tf.add_n([tf.nn.l2_loss(rows) for rows in outputs.values()])
        tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=[table.variable])
        modify_graph_and_start_emb_cache()
    with restored_session() as session:
        export(session, {"ids": ids}, outputs)
    freeze("export", "frozen")
    plain = gather(KEYS, ROWS, ASKED)
    expected = {"plain": plain, "pooled": plain[:, :2].sum(axis=1), "hoisted": plain}
    assert_same(serve("frozen", {"ids": ASKED}), expected)


@pytest.mark.releases
@pytest.mark.parametrize("fed", ["own batch", "target batch", "nothing"])
def test_a_training_graph_that_went_through_the_hook(fed):
    examples = {
        "ids": KEYS.reshape(3, 3),
        "label": np.ones(3, np.float32),
        "x": np.ones(3, np.float32),
    }
    batches = tf.data.Dataset.from_tensor_slices(examples).batch(2)
    table, batch = make_table(), tf.data.make_one_shot_iterator(batches).get_next()
    rows = sparse_lookup(table, tf.reverse(batch["ids"], [1])) * batch["x"][:, None, None]
    loss = tf.nn.l2_loss(tf.reduce_sum(rows, [1, 2]) - batch["label"])
    train = lazy_adam.create_hash_optimizer(0.1).minimize(loss, var_list=[table.variable])
    read = sparse_lookup(table, ASKED[:, ::-1], is_train=False)
    hook = GraphModifierHook()
    hook.begin()
    if fed == "target batch":
        batch = ConfigInitializer.get_instance().train_params_config.get_target_batch(True)
    inputs = {"x": batch["x"]} if fed == "nothing" else {"ids": batch["ids"], "x": batch["x"]}
    with initialized_session() as session:
        hook.after_create_session(session, None)
        for _ in range(2):
            session.run(train)
        live = session.run(read)
        export(session, inputs, {"rows": rows}, main_op=tf.tables_initializer())
    if fed == "nothing":
        with pytest.raises(ValueError, match=r"output 'rows' of signature 'serving_default' needs"):
            freeze("export", "frozen")
        return
    freeze("export", "frozen")
    assert live[0, 1:].all()
    assert_same(serve("frozen", {"ids": ASKED, "x": [2.0] * 4}), {"rows": 2 * live})


@pytest.mark.releases
def test_a_lookup_in_a_body_that_has_a_gradient(control_flow):
    table, ids, scale = make_table(), tf.placeholder(tf.int64, [None]), tf.Variable(2.0)

    def look(keys):
        rows = sparse_lookup(table, keys, is_train=False, serving_default_value=scale)
        return scale * tf.reduce_sum(rows)

    chosen = tf.cond(tf.size(ids) > 0, lambda: look(ids + 0), lambda: scale * 1)
    _, total = tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s + look(ids[i])), [0, 0.0])
    outputs = {"y": chosen + total, "slope": tf.gradients(chosen + total, scale)[0]}
    with restored_session() as session:
        live = session.run(outputs, {ids: KEYS})
        export(session, {"ids": ids}, outputs)
    freeze("export", "frozen")
    assert_same(serve("frozen", {"ids": KEYS}), live)


@pytest.mark.releases
def test_several_signatures_and_meta_graphs():
    def signatures(*scales):
        table, made = make_table(), {}
        for scale in scales:
            ids = tf.placeholder(tf.int64, [None])
            rows = scale * sparse_lookup(table, ids, is_train=False)
            made[f"times_{scale}"] = tf.saved_model.predict_signature_def({"ids": ids}, {"y": rows})
        return made

    builder, first = tf.saved_model.Builder("export"), signatures(1, 2)
    with restored_session() as session:
        builder.add_meta_graph_and_variables(session, ["serve"], first, clear_devices=True)
    with tf.Graph().as_default():
        builder.add_meta_graph(["serve", "gpu"], signatures(4))
    builder.save(as_text=True)
    Path("export/assets.extra").mkdir()
    Path("export/assets.extra/tf_serving_warmup_requests").write_bytes(b"requests")
    freeze("export", "frozen")
    for tags, scale in ((["serve"], 1), (["serve"], 2), (["serve", "gpu"], 4)):
        assert_same(serve("frozen", {"ids": KEYS}, tags, f"times_{scale}"), {"y": scale * ROWS})
    assert Path("frozen/assets.extra/tf_serving_warmup_requests").read_bytes() == b"requests"


def test_an_export_with_a_shard_from_each_rank_keeps_every_key():
    ids, prefix = tf.placeholder(tf.int64, [None]), "export/variables/variables"
    rows = sparse_lookup(make_table(), ids, is_train=False)
    with initialized_session() as session:
        export(session, {"ids": ids}, {"rows": rows})
    with contextlib.ExitStack() as sessions:
        shards = []
        for rank in range(3):
            with tf.Graph().as_default():
                table = make_table()
                graph_model.of().configure(table, "shard", rank=rank, ranks=3, read_only=False)
                write = checkpoint_ops.write_shard(table.handle, prefix)
                session = restored_session()
                sessions.callback(session.close)
                shards.append(session.run(write))
        with tf.Session() as session:
            joined, no_counters = np.concatenate(shards), np.empty(0, np.uint8)
            manifest = session.run(checkpoint_ops.commit_shards(prefix, joined, no_counters))
    bundle.write(prefix, {"items": manifest.tobytes()}, {})
    assert open_checkpoint("export").table("items").shards == 3
    freeze("export", "frozen")
    assert_same(serve("frozen", {"ids": KEYS}), {"rows": ROWS})


def test_a_table_that_is_not_saved_is_frozen_empty(caplog):
    ids = tf.placeholder(tf.int64, [None])
    rows = sparse_lookup(make_table(is_save=False), ids, is_train=False)
    with initialized_session() as session:
        export(session, {"ids": ids}, {"rows": rows})
    freeze("export", "frozen")
    assert "'items' has is_save=False" in caplog.text
    assert_same(serve("frozen", {"ids": KEYS}), {"rows": np.zeros_like(ROWS)})


@pytest.mark.releases
@pytest.mark.estimator
def test_an_estimators_export_serves_before_and_after_freezing():
    def model_fn(features, mode):
        is_train, table = mode == tf.estimator.ModeKeys.TRAIN, make_table(tier="ssd")
        rows = sparse_lookup(table, features["ids"], is_train=is_train)
        scores = tf.reduce_sum(
            rows
            * tf.get_variable("weights", [4], initializer=tf.glorot_uniform_initializer(seed=0)),
            -1,
        )
        if not is_train:
            return tf.estimator.EstimatorSpec(mode, {"scores": scores})
        loss, step = tf.nn.l2_loss(scores - 1), tf.train.get_global_step()
        train = lazy_adam.create_hash_optimizer(0.1).minimize(loss, step, [table.variable])
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def input_fn():
        return tf.data.Dataset.from_tensor_slices({"ids": keys}).batch(20)

    keys = np.concatenate([KEYS, np.arange(100, 300)])
    estimator = tf.estimator.Estimator(model_fn, "model").train(input_fn, [GraphModifierHook()])
    live = {"scores": np.array([row["scores"] for row in estimator.predict(input_fn)])}
    spec = {"ids": tf.placeholder(tf.int64, [None])}
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn(spec)
    exported = estimator.export_saved_model("export", receiver).decode()
    shutil.rmtree("model")
    assert live["scores"].all()
    assert_same(serve(exported, {"ids": keys}), live)
    with pytest.raises(FileNotFoundError, match=f"Did you mean '{exported}'"):
        freeze("export", "frozen")
    freeze(exported, "frozen")
    assert_same(serve("frozen", {"ids": keys}), live)

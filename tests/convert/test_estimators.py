"""`mx_rec.convert` of an Estimator, against the unconverted one."""

import shutil

import numpy as np
import pytest
import tensorflow

import mx_rec
from mx_rec.compat import tf
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.freeze import freeze
from tests.convert.support import ROWS, digests, embedding, loss_of, served

pytestmark = pytest.mark.estimator


def config():
    quiet = {"save_summary_steps": 1, "log_step_count_steps": None}
    return tf.estimator.RunConfig(keep_checkpoint_max=1, **quiet)


def clicks(first=0, batches=3):
    def input_fn():
        numbers = first + np.arange(8 * batches)
        features = {"user": (numbers % 9 + first).astype(str), "item": (numbers % 7).astype(str)}
        dataset = tf.data.Dataset.from_tensor_slices((features, numbers % 2))
        return dataset.batch(8)

    return input_fn


def wide_and_deep(model_dir):
    columns = tf.feature_column
    user = columns.categorical_column_with_hash_bucket("user", 500)
    return tensorflow.estimator.DNNLinearCombinedClassifier(
        model_dir,
        linear_feature_columns=[user, columns.crossed_column(["user", "item"], 700)],
        dnn_feature_columns=[columns.embedding_column(user, 4)],
        dnn_hidden_units=[3],
        config=config(),
    )


def exported(estimator, **dtypes):
    with tf.Graph().as_default():
        features = {name: tf.placeholder(dtype, [None], name) for name, dtype in dtypes.items()}
        receiver = tf.estimator.export.build_raw_serving_input_receiver_fn(features)
    return estimator.export_saved_model("exports", receiver).decode()


def logits(estimator, input_fn):
    return np.array([each["logits"] for each in estimator.predict(input_fn)])


@pytest.mark.releases
def test_a_canned_estimator_resumes_evaluates_predicts_exports_and_freezes():
    plain = wide_and_deep("old").train(clicks())
    shutil.copytree("old", "copy")
    before = digests("old")
    converted = mx_rec.convert(plain, min_rows=100, device_vocabulary_size=16)
    assert type(converted) is type(plain) and converted.model_dir == "old/converted"
    converted.train(clicks(3))
    report = converted.conversion_report
    assert len([each.table for each in report.variables if each.table]) == 3, report
    converted = mx_rec.convert(plain, min_rows=100).train(clicks(5))
    assert digests("old") == before

    with open("copy/checkpoint", "w") as state:
        state.write('model_checkpoint_path: "model.ckpt-3"')
    plain = wide_and_deep("copy").train(lambda: clicks(3)().concatenate(clicks(5)()))
    expected = logits(plain, clicks(10, 1))
    np.testing.assert_allclose(logits(converted, clicks(10, 1)), expected, atol=1e-6)
    assert converted.evaluate(clicks(10)) == pytest.approx(plain.evaluate(clicks(10)), abs=1e-5)

    export = exported(converted, user=tf.string, item=tf.string)
    assert len(freeze(export, "frozen")) == 3
    numbers = np.arange(10, 18)
    features = {"user": (numbers % 9 + 10).astype(str), "item": (numbers % 7).astype(str)}
    for directory in (export, "frozen"):
        found = served(directory, "predict", "logits", **features)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_collision_free_gives_each_value_a_row():
    estimator = mx_rec.convert(wide_and_deep("run"), 100, collision_free=True)
    estimator.train(clicks(batches=8))
    sizes = {name: table.size for name, table in open_checkpoint("run").tables.items()}
    assert sorted(sizes.values()) == [9, 9, 63] and all(name.endswith("..keys") for name in sizes)
    assert next(open_checkpoint("run").table(min(sizes)).chunks()).keys.min() > 700
    assert logits(estimator, clicks(50, 1)).shape == (8, 1)


def ids(*values):
    return lambda: tf.data.Dataset.from_tensors({"ids": np.int64(values)}).repeat(2)


def custom(model_dir, optimizer=tf.train.AdagradOptimizer, name="v", scores=False, **more):
    def model_fn(features, mode):
        v = embedding(name)
        rows = tf.gather(v, features["ids"])
        if mode == "infer":
            whole = {"scores": tf.matmul(rows, v, transpose_b=True)} if scores else {}
            return tf.estimator.EstimatorSpec(mode, {"logits": rows, **whole})
        loss = loss_of(rows)
        train = optimizer(0.3).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    return tf.estimator.Estimator(model_fn, model_dir, config(), **more)


def test_unseen_ids_keep_their_rows_in_an_export_and_after_freezing():
    estimator = mx_rec.convert(custom("run"), 100).train(ids(1, 2))
    export, every = exported(estimator, ids=tf.int64), np.arange(ROWS)
    assert [table.keys for table in freeze(export, "frozen")] == [2]
    expected = served(export, "serving_default", "logits", ids=every)
    assert expected.any(1).all()
    found = served("frozen", "serving_default", "logits", ids=every)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 300\)"):
        served("frozen", "serving_default", "logits", ids=[ROWS])


def test_a_prediction_may_read_the_whole_of_what_training_converted():
    estimator = mx_rec.convert(custom("run", scores=True), 100).train(ids(1, 2))
    found = list(estimator.predict(ids(*range(ROWS))))[:ROWS]
    rows = np.array([each["logits"] for each in found])
    np.testing.assert_allclose([each["scores"] for each in found], rows @ rows.T, atol=1e-5)
    assert "All its rows are read" in str(estimator.conversion_report)


def test_what_stayed_in_training_stays_in_prediction():
    plain = custom("run", tf.train.AdamOptimizer)
    converted = mx_rec.convert(plain, 100).train(ids(1, 2))
    assert (logits(converted, ids(1, 9)) == logits(plain, ids(1, 9))).all()
    assert "is trained by Adam" in str(converted.conversion_report)


def test_an_old_checkpoint_predicts_and_exports_with_no_training():
    plain = custom("old").train(ids(1, 2))
    mx_rec.convert(plain, 100, model_dir="new")  # Its duplicate of the checkpoint goes stale.
    plain.train(ids(1, 9))
    converted, expected = mx_rec.convert(plain, 100, model_dir="new"), logits(plain, ids(1, 9))
    assert (logits(converted, ids(1, 9)) == expected).all()
    assert [table.keys for table in freeze(exported(converted, ids=tf.int64), "frozen")] == [ROWS]
    assert (served("frozen", "serving_default", "logits", ids=[1, 9]) == expected[:2]).all()


@pytest.mark.parametrize(("chosen", "source"), [(".*", "old"), (["w"], "old/converted")])
def test_warm_start_from_takes_a_variable_or_a_table_under_another_name(chosen, source):
    def started(directory, source, **options):
        renames = {"w": "v", **({"w/Adagrad": "v/Adagrad"} if chosen != ".*" else {})}
        settings = tf.estimator.WarmStartSettings(source, chosen, None, renames)
        estimator = custom(directory, name="w", warm_start_from=settings)
        estimator = mx_rec.convert(estimator, **options) if options else estimator
        return logits(estimator.train(ids(2, 3)), ids(1, 2, 3, 4))

    plain = custom("old").train(ids(1, 2))
    if source != "old":
        mx_rec.convert(plain, 100).train(ids(), steps=1)
    np.testing.assert_allclose(started("b", source, min_rows=100), started("a", "old"), atol=1e-6)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="ConvertHook"):
        mx_rec.convert(tf.Graph())
    with pytest.raises(ValueError, match="min_rows"):
        mx_rec.convert(custom("run"), 0)
    with pytest.raises(TypeError, match="exclude"):
        mx_rec.convert(custom("run"), exclude=["("])

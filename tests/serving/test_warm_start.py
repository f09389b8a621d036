import shutil

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import GraphModifierHook
from mx_rec.optimizers import adagrad
from mx_rec.saver.warm_start import Source, WarmStartHook
from tests.serving.support import KEYS, by_key, contents, make_checkpoint, rows_for
from tests.support.models import Model, make_table, started_session, zipf_batches

A, B, C = (rows_for(KEYS, seed=seed) for seed in range(3))
WEIGHT = {"weight": np.float32(5), "global_step": np.int64(0)}


def models(*names, **arguments):
    return [Model(make_table(name, **arguments)) for name in names]


def monitored(hook, directory=None):
    tf.train.get_or_create_global_step()
    creator = tf.train.ChiefSessionCreator(checkpoint_dir=directory)
    return tf.train.MonitoredSession(creator, [hook, GraphModifierHook()])


def assert_rows(session, models, expected):
    for model, rows in zip(models, expected):
        np.testing.assert_array_equal(model.read(session, KEYS), rows)


@pytest.mark.releases
def test_the_hook_picks_and_renames_tables_from_several_checkpoints(tmp_path):
    first = make_checkpoint("first/model", items=(KEYS, A), tags=(KEYS, C))
    make_checkpoint("second/model", people=(KEYS, B))
    built = models("items", "users", "tags", tier="ddr")
    hook = WarmStartHook({"items": first, "users": Source(tmp_path / "second", table="people")})
    with monitored(hook) as session:
        assert_rows(session, built, [A, B, 0 * C])


@pytest.mark.parametrize("chosen", [".*", "users", ["users"]])
def test_a_direct_warm_start_renames_a_table(chosen):
    source = make_checkpoint("source/model", people=(KEYS, B))
    built = models("users")
    tf.train.warm_start(source, chosen, var_name_to_prev_var_name={"users": "people"})
    assert not tf.trainable_variables()
    with started_session() as session:
        assert_rows(session, built, [B])


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
@pytest.mark.parametrize("with_slots", [False, True])
def test_training_goes_on_as_before_only_with_the_slots(optimizer, with_slots):
    batches = zipf_batches(6)
    with tf.Graph().as_default():
        model = Model(optimizer=optimizer)
        with started_session() as session:
            model.train(session, batches[:3])
            tf.train.Saver().save(session, "source/model")
            uninterrupted = model.train(session, batches[3:])
    model = Model(make_table(tier="ssd"), optimizer)
    WarmStartHook(Source("source", with_slots=with_slots)).begin()
    with started_session() as session:
        losses = model.train(session, batches[3:])
    assert losses[0] == uninterrupted[0]
    assert (losses == uninterrupted) == with_slots


@pytest.mark.parametrize("saver_is_early", [False, True])
def test_added_tables_start_while_the_others_restore(saver_is_early):
    make_checkpoint("model/model", WEIGHT, items=(KEYS, A))
    source = make_checkpoint("source/model", items=(KEYS, C), users=(KEYS, B))
    built, weight = models("items", "users", "tags"), tf.Variable(0.0, name="weight")
    saver = tf.train.Saver() if saver_is_early else None
    WarmStartHook({"items": source, "users": source, "tags": None}).begin()
    start_asc_pipeline()
    with tf.Session() as session:
        (saver or tf.train.Saver()).restore(session, "model/model")
        assert_rows(session, built, [A, B, 0 * C])
        assert session.run(weight) == 5


def test_a_source_that_is_gone_fails_only_a_job_that_needs_it():
    tf.train.update_checkpoint_state(".", make_checkpoint("model", WEIGHT, items=(KEYS, A)))
    built, hook = models("items"), WarmStartHook("gone")
    with monitored(hook, ".") as session:
        assert_rows(session, built, [A])
    with pytest.raises(tf.errors.OpError, match=r"'items' cannot be warm-started.*'gone'"):
        monitored(hook)


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        ("source", ValueError, r"no table 'wide', only \['items'\]"),
        ({"item": "source"}, ValueError, "no table named 'item'"),
        ({"wide": Source("source", "items")}, ValueError, "has dim 8.*has dim 4"),
        ({"scratch": "source"}, ValueError, "is_save=False"),
        ({}, ValueError, "table names as keys"),
        (["source"], TypeError, "a checkpoint's path"),
        (None, TypeError, "a checkpoint's path"),
    ],
)
def test_a_wrong_request_changes_nothing(sources, error, message):
    make_checkpoint("source/model", items=(KEYS, A))
    tables = [make_table(), make_table("wide", 8), make_table("scratch", is_save=False)]
    with pytest.raises(error, match=message):
        WarmStartHook(sources).begin()
    assert not any(table.checkpoint.is_warm_started for table in tables)


def test_two_hooks_cannot_name_one_table():
    make_table()
    WarmStartHook({"items": None}).begin()
    with pytest.raises(ValueError, match="two WarmStartHooks"):
        WarmStartHook({"items": None}).begin()


@pytest.mark.releases
@pytest.mark.parametrize("names_it", [False, True])
def test_tf_train_warm_start_loads_a_table_or_says_that_it_does_not(names_it, caplog):
    source = make_checkpoint("source/model", WEIGHT, items=(KEYS, A))
    built, _ = models("items"), tf.Variable(0.0, name="weight")
    tf.train.warm_start(source, ["weight", "items"] if names_it else ".*")
    with started_session() as session:
        assert_rows(session, built, [A * names_it])
    assert ("table 'items' was not asked for" in caplog.text) != names_it


def estimator(warm_start_from, rate=0.0):
    def model_fn(features, mode):
        is_train = mode == tf.estimator.ModeKeys.TRAIN
        tables = [make_table("items"), make_table("users", tier="ddr")]
        rows = [sparse_lookup(table, features["ids"], is_train=is_train) for table in tables]
        loss = tf.get_variable("weight", []) * tf.nn.l2_loss(rows)
        train, step = None, tf.train.get_global_step()
        if is_train:
            optimizer = adagrad.create_hash_optimizer(tf.constant(rate))
            train = optimizer.minimize(loss, step, [table.variable for table in tables])
        predictions = dict(zip(["items", "users"], rows))
        return tf.estimator.EstimatorSpec(mode, predictions, loss, train)

    return tf.estimator.Estimator(model_fn, "model", warm_start_from=warm_start_from)


def only(keys):
    return lambda: tf.data.Dataset.from_tensors({"ids": np.array(keys, np.int64)})


def assert_saved(**expected):
    for name, rows in expected.items():
        assert contents("model", name) == ({} if rows is None else by_key(KEYS, rows))


@pytest.mark.estimator
@pytest.mark.parametrize(
    ("settings", "items", "users"),
    [
        ({}, A, B),
        ({"vars_to_warm_start": "users"}, None, B),
        ({"vars_to_warm_start": "weight"}, None, None),
        ({"vars_to_warm_start": [".*"]}, A, B),
        ({"vars_to_warm_start": "users", "var_name_to_prev_var_name": {"users": "items"}}, None, A),
        (
            {"vars_to_warm_start": ["users"], "var_name_to_prev_var_name": {"users:0": "items:0"}},
            None,
            A,
        ),
    ],
)
def test_warm_start_from_brings_the_tables_that_it_matches(settings, items, users):
    source = make_checkpoint("source/model", WEIGHT, items=(KEYS, A), users=(KEYS, B))
    warm = tf.estimator.WarmStartSettings(source, **settings)
    estimator(warm).train(only([-1]), [GraphModifierHook()])
    assert_saved(items=items, users=users)


@pytest.mark.releases
@pytest.mark.estimator
def test_warm_start_from_serves_until_the_model_has_a_checkpoint(caplog):
    source = make_checkpoint("source/model", WEIGHT, items=(KEYS, A), users=(KEYS, B))
    tf.train.update_checkpoint_state("source", source)
    predicted = next(estimator("source").predict(only(KEYS), yield_single_examples=False))
    np.testing.assert_array_equal(predicted["users"], B)

    estimator("source", 0.5).train(only(KEYS[:1]), [GraphModifierHook()])
    trained = contents("model", "items")
    assert [key for key, row in by_key(KEYS, A).items() if trained[key] != row] == [KEYS[0]]
    if not tf.VERSION.startswith("1."):  # Its Estimator itself opens the source each time.
        shutil.rmtree("source")
    assert "is not used" not in caplog.text
    estimator("source").train(only([-1]), [GraphModifierHook()])
    assert contents("model", "items") == trained
    assert caplog.text.count("warm_start_from is not used") == 1


@pytest.mark.estimator
def test_a_table_that_warm_start_from_lacks_needs_the_hook():
    source = make_checkpoint("source/model", WEIGHT, items=(KEYS, A))
    with pytest.raises(tf.errors.OpError, match=r"no table 'users'\. Add WarmStartHook"):
        estimator(source).train(only([-1]), [GraphModifierHook()])
    hook = WarmStartHook({"users": Source(source, "items"), "items": None})
    estimator(source).train(only([-1]), [GraphModifierHook(), hook])
    assert_saved(items=None, users=A)


def test_a_hook_that_begins_twice_still_says_that_its_source_was_passed_over(caplog):
    source = make_checkpoint("source/model", items=(KEYS, A))
    make_checkpoint("own/model", dense=WEIGHT, items=(KEYS, B))
    built, hook = models("items"), WarmStartHook(source)
    hook.begin()
    with monitored(hook, "own") as session:
        assert_rows(session, built, [B])
    assert "Table 'items' does not start from" in caplog.text

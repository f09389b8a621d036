"""Each mistake is an error that names the table and the remedy, and leaves the table usable."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import adagrad, ftrl, lazy_adam
from mx_rec.util.initialize import init
from tests.support.models import Model, initialized_session, loss_of, make_table, started_session


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"key_dtype": tf.float32}, "key_dtype of table 'items'"),
        ({"value_dtype": tf.float64}, "value_dtype of table 'items'"),
        ({"dim": 0}, "from 1 to 8192"),
        ({"dim": 4.0}, "dim of table 'items' must be an integer"),
        ({"dim": tf.TensorShape([2, 2])}, "one known dimension"),
        ({"name": "a/b"}, "letters, digits"),
        ({"name": "a\n"}, "letters, digits"),
        ({"device_vocabulary_size": 0}, "device_vocabulary_size"),
        ({"device_vocabulary_size": 2**40}, "device_vocabulary_size"),
        ({"host_vocabulary_size": -1}, "host_vocabulary_size"),
        ({"ssd_vocabulary_size": 5}, "host_vocabulary_size or max_ram_bytes"),
        ({"emb_initializer": "zeros"}, "must be an initializer"),
        ({"emb_initializer": lambda shape: 1 / 0}, "failed on the shape.*ZeroDivisionError"),
        ({"emb_initializer": lambda shape: np.full(shape, np.nan)}, "finite float32"),
        ({"emb_initializer": lambda shape: np.ones([3, 8])}, r"has the shape \[3, 8\]"),
        ({"emb_initializer": tf.constant_initializer([1, 2, 3])}, "one row of 4"),
        ({"init_param": float("nan")}, "init_param"),
        ({"all2all_gradients_op": "mean"}, "sum_gradients_and_div_by_ranksize"),
        ({"padding_keys": ["a"]}, "padding_keys"),
        ({"is_save": "no"}, "True or False"),
        ({"device_vocab_size": 3}, "device_vocab_size"),
    ],
)
def test_bad_table_arguments(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_table(**given)
    assert make_table().capacity() == 1000


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ids": [1.5]}, "'items' has key_dtype int64.*float"),
        ({"ids": ["a"]}, "key_dtype=tf.string"),
        ({"combiner": "max"}, "'sum', 'mean', 'sqrtn'"),
        ({"weights": [1.0]}, "need a combiner"),
        ({"weights": [1.0, 2.0], "combiner": "sum"}, "one value for each id"),
        ({"serving_default_value": [1.0, 2.0]}, "does not broadcast"),
        ({"access_and_evict_config": {"acess_threshold": 2}}, "access_threshold"),
        ({"access_and_evict_config": {"access_threshold": 2}}, "'items' disagree"),
        ({"send_count": 0}, "send_count"),
    ],
)
def test_bad_lookup_arguments(given, message):
    model = Model()
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_lookup(model.table, **{"ids": [1], **given})
    with started_session() as session:
        model.train(session, [[5]])
    assert model.table.size() == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: adagrad.create_hash_optimizer(-1), "learning_rate"),
        (lambda: adagrad.create_hash_optimizer(0.1, 0), "initial_accumulator_value"),
        (lambda: lazy_adam.create_hash_optimizer(beta1=1), "beta1"),
        (lambda: ftrl.create_hash_optimizer(0.1, learning_rate_power=1), "learning_rate_power"),
        (lambda: init(max_steps=-2), "max_steps"),
        (lambda: init(sync_mode="fast"), "half_async"),
        (lambda: init(engine_cpus=[9999]), "engine_cpus"),
        (lambda: init(use_hott=True), "use_hott"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_an_argument_with_no_meaning_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(arguments, "_reported", set())
    with caplog.at_level(logging.INFO, "mx_rec"):
        init(use_hot=True)
        init(use_hot=True)
    assert caplog.text.count("use_hot") == 1


def test_a_name_is_taken_in_its_own_graph_only():
    table = make_table()
    with pytest.raises(ValueError, match="already has a table named 'items'"):
        make_table()
    with tf.Graph().as_default():
        make_table()
        with pytest.raises(ValueError, match="'items' belongs to another graph"):
            sparse_lookup(table, [1])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (
            (4, 0),
            "'items' is full: it holds 3 keys, its capacity is 4, and 5 more.*device_vocabulary_size",
        ),
        ((6, 7), "'items' is full.*host_vocabulary_size"),
        ((4, 100), "'items' has 4 rows, and this step needs 6.*device_vocabulary_size"),
    ],
)
def test_a_step_that_does_not_fit_loses_nothing(sizes, message):
    model = Model(make_table(device_vocabulary_size=sizes[0], host_vocabulary_size=sizes[1]))
    with started_session() as session:
        model.train(session, [[1, 2, 3]])
        before = model.read(session)
        with pytest.raises(tf.errors.ResourceExhaustedError, match=message):
            model.train(session, [[1, 4, 5, 6, 7, 8]])
        assert_array_equal(model.read(session), before)
        model.train(session, [[1, 2, 3, 4]])
    assert model.table.size() == 4


def test_a_training_lookup_needs_the_hook():
    model = Model()
    with initialized_session() as session:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*GraphModifierHook"):
            model.train(session, [[1]])
        assert not model.read(session).any()
        with pytest.raises(RuntimeError, match="session has already run"):
            start_asc_pipeline()
    with started_session() as session:
        model.train(session, [[1]])


def test_a_table_must_be_initialized():
    model = Model()
    start_asc_pipeline()
    with initialized_session() as first, type(first)(config=first._config) as second:
        with pytest.raises(tf.errors.FailedPreconditionError, match="items"):
            model.read(second)


def test_a_table_that_nothing_updates():
    table = make_table()
    loss = loss_of(sparse_lookup(table, [1]) * tf.Variable(1.0))
    tf.train.AdamOptimizer().minimize(loss)
    with pytest.raises(
        ValueError, match="'items' is looked up for training, and nothing updates it"
    ):
        start_asc_pipeline()
    adagrad.create_hash_optimizer().minimize(loss)
    start_asc_pipeline()
    with pytest.raises(RuntimeError, match="slot after its swap was built"):
        lazy_adam.create_hash_optimizer().minimize(loss)


@pytest.mark.releases
@pytest.mark.parametrize("stock", [tf.train.AdagradOptimizer, tf.train.AdamOptimizer])
def test_a_plain_optimizer_with_slots(stock):
    Model(optimizer=stock(0.1))
    with pytest.raises(ValueError, match=r"'items' is updated by.*for_tables"):
        start_asc_pipeline()


def test_a_dense_gradient():
    table = make_table()
    loss, optimizer = loss_of(sparse_lookup(table, [1])), adagrad.create_hash_optimizer()
    for extra in (tf.nn.l2_loss(table.variable), tf.reduce_sum(tf.gather(table.variable, [0]))):
        with pytest.raises(ValueError, match="'items' got a dense gradient"):
            optimizer.minimize(loss + extra)
    dense = [(tf.convert_to_tensor(tf.gradients(loss, table.variable)[0]), table.variable)]
    with pytest.raises(ValueError, match="'items' got a dense gradient"):
        optimizer.apply_gradients(dense)
    tf.train.GradientDescentOptimizer(0.1).apply_gradients(dense)
    with pytest.raises(ValueError, match="'items' got a dense gradient"):
        start_asc_pipeline()


@pytest.mark.releases
def test_contexts_that_cannot_hold_a_table():
    table = make_table()
    with pytest.raises(RuntimeError, match=r"'items' cannot be used inside tf\.function"):
        tf.function(lambda: sparse_lookup(table, [1]), autograph=False)()
    with pytest.raises(RuntimeError, match="XLA"):
        tf.xla.experimental.compile(lambda: sparse_lookup(table, [1]))
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        with pytest.raises(RuntimeError, match=r"tf\.distribute"):
            make_table("other")


@pytest.mark.releases
def test_eager_mode():
    from tensorflow.python.eager import context

    with context.eager_mode(), pytest.raises(RuntimeError, match="disable_eager_execution"):
        make_table()


def test_a_gradient_for_a_row_outside_the_cache():
    table = make_table()
    rows = sparse_lookup(table, [1], is_grad=False)
    with tf.control_dependencies([rows]):
        forged = tf.IndexedSlices(tf.ones([1, 4]), tf.identity([5000]))
    step = adagrad.create_hash_optimizer().apply_gradients([(forged, table.variable)])
    with started_session() as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match="5000"):
            session.run(step)
        assert np.isfinite(session.run(rows)).all()

"""Tables whose rows are stored in 16 bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.core.feature_column import embedding_column
from mx_rec.graph import GraphModifierHook
from mx_rec.monitor import SilentFaultHook
from mx_rec.optimizers import AccumulatingOptimizer, for_tables
from mx_rec.optimizers.base import CustomizedOptimizer
from mx_rec.optimizers.gradient_descent import create_hash_optimizer as descent
from mx_rec.util.initialize import init
from tests.core.test_live import Live
from tests.core.test_optimizers import OwnAdagrad
from tests.support import rounding, search
from tests.support.models import (
    Model,
    ids_placeholder,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import initial_rows

DTYPES = ["bfloat16", "float16"]
SEED = 1  # Of `make_table`'s initializer.


def of_any_size(random, *shape):
    """From below float16's least normal number up to its thousands."""
    return np.float32(random.normal(size=shape) * 10.0 ** random.randint(-7, 4, shape))


@pytest.mark.card
@pytest.mark.parametrize(
    "dtype, tier, dim, optimizer",
    [
        pytest.param("bfloat16", "ssd", 19, descent, marks=pytest.mark.smoke),
        ("float16", "ddr", 1, descent),
        ("float16", "cache", 36, tf.train.GradientDescentOptimizer),
    ],
)
def test_updates_round_bit_for_bit_as_the_model_does(dtype, tier, dim, optimizer):
    table, ids = make_table(dim=dim, tier=tier, value_dtype=dtype), ids_placeholder()
    gradient, random = tf.placeholder(tf.float32, [None, dim]), np.random.RandomState(0)
    rows = sparse_lookup(table, tf.reshape(ids, [20]))
    step = optimizer(1.0).minimize(tf.reduce_sum(rows * gradient), var_list=[table.variable])
    read = sparse_lookup(table, np.arange(100), is_train=False)
    expected = initial_rows(table, range(100))
    with started_session() as session:
        for update in range(30):
            keys = random.permutation(100)[:20] if update >= 5 else np.arange(20) + 20 * update
            change = of_any_size(random, 20, dim)
            # Some rows all but vanish.
            change[:3] = expected[keys[:3]] - np.float32(random.normal(size=[3, dim]) * 1e-5)
            assert_array_equal(
                session.run([rows, step], {ids: keys, gradient: change})[0], expected[keys]
            )
            chances = np.array([rounding.noise(SEED, key, update, dim) for key in keys])
            expected[keys] = rounding.stochastic(expected[keys] - change, dtype, chances)
        assert_array_equal(session.run(read), expected)
    assert rows.dtype == read.dtype == tf.float32 and table.value_dtype == tf.as_dtype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_updates_far_below_the_spacing_add_up(dtype):
    table = make_table(dim=33, emb_initializer=tf.ones_initializer(), value_dtype=dtype)
    rows, unit = sparse_lookup(table, np.arange(500)), rounding.spacing(1.0, dtype)
    step = descent(unit / 100).minimize(-tf.reduce_sum(rows))
    with started_session() as session:
        for _ in range(300):
            session.run(step)
        moves = (session.run(rows) - 1) / unit
    # Each is binomial, and none leans on its row's or its column's others.
    assert moves.mean() == pytest.approx(3, abs=0.06) and moves.var() == pytest.approx(3, rel=0.1)
    assert moves.mean(0).var() < 2 * 3 / 500 and moves.mean(1).var() < 2 * 3 / 33


@pytest.mark.parametrize("dtype", DTYPES)
def test_new_rows_are_those_of_float32_to_the_nearest(dtype):
    starts = [tf.truncated_normal_initializer(seed=2), tf.constant_initializer(0.1)]
    starts.append(np.random.RandomState(0).normal(size=[9, 7]))
    for dim, start in [*((7, start) for start in starts), (8191, starts[0])]:
        with tf.Graph().as_default():
            whole = initial_rows(make_table(dim=dim, emb_initializer=start), range(40))
        with tf.Graph().as_default():
            table = make_table(dim=dim, emb_initializer=start, value_dtype=dtype)
            rows = sparse_lookup(table, np.arange(40), is_grad=False)
            with started_session() as session:
                assert_array_equal(session.run(rows), rounding.nearest(whole, dtype))
        assert table.stats()["cache_bytes"] == 40 * 2 * (dim + 1)


@pytest.mark.card
@pytest.mark.parametrize("dtype, dim", [("bfloat16", 5), ("float16", 18)])
def test_live_operations_in_every_tier(dtype, dim):
    model = Model(make_table(dim=dim, tier="ssd", value_dtype=dtype))
    live, random, keys = Live(model.table), np.random.RandomState(0), np.arange(600)
    given, queries = of_any_size(random, 600, dim), search.small_numbers(3, dim)
    with started_session() as session:
        model.train(session, zipf_batches())
        assert all(model.table.stats()[f"{tier}_keys"] for tier in ("cache", "ddr", "ssd"))
        live.assign(session, keys, given)
        rows = rounding.nearest(given, dtype)
        assert_array_equal(model.read(session, keys), rows)
        assert live.remove(session, keys[:5]) == 5
        if dtype == "float16":
            given[7, 2] = 65520
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"65520 for key 7.*float16"):
                live.assign(session, keys, given)
        search.assert_same(session.run(live.exported), [keys[5:], rows[5:]])
        best = search.top_k(keys[5:], rows[5:], queries, 20)
        search.assert_same(live.top_k(session, queries, 20), best)


STOCK = {
    "own": OwnAdagrad,
    "momentum": lambda: for_tables(tf.train.MomentumOptimizer(0.01, 0.9)),
    "accumulated": lambda: AccumulatingOptimizer(for_tables(tf.train.RMSPropOptimizer(0.05)), 2),
    "descent": lambda: for_tables(tf.train.GradientDescentOptimizer(0.01)),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("own", marks=pytest.mark.releases),
        "momentum",
        pytest.param("accumulated", marks=pytest.mark.card),
        pytest.param("descent", marks=pytest.mark.card),
    ],
)
def test_an_optimizer_of_stock_ops_follows_float32_in_any_tier(name):
    def trained(tier, dtype, **more):
        with tf.Graph().as_default():
            model = Model(make_table(dim=3, tier=tier, value_dtype=dtype, **more), STOCK[name]())
            with started_session() as session:
                model.train(session, [*zipf_batches(), np.zeros([0, 4], np.int64)])
                return model.read(session)

    rows, exact = trained("ssd", "float16", device_vocabulary_size=64), trained("cache", "float32")
    assert_array_equal(rows, trained("cache", "float16"))
    assert_array_equal(rows, rounding.nearest(rows, "float16"))
    assert_allclose(rows, exact, atol=0.01)
    assert abs(np.mean(rows - exact)) < 1e-4


def test_the_guard_watches_a_stock_optimizers_gradient_as_the_tables_alone():
    optimizer, hook = STOCK["momentum"](), SilentFaultHook(sample_interval=1)
    model = Model(make_table(value_dtype=tf.bfloat16), optimizer)
    with tf.train.MonitoredSession(hooks=[hook, GraphModifierHook()]) as session:
        model.train(session, zipf_batches(2))
    assert hook.watched == ["items"]


def test_a_gather_at_a_gradients_rows_gives_numbers():
    table = make_table(dim=3, value_dtype=tf.bfloat16)
    rows = sparse_lookup(table, [4, 9])
    (gradient,) = tf.gradients(loss_of(rows), [table.variable])
    gathered = tf.gather(table.variable, gradient.indices)
    descent(0.1).apply_gradients([(gradient, table.variable)])
    with started_session() as session:
        assert_array_equal(session.run(gathered), initial_rows(table, [4, 9]))
        assert session.run(gradient.dense_shape).tolist() == [table.variable.shape[0], 3]


class Remembering(tf.train.GradientDescentOptimizer, CustomizedOptimizer):
    def _create_slots(self, var_list):
        self.kept = self._zeros_slot(var_list[0], "sum", self._name)

    def _apply_sparse_duplicate_indices(self, grad, var):
        return tf.scatter_add(self.kept, grad.indices, grad.values)


def test_nothing_computes_on_packed_words():
    tf.global_variables()
    model = Model(make_table(value_dtype=tf.bfloat16), Remembering(0.1))
    variable = model.table.variable
    (gradient,) = tf.gradients(model.loss, [variable])
    mistakes = [
        tf.summary.histogram("rows", variable),
        tf.norm(variable),
        tf.is_finite(variable),
        tf.gather(tf.identity(variable), gradient.indices),
        model.train_op,
    ]
    with started_session() as session:
        for mistake in mistakes:
            with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.* bfloat16 rows"):
                session.run(mistake, {model.ids: [1]})
    with pytest.raises(ValueError, match="writes every cached row"):
        Model(make_table("b", value_dtype=tf.float16), for_tables(tf.train.AdamOptimizer()))


@pytest.mark.parametrize(
    "start", [tf.constant_initializer(7e4), tf.random_normal_initializer(stddev=2e4), [[1e5]] * 2]
)
def test_new_rows_that_float16_cannot_hold_are_refused(start):
    make_table("wide", 1, emb_initializer=start, value_dtype=tf.bfloat16)
    with pytest.raises(ValueError, match=r"'items' gives values up to .* value_dtype=tf.bfloat16"):
        make_table(dim=1, emb_initializer=start, value_dtype=tf.float16)


def test_new_rows_that_bfloat16_cannot_hold_are_refused():
    with pytest.raises(ValueError, match=r"bfloat16 ends at .* value_dtype=tf.float32"):
        make_table(emb_initializer=tf.constant_initializer(3.4e38), value_dtype=tf.bfloat16)


@pytest.mark.parametrize("size", ["auto", 1])
def test_a_chosen_cache_has_no_more_rows_than_in_float32_since_its_slots_are_no_smaller(size):
    init(backend="cpu", use_dynamic_expansion=True)

    def slot_shape(dtype):
        with tf.Graph().as_default():
            model = Model(make_table(dim=128, device_vocabulary_size=size, value_dtype=dtype))
            return model.optimizer.get_slot(model.table.variable, "accumulator").shape.as_list()

    assert slot_shape(tf.bfloat16) == slot_shape(tf.float32)


def test_a_column_takes_the_type():
    start = tf.constant_initializer(0.1)
    column = embedding_column("item", 3, initializer=start, value_dtype=tf.bfloat16, is_train=True)
    rows = tf.feature_column.input_layer({"item": tf.constant([[7]], tf.int64)}, [column])
    descent(0.1).minimize(rows)
    with started_session() as session:
        assert_array_equal(session.run(rows), rounding.nearest([[0.1] * 3], "bfloat16"))

"""New rows have the distribution of the initializer that they come from."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from tests.support.models import ids_placeholder, make_table, started_session
from tests.support.reference import initial_rows

keras = tf.keras.initializers
INITIALIZERS = {
    "zeros class": lambda: tf.zeros_initializer,
    "ones": tf.ones_initializer,
    "constant": lambda: tf.constant_initializer(0.25),
    "uniform": lambda: tf.random_uniform_initializer(-1, 3, seed=1),
    "default uniform": lambda: tf.random_uniform_initializer(seed=1),
    "normal": lambda: tf.random_normal_initializer(2, 0.5, seed=1),
    "truncated": lambda: tf.truncated_normal_initializer(1, 2, seed=1),
    "glorot": lambda: tf.glorot_uniform_initializer(seed=1),
    "scaling": lambda: tf.variance_scaling_initializer(3, seed=1),
    "untruncated": lambda: tf.variance_scaling_initializer(3, "fan_avg", "untruncated_normal", 1),
    "keras constant": lambda: keras.Constant(-2),
    "keras uniform": lambda: keras.RandomUniform(seed=1),
    "keras normal": lambda: keras.RandomNormal(seed=1),
    "keras truncated": lambda: keras.TruncatedNormal(seed=1),
    "keras he": lambda: keras.he_normal(seed=1),
}


@pytest.mark.releases
def test_rows_follow_each_initializer():
    pairs = {}
    for i, (name, make) in enumerate(INITIALIZERS.items()):
        table = make_table(f"t{i}", 200, emb_initializer=make(), init_param=2.0)
        stock = make()() if name == "zeros class" else make()
        pairs[name] = sparse_lookup(table, np.arange(200), is_grad=False), 2 * stock([200, 200])
    levels = np.linspace(0.01, 0.99, 15)
    with started_session() as session:
        for name, (ours, stock) in session.run(pairs).items():
            gap = np.abs(np.quantile(ours, levels) - np.quantile(stock, levels)).max()
            assert gap <= 0.08 * stock.std(), name


def test_a_constant_may_be_a_row():
    table = make_table(emb_initializer=tf.constant_initializer([1, 2, 3, 4]))
    assert_array_equal(initial_rows(table, [5, 6]), [[1, 2, 3, 4]] * 2)


@pytest.mark.parametrize(
    ("name", "seed", "is_same"), [("a", 1, True), ("b", 1, False), ("a", 2, False)]
)
def test_a_row_depends_on_the_seed_and_the_name(name, seed, is_same):
    expected = initial_rows(make_table("a"), range(9))
    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        other = make_table(name, tier="ddr", emb_initializer=tf.random_normal_initializer())
    assert (initial_rows(other, range(9)) == expected).all() == is_same


def test_rows_and_columns_are_not_correlated():
    rows = initial_rows(make_table(dim=32), range(4000))
    assert np.abs(np.corrcoef(np.c_[rows[:-1], rows[1:]].T) - np.eye(64)).max() < 0.08


SCALES = np.float32([1, 2, 4, 8])
FAR_KEYS = np.random.RandomState(0).randint(-(2**62), 2**62, 4000)


class Shifted(tf.initializers.random_normal):
    def __call__(self, shape, dtype=None, partition_info=None):
        return super().__call__(shape, dtype) * SCALES + SCALES


def by_numpy(shape):
    return np.random.normal(SCALES, SCALES, shape)


@pytest.mark.parametrize("initializer", [Shifted(), by_numpy])
def test_any_initializer_keeps_each_columns_distribution_and_gives_keys_their_own_rows(initializer):
    state = np.random.get_state()[1]
    table = make_table(emb_initializer=initializer, init_param=2.0)
    rows = initial_rows(table, FAR_KEYS) / (2 * SCALES)
    assert_allclose([rows.mean(0), rows.std(0)], 1, atol=0.06)
    assert len(np.unique(rows, axis=0)) == len(rows)
    assert_array_equal(np.random.get_state()[1], state)
    assert tf.get_default_graph().as_graph_def().ByteSize() < 2**20


def test_a_sampled_row_depends_on_the_seed_and_the_key_alone():
    def rows_of(tier, batches, seed=None):
        with tf.Graph().as_default():
            tf.set_random_seed(seed)
            table, ids = make_table(tier=tier, emb_initializer=Shifted()), ids_placeholder()
            rows, read = (sparse_lookup(table, ids, is_train=t, is_grad=False) for t in (1, 0))
            with started_session() as session:
                for keys in batches:
                    session.run(rows, {ids: keys})
                return session.run(read, {ids: FAR_KEYS[:200]})

    batches = FAR_KEYS[:200].reshape(10, 20)
    expected = rows_of("cache", batches)
    assert expected.all()
    assert_array_equal(rows_of("ssd", batches.T[::-1]), expected)
    assert (rows_of("cache", batches, seed=5) != expected).all()


def test_what_ties_a_rows_columns_together_survives():
    def rows_of(name, function):
        return initial_rows(make_table(name, 16, emb_initializer=function), FAR_KEYS)

    unit = rows_of("unit", lambda shape, dtype: tf.nn.l2_normalize(tf.random.normal(shape), 1))
    assert_allclose(np.linalg.norm(unit, axis=1), 1, rtol=1e-5)
    assert len(np.unique(unit, axis=0)) == len(unit)
    simplex = rows_of("simplex", lambda shape: np.random.dirichlet(np.ones(shape[1]), shape[0]))
    assert_allclose(simplex.sum(1), 1, rtol=1e-5)
    twice = rows_of("twice", lambda shape: np.tile(np.random.randn(shape[0], 8), 2))
    assert_array_equal(twice[:, :8], twice[:, 8:])


@pytest.mark.parametrize("make", [tf.orthogonal_initializer, keras.Orthogonal])
def test_the_first_keys_get_an_orthogonal_matrix(make):
    rows = initial_rows(make_table(dim=32, emb_initializer=make()), range(4096))
    assert_allclose(rows.T @ rows, np.eye(32), atol=1e-4)
    with tf.Graph().as_default():
        assert_array_equal(initial_rows(make_table(dim=32, emb_initializer=make()), [7]), rows[[7]])


def test_a_matrix_gives_each_key_the_row_of_its_number():
    matrix = np.arange(4000, dtype=np.float32).reshape(1000, 4)
    forms = [
        tf.constant_initializer(matrix),
        keras.Constant(matrix),
        matrix,
        lambda shape, dtype: tf.constant(matrix),
        lambda shape: matrix.reshape(shape),
    ]
    for i, form in enumerate(forms):
        table = make_table(f"t{i}", emb_initializer=form)
        assert_array_equal(initial_rows(table, range(1000)), matrix)
        assert_array_equal(np.unique(initial_rows(table, range(5000, 6000)), axis=0), matrix)


@pytest.mark.releases
def test_an_initializer_with_its_own_generator_is_drawn_from_once(caplog):
    generator, rows = np.random.RandomState(1), []

    def start(shape):
        return generator.randn(*shape)

    for _ in range(2):
        with tf.Graph().as_default():
            rows.append(initial_rows(make_table(emb_initializer=start), FAR_KEYS))
    assert_array_equal(*rows)
    assert "a generator of its own" in caplog.text


def test_an_initializer_that_reads_the_model_is_refused():
    weights = tf.Variable(np.ones([1, 4], np.float32))
    for start in (weights, lambda shape: weights, lambda shape: tf.ones(shape) * weights):
        with pytest.raises(ValueError, match=r"of table 'items'.*graph"):
            make_table(emb_initializer=start)


@pytest.mark.parametrize(
    ("in_mode", "sizes", "fan"),
    [
        (False, {}, 16),
        (True, {}, 100_008),
        (True, {"host_vocabulary_size": 10**6}, 16),
    ],
)
def test_variance_scaling_sees_a_device_tables_rows_in_rec_sdk_mode(
    in_mode, sizes, fan, monkeypatch
):
    monkeypatch.setenv(mode.REC_SDK_VARIABLE, str(int(in_mode)))
    stock = tf.variance_scaling_initializer(mode="fan_avg", seed=1)
    starts = [stock, lambda shape: stock(shape)] if fan != 16 else [stock]
    for i, start in enumerate(starts):
        table = make_table(
            f"t{i}", 16, emb_initializer=start, device_vocabulary_size=200_000, **sizes
        )
        assert initial_rows(table, FAR_KEYS).std() == pytest.approx(fan**-0.5, rel=0.03)

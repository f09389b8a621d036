"""A table's variable is a cache. Code that takes it for a matrix of rows is right, or is refused."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.optimizers import adagrad, for_tables, gradient_descent
from mx_rec.optimizers.base import CustomizedOptimizer
from tests.support.models import (
    Model,
    ids_placeholder,
    initialized_session,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable, initial_rows

pytestmark = pytest.mark.releases

KEYS = np.arange(300)
READS = "cannot compute with table 'items'.*sparse_lookup"
WRITES = "cannot write to table 'items'.*TableWriter"


def by_name(variable):
    return variable.graph.get_tensor_by_name(variable.name)


def bag(*keys):
    return tf.SparseTensor([[0, i] for i in range(len(keys))], np.int64(keys), [1, len(keys)])


def in_a_loop(variable):
    def body(i, total):
        return i + 1, total + tf.gather(variable, i)

    return tf.while_loop(lambda i, _: i < 2, body, [0, tf.zeros([4])])[1]


READERS = [
    lambda v: tf.nn.embedding_lookup(v, [1]),
    lambda v: tf.nn.embedding_lookup_sparse(v, bag(1, 2), None, combiner="sum"),
    lambda v: tf.gather_nd(tf.stop_gradient(v), [[1]]),
    lambda v: tf.gather(by_name(v), [1]),
    lambda v: tf.gather(tf.nn.l2_normalize(v.read_value(), 1), [1]),
    lambda v: tf.matmul(tf.ones([1, 4]), v, transpose_b=True),
    lambda v: tf.reduce_mean(v, axis=0),
    lambda v: tf.nn.l2_loss(v.value()),
    lambda v: v[1],
    lambda v: v.sparse_read([1]),
    lambda v: v.gather_nd([[1]]),
    lambda v: v * 2,
    lambda v: tf.gather(v.initialized_value(), [1]),
    lambda v: tf.Variable(v.initialized_value(), collections=[]).initializer,
    lambda v: tf.cond(tf.constant(True), lambda: v[0], lambda: tf.zeros([4])),
    lambda v: tf.py_func(np.sum, [v], tf.float32),
    lambda v: tf.cond(
        tf.constant(True), lambda: tf.as_string(tf.argmax(v)), lambda: tf.fill([4], "")
    ),
    in_a_loop,
]
WRITERS = [
    lambda v: tf.assign(v, tf.ones(v.shape)),
    lambda v: v.assign(v.initial_value),
    lambda v: v.assign_add(tf.ones(v.shape)),
    lambda v: tf.assign(by_name(v), tf.ones(v.shape)),
    lambda v: v[1].assign(tf.ones([4])),
    lambda v: tf.scatter_update(v, [1], tf.ones([1, 4])),
    lambda v: tf.scatter_nd_add(v, [[1]], tf.ones([1, 4])),
    lambda v: v.scatter_add(tf.IndexedSlices(tf.ones([1, 4]), tf.constant([1]))),
]


@pytest.mark.smoke
def test_reads_and_writes_of_a_cache_or_a_slot_are_refused_and_change_nothing(control_flow):
    model = Model(make_table(tier="ddr"))
    reference, batches = ReferenceTable(model.table), zipf_batches(4)
    planes = [model.table.variable, *model.optimizer.variables()]
    assert len(planes) == 2
    with started_session() as session:
        model.train(session, batches[:2])
        uses = [
            (use(plane), message)
            for plane in planes
            for kind, message in [(READERS, READS), (WRITERS, WRITES)]
            for use in kind
        ]
        for use, message in uses:
            with pytest.raises(tf.errors.FailedPreconditionError, match=message):
                session.run(use)
        for plane in planes:
            with pytest.raises(TypeError, match=WRITES):
                plane.load(session.run(plane), session)
            with pytest.raises(TypeError, match=WRITES):
                session.run(model.read_rows, {model.read_ids: [1], plane: np.ones(plane.shape)})
            with pytest.raises(ValueError, match="may not be fed"):
                session.run(plane.name, {plane.name: np.ones(plane.shape)})
        model.train(session, batches[2:])
        for keys in batches:
            reference.train(keys)
        assert_allclose(model.read(session), reference.read(KEYS), atol=1e-5)


def test_a_graph_with_no_hook_refuses_a_penalty_even_if_it_is_summarized():
    table, ids = make_table(), ids_placeholder()
    penalty = tf.nn.l2_loss(table.variable)
    loss = loss_of(sparse_lookup(table, ids, is_train=False)) + penalty
    tf.summary.scalar("penalty", penalty), tf.summary.scalar("loss", loss)
    with initialized_session() as session:
        with pytest.raises(tf.errors.FailedPreconditionError, match=READS):
            session.run(loss, {ids: [1]})


def test_a_moving_average_is_refused(control_flow):
    average, variable = tf.train.ExponentialMovingAverage(0.9), make_table().variable
    average.apply([variable])
    for start in (average.average(variable).initializer, tf.global_variables_initializer()):
        with tf.Session() as session:
            with pytest.raises(tf.errors.FailedPreconditionError, match=READS):
                session.run(start)


@pytest.mark.not_on_card("its cond would have ops on both the host and the card")
def test_a_number_can_be_fetched_for_every_global_variable(control_flow, monkeypatch):
    warnings = []
    monkeypatch.setattr("mx_rec.log.logger.warning", lambda text, *parts: warnings.append(parts))
    model = Model()
    tf.train.Saver(), tf.global_variables_initializer()
    unlisted = tf.reduce_mean(model.table.variable)
    (v,) = tf.global_variables()
    numbers = [tf.reduce_mean(v), tf.norm(v), tf.reduce_max(tf.abs(v)), tf.nn.zero_fraction(v)]
    refused = [unlisted, tf.reduce_mean(v, 0), v[1], model.loss + tf.nn.l2_loss(v)]
    assert len(warnings) == 1 and "items" in warnings[0]
    with started_session() as session:
        model.train(session, zipf_batches(2))
        cache = session.run(v)
        expected = [cache.mean(), np.linalg.norm(cache), np.abs(cache).max(), np.mean(cache == 0)]
        assert_allclose(session.run(numbers), expected, atol=1e-5)
        for each in refused:
            with pytest.raises(tf.errors.FailedPreconditionError, match=READS):
                session.run(each, {model.ids: [1]})


@pytest.mark.estimator
def test_evaluation_in_memory_is_refused():
    def model_fn(features, mode):
        is_train = mode == tf.estimator.ModeKeys.TRAIN
        loss = loss_of(sparse_lookup(make_table(), features, is_train=is_train))
        step = tf.train.get_global_step()
        train = adagrad.create_hash_optimizer().minimize(loss, step) if is_train else None
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def batches():
        return tf.data.Dataset.from_tensor_slices(zipf_batches(2))

    estimator = tf.estimator.Estimator(model_fn, "model")
    hook = tf.estimator.experimental.InMemoryEvaluatorHook(estimator, batches)
    with pytest.raises(tf.errors.FailedPreconditionError, match=f"{WRITES}.*Estimator.evaluate"):
        estimator.train(batches, hooks=[GraphModifierHook(), hook])


@pytest.mark.not_on_card("its cond would have ops on both the host and the card")
def test_every_global_variable_can_be_printed_summarized_and_saved(control_flow, monkeypatch):
    warnings = []
    monkeypatch.setattr("mx_rec.log.logger.warning", lambda text, *parts: warnings.append(parts))
    model, shown = Model(), []
    variables = [*tf.global_variables(), *model.optimizer.variables()]
    (gradient,) = tf.gradients(model.loss, model.table.variable)
    for i, v in enumerate(variables):
        mean = tf.reduce_mean(v)
        statistics = [mean, tf.sqrt(tf.reduce_mean(tf.square(v - mean))), tf.nn.zero_fraction(v)]
        statistics += [tf.global_norm(variables), tf.norm(gradient.values) / tf.norm(v)]
        shown += [tf.summary.scalar(f"{i}", each) for each in statistics]
        shown += [tf.summary.histogram(f"{i}", v), tf.print(v.name, tf.reduce_max(v), v[0])]
        shown += [tf.cond(tf.constant(True), lambda v=v: tf.summary.histogram("h", v), str)]
        shown += [tf.Print(v, [tf.reduce_min(v)]), tf.check_numerics(v, ""), tf.shape(v)]
        shown += [tf.Assert(tf.reduce_max(v) < 99, [v]), tf.reduce_all(tf.is_finite(v))]
    saver = tf.train.Saver(variables)
    with started_session() as session:
        model.train(session, zipf_batches(2))
        rows = model.read(session)
        session.run(shown, {model.ids: zipf_batches(2)[0]})
        assert not session.run(tf.report_uninitialized_variables(variables)).size
        assert_array_equal(session.run(variables)[0], variables[0].eval(session))
        saver.restore(session, saver.save(session, "./model"))
        assert_array_equal(model.read(session), rows)
    assert sum("of table 'items' was fetched" in str(parts) for parts in warnings) == 2


@pytest.mark.parametrize(
    "make", [gradient_descent.create_hash_optimizer, tf.train.GradientDescentOptimizer]
)
def test_a_gradient_indexed_by_a_lookups_ids_moves_those_keys(make):
    table, ids = make_table(tier="ddr"), tf.placeholder(tf.int32, [8, 4])
    rows = sparse_lookup(table, ids)
    values = tf.reshape(tf.gradients(loss_of(rows), rows)[0], [-1, 4])
    by_keys = tf.IndexedSlices(values, tf.reshape(ids, [-1]))
    step = make(0.01).apply_gradients([(by_keys, table.variable)])
    read, expected = sparse_lookup(table, ids, is_train=False), initial_rows(table, KEYS)
    with started_session() as session:
        for keys in zipf_batches(5):
            session.run(step, {ids: keys})
            np.subtract.at(expected, keys, 0.01 * (expected[keys] - 1))
            assert_allclose(session.run(read, {ids: keys}), expected[keys], atol=1e-5)


def test_a_gradient_with_other_indices_is_refused():
    table, other, ids = make_table(), make_table("other"), tf.constant([2, 0, 2], tf.int64)
    loss = loss_of(sparse_lookup(table, ids) + sparse_lookup(other, ids))
    own, of_other = tf.gradients(loss, [table.variable, other.variable])
    by_keys = tf.IndexedSlices(own.values[:2], tf.cast(tf.unique(ids).y, tf.int32))
    by_place = tf.IndexedSlices(own.values, tf.range(tf.size(own.indices)))
    sgd = gradient_descent.create_hash_optimizer(1.0)
    steps = [
        sgd.apply_gradients([(gradient, table.variable) for gradient in gradients])
        for gradients in ([by_keys], [by_place], [of_other], [own, by_keys])
    ]
    sgd.apply_gradients([(of_other, other.variable)])
    read = sparse_lookup(table, ids, is_train=False)
    with started_session() as session:
        for step in steps:
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"'items'.*tf\.gradients"):
                session.run(step)
        assert_array_equal(session.run(read), initial_rows(table, [2, 0, 2]))


class Custom(tf.train.Optimizer, CustomizedOptimizer):
    def __init__(self, change):
        super().__init__(False, "Custom")
        self._change = change

    def _apply_sparse(self, grad, var):
        return tf.scatter_nd_add(var, grad.indices[:, None], self._change(grad, var))


def decayed_by_hand(loss, variable):
    (g,) = tf.gradients(loss, variable)
    rows = tf.gather(variable, g.indices)
    assert rows.device == variable.device
    values = g.values + 0.5 * rows
    stock = for_tables(tf.train.MomentumOptimizer(0.01, 0.0))
    return stock.apply_gradients([(tf.IndexedSlices(values, g.indices), variable)])


@pytest.mark.parametrize(
    "minimize",
    [
        lambda loss, v: gradient_descent.create_hash_optimizer(0.01, weight_decay=0.5).minimize(
            loss
        ),
        lambda loss, v: Custom(
            lambda g, var: -0.01 * (g.values + 0.5 * tf.gather(var, g.indices))
        ).minimize(loss, var_list=[v]),
        decayed_by_hand,
    ],
)
def test_weight_decay_at_a_gradients_indices_reaches_the_batchs_keys_alone(minimize):
    table, ids = make_table(tier="ddr"), ids_placeholder()
    step = minimize(loss_of(sparse_lookup(table, ids)), table.variable)
    seen, expected = np.unique(zipf_batches(5)), initial_rows(table, KEYS)
    read = sparse_lookup(table, seen, is_train=False)
    with started_session() as session:
        for keys in zipf_batches(5):
            session.run(step, {ids: keys})
            used, counts = np.unique(keys, return_counts=True)
            expected[used] -= 0.01 * (counts[:, None] * (expected[used] - 1) + 0.5 * expected[used])
        assert_allclose(session.run(read), expected[seen], atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [lambda g, var: -g.values * tf.norm(var), lambda g, var: tf.gather(0.5 * var, g.indices)],
)
def test_an_optimizer_that_computes_with_the_whole_variable_is_refused(change):
    model = Model(optimizer=Custom(change))
    with started_session() as session:
        with pytest.raises(tf.errors.FailedPreconditionError, match=READS):
            model.train(session, [[1]])


class RootFirst(tf.train.Optimizer, CustomizedOptimizer):
    """Adagrad, which takes the root of its whole slot before it gathers."""

    def _create_slots(self, var_list):
        for var in var_list:
            self._zeros_slot(var, "squares", "squares")

    def _apply_sparse(self, grad, var):
        squares = tf.scatter_add(self.get_slot(var, "squares"), grad.indices, grad.values**2)
        roots = tf.gather(tf.sqrt(squares + 1.0), grad.indices)
        return tf.scatter_sub(var, grad.indices, grad.values / roots)


def test_an_optimizer_may_compute_with_each_element_of_what_it_has_written():
    table, ids = make_table(tier="ddr"), ids_placeholder()
    loss = loss_of(sparse_lookup(table, ids))
    step = RootFirst(False, "RootFirst").minimize(loss, var_list=[table.variable])
    seen, expected = np.unique(zipf_batches(5)), initial_rows(table, KEYS)
    read, squares = sparse_lookup(table, seen, is_train=False), np.ones_like(expected)
    with started_session() as session:
        for keys in zipf_batches(5):
            session.run(step, {ids: keys})
            used, counts = np.unique(keys, return_counts=True)
            gradient = counts[:, None] * (expected[used] - 1)
            squares[used] += gradient**2
            expected[used] -= gradient / np.sqrt(squares[used])
        assert_allclose(session.run(read), expected[seen], atol=1e-5)


def test_a_schedule_in_a_stock_optimizer_is_refused():
    schedule = tf.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    for stock in (tf.train.AdagradOptimizer, tf.train.AdadeltaOptimizer):
        with pytest.raises(TypeError, match=r"takes no schedule.*mx_rec\.optimizers"):
            for_tables(stock(schedule))


@pytest.mark.smoke
def test_a_tape_and_keras_optimizers_are_refused():
    table = make_table()
    with tf.GradientTape(persistent=True) as tape:
        loss = loss_of(sparse_lookup(table, [1]))
    pairs = [(tf.gradients(loss, table.variable)[0], table.variable)]
    kinds = tf.keras.optimizers
    uses = [lambda: tape.watch(table.variable) or tape.gradient(loss, [table.variable])]
    uses += [
        lambda: kinds.SGD().apply_gradients(pairs),
        lambda: kinds.Adam().apply_gradients(pairs),
    ]
    for use in uses:
        with pytest.raises(TypeError, match=r"'items'.*tf\.gradients.*mx_rec\.optimizers"):
            use()


def test_only_the_first_worker_of_a_parameter_server_job_may_have_a_table():
    def placed(task):
        return tf.device(
            tf.train.replica_device_setter(1, worker_device=f"/job:worker/task:{task}")
        )

    with placed(0):
        make_table("first")
    with placed(1), pytest.raises(RuntimeError, match=r"'items'.*parameter-server.*mpiexec"):
        make_table()


@pytest.mark.estimator
def test_an_estimator_with_several_workers_is_refused(monkeypatch):
    cluster = {job: [f"127.0.0.1:{port}"] for port, job in enumerate(["chief", "worker", "ps"], 1)}
    task = {"type": "worker", "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    estimator = tf.estimator.Estimator(lambda features: make_table(), "model")
    with pytest.raises(RuntimeError, match=r"'items'.*parameter-server.*mpiexec"):
        estimator.train(lambda: tf.constant([1]))


@pytest.mark.parametrize("is_rewritten_first", [False, True])
def test_checks_on_every_float_pass_a_healthy_model_and_catch_a_nan(is_rewritten_first):
    table, batches = make_table(tier="ddr"), zipf_batches(4)
    data = tf.data.Dataset.from_tensor_slices((batches, np.float32([1, 1, 1, -1])))
    ids, scale = tf.data.make_one_shot_iterator(data).get_next()
    step = OPTIMIZERS["adagrad"][0]().minimize(tf.sqrt(scale) * loss_of(sparse_lookup(table, ids)))
    tf.summary.scalar("mean", tf.reduce_mean(table.variable))
    if is_rewritten_first:
        modify_graph_and_start_emb_cache()
    checks = tf.add_check_numerics_ops()
    read, reference = sparse_lookup(table, KEYS, is_train=False), ReferenceTable(table)
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()]) as session:
        for keys in batches[:3]:
            session.run([step, checks])
            reference.train(keys)
        assert_allclose(session.run(read), reference.read(KEYS), atol=1e-5)
        with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
            session.run([step, checks])

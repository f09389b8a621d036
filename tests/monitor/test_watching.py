"""SilentFaultHook finds the gradients, however the optimizers are wrapped."""

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.constants import constants
from mx_rec.monitor import SilentFaultHook
from mx_rec.optimizers import lazy_adam_by_addr
from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from mx_rec.optimizers.base import for_tables
from mx_rec.util.initialize import init
from tests.monitor.support import FedGradients, found, hooked_session
from tests.support import models

DENSE_OPTIMIZERS = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(0.1),
    "adam": tf.train.AdamOptimizer,
    "adagrad": lambda: tf.train.AdagradOptimizer(0.1),
    "momentum": lambda: tf.train.MomentumOptimizer(0.1, 0.9),
}


def run_steps(hook, train, feeds):
    with hooked_session(hook) as session:
        for feed in feeds:
            session.run(train, feed)


@pytest.mark.releases
@pytest.mark.parametrize("optimizer", DENSE_OPTIMIZERS)
def test_dense_and_sparse_updates_of_either_kind_of_variable(optimizer):
    factor, losses = tf.placeholder(tf.float32, []), []
    for use_resource in (False, True):
        whole = tf.get_variable(f"whole_{use_resource}", [3], use_resource=use_resource)
        gathered = tf.get_variable(f"gathered_{use_resource}", [5, 3], use_resource=use_resource)
        losses += [
            tf.reduce_sum(whole * factor),
            tf.reduce_sum(tf.gather(gathered, [1, 2]) * factor),
        ]
    train, hook = (
        DENSE_OPTIMIZERS[optimizer]().minimize(sum(losses)),
        SilentFaultHook(sample_interval=1),
    )
    run_steps(hook, train, [{factor: value} for value in [1] * 10 + [2048]])
    assert sorted((event.tensor, event.step, event.value) for event in hook.events) == sorted(
        (variable.op.name, 11, 2048**2) for variable in tf.trainable_variables()
    )


def test_every_table_and_every_third_dense_gradient():
    first, second = models.Model(), models.Model(models.make_table("users"))
    dense = [tf.get_variable(f"w{i}", [2], tf.float64 if i == 3 else tf.float32) for i in range(7)]
    train = tf.train.AdamOptimizer().apply_gradients([(w * np.nan, w) for w in dense])
    hook = SilentFaultHook()
    run_steps(hook, [train, first.train_op], [{first.ids: [1]}])
    assert hook.watched == ["items", second.table.table_name, "w0", "w3", "w6"]
    assert found(hook) == [(1, "w0"), (1, "w3"), (1, "w6")]


def test_it_changes_no_number():
    def trained(*hooks):
        with tf.Graph().as_default():
            model = models.Model(models.make_table(tier="ddr"))
            with hooked_session(*hooks) as session:
                return model.train(session, models.zipf_batches(10))

    assert trained(SilentFaultHook("stop")) == trained()


def test_a_step_with_no_key_is_no_sample():
    model, hook = models.Model(), SilentFaultHook()
    run_steps(hook, model.train_op, [{model.ids: [-1]}, {model.ids: np.zeros(0, np.int64)}])
    assert hook.events == []


def test_a_stock_optimizer_on_a_table():
    model, hook = FedGradients(), SilentFaultHook(sample_interval=1)
    train = model.apply(sparse=for_tables(tf.train.MomentumOptimizer(0.1, 0.9)))
    run_steps(hook, train, [model.feed(), model.feed(items=np.nan)])
    assert (hook.watched, found(hook)) == (["items", "weights"], [(2, "items")])


def test_gradients_by_address():
    factor, hook = tf.placeholder(tf.float32, []), SilentFaultHook()
    rows = models.sparse_lookup(models.make_table(), tf.constant([1, 2], tf.int64))
    unique = tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_LOCAL_EMB)
    addresses = tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_ID_OFFSET)
    pairs = zip(tf.gradients(rows * factor, unique), addresses)
    train = lazy_adam_by_addr.create_hash_optimizer_by_address().apply_gradients(pairs)
    run_steps(hook, train, [{factor: 1}, {factor: np.inf}])
    assert found(hook) == [(2, "items")]


def test_stock_ops_find_the_same_magnitudes_for_an_accelerator():
    init(backend="gpu", device="CPU:0")
    model, hook = FedGradients(), SilentFaultHook()
    faults = np.ones((4, *model.SHAPE))
    faults[:, 3, 5] = [-2048, np.nan, -np.inf, 1]
    faults[3] *= 2.0**127  # Their sum overflows, and their largest does not.
    run_steps(hook, model.apply(), [model.feed(g, g) for g in [1] * 10 + list(faults)])
    assert found(hook) == [(step, name) for step in range(11, 15) for name in ("items", "weights")]
    expected = np.repeat([2048**2, np.nan, np.inf, 2.0**254], 2)
    np.testing.assert_array_equal([event.value for event in hook.events], expected)


def test_a_step_that_a_cond_skips_is_no_event(control_flow, accelerator):
    if accelerator and control_flow == "function":
        pytest.skip("an accelerator refuses to update a table in a function")
    model, hook = FedGradients(), SilentFaultHook()
    skip = tf.placeholder_with_default(False, [])
    train = tf.cond(skip, tf.no_op, model.apply)
    feeds = [{**model.feed(np.nan, np.inf), skip: True}, *[model.feed()] * 10]
    run_steps(hook, train, [*feeds, model.feed(items=2000), model.feed(weights=np.nan)])
    assert found(hook) == [(12, "items"), (13, "weights")]


@pytest.mark.releases
def test_tensorflows_own_loss_scaler(control_flow):
    module = tf.mixed_precision if hasattr(tf, "mixed_precision") else tf.train.experimental
    scale = module.DynamicLossScale(2.0**10, increment_period=2)
    optimizer = module.MixedPrecisionLossScaleOptimizer(tf.train.AdagradOptimizer(0.1), scale)
    factor, hook = tf.placeholder(tf.float32, []), SilentFaultHook(sample_interval=1)
    whole = tf.get_variable("whole", [3], use_resource=True)
    gathered = tf.get_variable("gathered", [5, 3], use_resource=True)
    train = optimizer.minimize(
        factor * (tf.reduce_sum(whole) + tf.reduce_sum(tf.gather(gathered, [1])))
    )
    run_steps(hook, train, [{factor: value} for value in [np.inf, 1e38] + [1] * 30 + [2048]])
    assert [(event.step, event.value) for event in hook.events] == [(33, 2048**2)] * 2


def test_a_loss_scale_that_the_gradients_still_carry_is_taken_out():
    scale, overflows = tf.placeholder(tf.float32, []), tf.placeholder_with_default(False, [])
    model = FedGradients(loss_scale=scale)
    hook = SilentFaultHook(loss_scale=scale, skipping=lambda: overflows)
    feeds = [{**model.feed(), scale: value} for value in [1] * 10 + [2**15]]
    feeds += [{**model.feed(np.inf), scale: 4, overflows: True}, {**model.feed(2048), scale: 4}]
    run_steps(hook, model.apply(), feeds)
    assert [(event.step, event.tensor, event.value) for event in hook.events] == [
        (13, "items", 2048**2)
    ]


def test_a_loss_scale_in_a_variable_or_of_the_wrong_kind():
    scale = tf.get_variable("scale", initializer=8.0, trainable=False, use_resource=True)
    model, hook = FedGradients(loss_scale=scale), SilentFaultHook(loss_scale=scale)
    train = model.apply()
    with pytest.raises(ValueError, match="loss_scale must be one float32"):
        SilentFaultHook(loss_scale=model.weights).begin()
    with tf.Graph().as_default(), pytest.raises(ValueError, match="another graph"):
        SilentFaultHook(loss_scale=train.graph.as_graph_element(scale)).begin()
    run_steps(hook, train, [model.feed()] * 10 + [model.feed(2048)])
    assert [event.value for event in hook.events] == [2048**2]


def test_accumulated_gradients():
    model, hook = FedGradients(), SilentFaultHook()
    sparse = AccumulatingOptimizer(for_tables(tf.train.GradientDescentOptimizer(0.1)), 2)
    dense = AccumulatingOptimizer(tf.train.GradientDescentOptimizer(0.1), 2)
    train = model.apply(sparse, dense)
    run_steps(hook, train, [model.feed()] * 20 + [model.feed(1e4, 1e4), model.feed()])
    assert found(hook) == [(21, "items"), (22, "items"), (22, "weights")]


@pytest.mark.parametrize("control_flow", ["switch"], indirect=True)
def test_training_inside_a_loop(control_flow):
    weights, hook = tf.get_variable("weights", [2], use_resource=True), SilentFaultHook()
    factors = tf.constant([1.0] * 10 + [5000.0])

    def body(i):
        pair = (tf.fill([2], factors[i]), weights)
        with tf.control_dependencies(
            [tf.train.GradientDescentOptimizer(0.1).apply_gradients([pair])]
        ):
            return i + 1

    train = tf.while_loop(lambda i: i < 11, body, [0], parallel_iterations=1)
    run_steps(hook, train, [{}])
    assert found(hook) == [(1, "weights")]


def test_what_it_cannot_watch_it_says(control_flow, caplog):
    weights, hook = tf.get_variable("weights", [2, 2], use_resource=True), SilentFaultHook()
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    tf.cond(tf.placeholder(tf.bool, []), lambda: optimizer.minimize(weights @ weights), tf.no_op)
    hook.begin()
    is_hidden = control_flow == "function"
    assert hook.watched == ([] if is_hidden else ["weights"])
    assert ("cannot watch the gradients of weights" in caplog.text) == is_hidden


def test_a_graph_without_an_optimizer_gets_a_warning(caplog):
    SilentFaultHook().begin()
    assert "nothing to watch" in caplog.text

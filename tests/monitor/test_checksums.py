"""Verification of matrix products. Feeding a product's output stands in for faulty hardware."""

import contextlib

import numpy as np
import pytest

from mx_rec.compat import devices, tf
from mx_rec.monitor import SilentFaultHook
from mx_rec.util.initialize import init
from tests.monitor.support import Clock, flipped, hooked_session


@contextlib.contextmanager
def verifying_session(**arguments):
    """A session in which a strike has turned verification on, and its hook."""
    weight = tf.get_variable("weight", [])
    strike = tf.train.GradientDescentOptimizer(1).apply_gradients([(tf.constant(np.nan), weight)])
    hook = SilentFaultHook(checksums=True, strike_limit=1, clock=Clock(), **arguments)
    with hooked_session(hook) as session:
        session.run(strike)
        assert hook.is_verifying
        hook.events.clear()
        yield session, hook


def fed(values):
    return tf.placeholder_with_default(values, [None] * values.ndim)


@pytest.mark.parametrize(
    "batches, transposes",
    [
        (((), ()), (False, False)),
        (((), ()), (True, False)),
        (((2,), (2,)), (False, True)),
        (((3, 1), (2,)), (True, True)),
    ],
)
def test_a_corrupted_product_is_caught(batches, transposes):
    random = np.random.RandomState(0)
    a, b = (
        random.normal(size=(*n, *s)).astype(np.float32) for n, s in zip(batches, [(6, 9), (9, 4)])
    )
    stored = [
        m.swapaxes(-1, -2) if is_transposed else m for m, is_transposed in zip((a, b), transposes)
    ]
    product = tf.matmul(*map(fed, stored), *transposes, name="product")
    used = product + 0.5
    with verifying_session(checksum_tolerance=2**-22) as (session, hook):
        np.testing.assert_allclose(session.run(used), a @ b + 0.5, atol=1e-5)
        assert hook.events == []
        faults = [flipped(a @ b, index, bit) for index in (0, 13, -1) for bit in range(22, 32)]
        for corrupted in [*faults, np.full_like(a @ b, np.nan)]:
            session.run(used, {product: corrupted})
    assert [(event.kind, event.tensor) for event in hook.events] == [("checksum", "product")] * 31
    assert all(event.value > 1 for event in hook.events)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rounding_overflow_and_bad_inputs_are_no_events(dtype):
    a, b = tf.placeholder(dtype, [None, None]), tf.placeholder(dtype, [None, None])
    used, limits, random = -(a @ b), np.finfo(dtype), np.random.RandomState(0)
    long = 300 if dtype == np.float16 else 20_000
    cases = [
        (random.normal(size=(16, long)), random.normal(size=(long, 16))),
        (np.full((3, long), 0.1), np.full((long, 1), 0.3)),
        (random.lognormal(0, 2, (8, 50)), random.lognormal(0, 2, (50, 300))),
        (np.full((2, 5), limits.tiny**0.55), np.full((5, 7), limits.tiny**0.55)),
        (np.full((2, 5), limits.max / 2), np.ones((5, 2))),
        (np.full((2, 2), np.nan), np.full((2, 2), np.inf)),
        (np.zeros((0, 3)), np.zeros((3, 2))),
        (np.zeros((2, 0)), np.zeros((0, 2))),
    ]
    with verifying_session() as (session, hook):
        for left, right in cases:
            session.run(used, {a: left, b: right})
    assert hook.events == []


@pytest.mark.not_on_card("it chooses other backends")
@pytest.mark.parametrize(
    "tables_on, gpus, product_on, steps",
    [(None, 0, "", [2, 3]), ("CPU:0", 0, "", [3]), (None, 1, "", [3]), (None, 1, "/cpu:0", [2, 3])],
)
def test_an_accelerator_may_multiply_at_half_precision(
    tables_on, gpus, product_on, steps, monkeypatch
):
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus)
    init(backend="gpu" if tables_on else "cpu", device=tables_on)
    ones = np.ones((4, 4), np.float32)
    with tf.device(product_on):
        product = fed(ones) @ fed(ones)
    used = -product
    with verifying_session() as (session, hook):
        for error in (2**-10, 2**-8):
            session.run(used, {product: 4 * ones * (1 + error)})
    assert [event.step for event in hook.events] == steps


def test_the_tolerance_is_an_argument():
    ones = np.ones((4, 4), np.float32)
    product = fed(ones) @ fed(ones)
    used = -product
    with verifying_session(checksum_tolerance=0.1) as (session, hook):
        for factor in (1.09, 1.11):
            session.run(used, {product: 4 * ones * factor})
    assert [event.step for event in hook.events] == [3]


@pytest.mark.releases
def test_three_strikes_verify_the_backward_pass_for_a_while():
    clock, factor = Clock(), tf.placeholder_with_default(1.0, [])
    weights = tf.get_variable("weights", [4, 4], initializer=tf.ones_initializer())
    (gradient,) = tf.gradients(fed(np.ones((4, 4), np.float32)) @ weights, weights)
    train = tf.train.GradientDescentOptimizer(0).apply_gradients([(gradient * factor, weights)])
    hook, corrupted = SilentFaultHook(checksums=True, clock=clock), {gradient: np.eye(4)}
    with hooked_session(hook) as session:
        for clock.minutes in (0, 10, 20):
            session.run(train, corrupted)
            session.run(train, {factor: np.nan})
        for clock.minutes, feed in ((21, {}), (22, corrupted), (36, {}), (37, corrupted)):
            session.run(train, feed)
    caught = [(event.step, event.tensor) for event in hook.events if event.kind == "checksum"]
    assert caught == [(8, gradient.op.name)]


@pytest.mark.not_on_card("the plug-in refuses this loop's gradient, with no hook too")
def test_products_inside_control_flow_still_train(control_flow):
    weights = tf.get_variable(
        "weights", initializer=np.float32([[1, 2], [3, 4]]), use_resource=True
    )
    start, choice = fed(np.eye(2, dtype=np.float32)), tf.placeholder(tf.bool, [])
    _, cubed = tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x @ weights), [0, start])
    result = tf.cond(choice, lambda: cubed @ weights, lambda: cubed)
    fetches = [result, tf.gradients(result, weights)[0]]
    with tf.Session() as plain:
        plain.run(weights.initializer)
        expected = [plain.run(fetches, {choice: value}) for value in (True, False)]
    with verifying_session() as (session, hook):
        results = [session.run(fetches, {choice: value}) for value in (True, False)]
    np.testing.assert_array_equal(results, expected)
    assert hook.events == []

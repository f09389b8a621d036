"""What SilentFaultHook takes for an event, and what it does about one."""

import contextlib
import gc
import importlib
import os
import weakref
from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.monitor import SilentFaultError, SilentFaultHook
from mx_rec.optimizers import gradient_descent, lazy_adam
from tests.monitor.support import Clock, FedGradients, flipped, found, hooked_session
from tests.support import models
from tests.support.waiting import wait_until

RATINGS = Path(__file__).resolve().parents[3] / "shared/data/movietweetings/ratings.dat"


def reference_events(
    magnitudes, decay=0.99, warmup_samples=10, threshold=1e6, jump_threshold=1e6, outlier_ratio=100
):
    """The steps that are events, with the average as an explicit weighted mean."""
    kept, last, events = [], 0.0, []
    for step, value in enumerate(np.square(np.array(magnitudes, np.float64)), 1):
        if not np.isfinite(value):
            events.append(step)
        elif value:
            if len(kept) < warmup_samples:
                kept.append(value)
            else:
                average = np.average(kept[::-1], weights=decay ** np.arange(len(kept)))
                if value > threshold * average and abs(value - last) > jump_threshold * average:
                    events.append(step)
                elif value <= outlier_ratio * average:
                    kept.append(value)
            last = value
    return events


def guard_threads():
    threads = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It has ended.
            if Path(f"/proc/self/task/{thread}/comm").read_text() == "mx_rec_guard\n":
                threads.add(thread)
    return threads


def events_of(magnitudes, **arguments):
    model, hook = FedGradients(), SilentFaultHook(**arguments)
    train = model.apply()
    with hooked_session(hook) as session:
        for magnitude in magnitudes:
            session.run(train, model.feed(items=magnitude))
    return [event.step for event in hook.events]


@pytest.mark.parametrize(
    "magnitudes, expected",
    [
        ([1] * 10 + [1001], [11]),
        ([1] * 10 + [-1001], [11]),
        ([1] * 10 + [999], []),  # An average without its bias corrected would be a tenth.
        ([1] * 9 + [1e9], []),
        ([1] * 9 + [0] * 5 + [1e9], []),
        ([1] * 10 + [0] * 90 + [999, 1, 1001], [103]),
        ([1] * 10 + [999, 1001], []),  # No jump.
        ([1] * 10 + [11] * 50 + [1, 1001], [62]),  # Outliers stay out of the average.
        ([1] * 10 + [9] * 50 + [1, 1001], []),
        ([1e-9] + [1] * 20, []),
        ([1] * 10 + [3e38, 1e30], [11, 12]),
        ([np.nan, np.inf, -np.inf] + [1] * 10 + [1001], [1, 2, 3, 14]),
    ],
)
def test_what_is_an_event(magnitudes, expected):
    assert events_of(magnitudes) == reference_events(magnitudes) == expected


def test_every_figure_of_the_rule_is_an_argument():
    rule = {"decay": 0.7, "warmup_samples": 3, "outlier_ratio": 8}
    rule.update(threshold=30, jump_threshold=60)
    series = [1, 1, 1, 50, *np.random.RandomState(0).lognormal(0, 1.5, 300).astype(np.float32)]
    expected = reference_events(series, **rule)
    for name in rule:
        others = {key: value for key, value in rule.items() if key != name}
        assert reference_events(series, **others) != expected
    assert events_of(series, **rule) == expected


@pytest.mark.parametrize("name", ["items", "weights"])
def test_exponent_flips_past_the_threshold_are_all_caught(name):
    model, hook, random = FedGradients(), SilentFaultHook(), np.random.RandomState(1)
    train = model.apply(global_step=tf.train.get_or_create_global_step())
    gradients = list(random.normal(0, 0.01, (20, *model.SHAPE)).astype(np.float32))
    for index in range(40):
        for bit in range(23, 31):
            healthy = random.normal(0, 0.01, model.SHAPE).astype(np.float32)
            gradients += [healthy, flipped(healthy * 2.0 ** -(index % 20), index, bit)]
    with hooked_session(hook) as session:
        for gradient in gradients:
            session.run(train, model.feed(**{name: gradient}))
    magnitudes = [float(np.abs(gradient).max()) for gradient in gradients]
    expected = reference_events(magnitudes)
    assert len(expected) >= 40
    assert found(hook) == [(step, name) for step in expected]
    assert [event.value for event in hook.events] == [magnitudes[s - 1] ** 2 for s in expected]
    assert {(event.rank, event.kind) for event in hook.events} == {(0, "gradient")}


@pytest.mark.skipif(not RATINGS.exists(), reason="MovieTweetings is not beside the checkout")
def test_ten_thousand_healthy_steps_raise_no_event():
    ratings = np.array(
        [line.split("::")[:3] for line in RATINGS.read_text().splitlines()], np.int64
    )
    order = np.random.RandomState(0).randint(len(ratings), size=(10_000, 32))
    tf.set_random_seed(0)
    batch = tf.data.make_one_shot_iterator(
        tf.data.Dataset.from_tensor_slices(ratings[order])
    ).get_next()
    start = tf.random_normal_initializer(stddev=0.05, seed=0)
    tables = [create_table(tf.int64, 8, name, start, 2000, 20_000) for name in ("users", "movies")]
    rows = tf.concat([sparse_lookup(table, batch[:, i]) for i, table in enumerate(tables)], 1)
    hidden = tf.nn.relu(rows @ tf.get_variable("w1", [16, 16]) + tf.get_variable("b1", [16]))
    logits = (hidden @ tf.get_variable("w2", [16, 1]))[:, 0] + tf.get_variable("b2", [])
    loss = tf.losses.sigmoid_cross_entropy(tf.cast(batch[:, 2] >= 8, tf.float32), logits)
    train = [
        tf.train.AdamOptimizer().minimize(loss),
        lazy_adam.create_hash_optimizer().minimize(loss),
    ]
    hook = SilentFaultHook(sample_interval=1)
    with hooked_session(hook) as session:
        losses = [session.run([loss, train])[0] for _ in range(10_000)]
    assert sorted(hook.watched) == ["b1", "b2", "movies", "users", "w1", "w2"]
    assert hook.events == []
    assert np.mean(losses[-500:]) < 0.8 * np.mean(losses[:500])


@pytest.mark.parametrize(
    "minutes, strikes, verifying",
    [
        ([0, 1, 5], 1, []),
        ([0, 4, 8, 12], 2, []),
        ([0, 100, 480], 3, [480]),
        ([0, 100, 481, 500], 4, [500]),
        ([0, 10, 20, 34, 36, 199, 205], 6, [20, 34, 205]),
    ],
)
def test_strikes_turn_on_verification(minutes, strikes, verifying):
    model, clock = FedGradients(), Clock()
    train, hook, on = model.apply(), SilentFaultHook(checksums=True, clock=clock), []
    with hooked_session(hook) as session:
        for clock.minutes in minutes:
            session.run(train, model.feed(items=np.nan))
            on += [clock.minutes] if hook.is_verifying else []
        clock.minutes += 15
        session.run(train, model.feed())
    assert (hook.strikes, on, hook.is_verifying) == (strikes, verifying, False)


def test_a_flood_of_events_is_logged_briefly(caplog):
    assert len(events_of([np.nan] * 30, clock=Clock(), strike_limit=1)) == 30
    assert caplog.text.count("the gradient of 'items' has a squared magnitude of nan") == 10
    assert caplog.text.count("With checksums=True") == 1


def test_stop_raises_in_the_step_of_the_event():
    model, hook = FedGradients(), SilentFaultHook("stop")
    train = model.apply()
    with pytest.raises(SilentFaultError, match=r"'weights' .* inf in step 2 on rank 0"):
        with hooked_session(hook) as session:
            session.run(train, model.feed())
            session.run(train, model.feed(weights=np.inf))


@pytest.mark.parametrize("action", ["refuse_checkpoint", "stop"])
@pytest.mark.parametrize("is_guard_first", [True, False])
def test_no_checkpoint_of_suspect_state_is_written(action, is_guard_first, tmp_path):
    model = FedGradients()
    train = model.apply(global_step=tf.train.get_or_create_global_step())
    scaffold = tf.train.Scaffold()
    saving = tf.train.CheckpointSaverHook(str(tmp_path), save_steps=1, scaffold=scaffold)
    hooks = [SilentFaultHook(action), saving][:: 1 if is_guard_first else -1]
    with pytest.raises((tf.errors.FailedPreconditionError, SilentFaultError), match="'weights'"):
        with hooked_session(*hooks, scaffold=scaffold) as session:
            for weights in (1, 1, np.nan):
                session.run(train, model.feed(weights=weights))
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("-2")
    assert not list(tmp_path.glob("model.ckpt-3.*"))


def test_every_saver_is_refused_until_the_state_is_accepted(tmp_path):
    model, hook = FedGradients(), SilentFaultHook("refuse_checkpoint")
    train = model.apply()
    savers = [tf.train.Saver(), tf.train.Saver([model.weights])]
    hook.begin()
    savers += [tf.train.Saver(sharded=True)]
    with models.started_session() as session:
        session.run(train, model.feed(items=np.nan))
        for saver in savers:
            with pytest.raises(tf.errors.FailedPreconditionError, match=r"suspect state.*'items'"):
                saver.save(session, str(tmp_path / "model"))
        assert tf.train.latest_checkpoint(str(tmp_path)) is None
        hook.check(session)
        assert found(hook) == [(1, "items")]
        hook.clear()
        for i, saver in enumerate(savers):
            assert saver.save(session, str(tmp_path / f"model{i}"))


def test_logging_alone_holds_up_no_save_and_no_other_run(tmp_path):
    model, hook = FedGradients(), SilentFaultHook()
    train, saver = model.apply(), tf.train.Saver()
    with hooked_session(hook) as session:
        session.run(train, model.feed(items=np.nan))
        session.run(model.weights)  # With nothing fed.
        assert saver.save(session.raw_session(), str(tmp_path / "model"))
    assert found(hook) == [(1, "items")]


def test_a_second_session_on_the_graph_starts_clean(tmp_path):
    model, hook = FedGradients(), SilentFaultHook("refuse_checkpoint")
    train, saver = model.apply(), tf.train.Saver()
    with hooked_session(hook) as session:
        session.run(train, model.feed(items=np.nan))
    with tf.train.SingularMonitoredSession([hook]) as session:
        assert saver.save(session.raw_session(), str(tmp_path / "model"))
        session.run(train, model.feed(weights=np.nan))
    assert found(hook) == [(1, "items"), (2, "weights")]


def test_its_thread_ends_with_the_session_or_else_with_the_hook():
    model, hook = FedGradients(), SilentFaultHook("stop")
    train, others = model.apply(), guard_threads()
    with hooked_session(hook) as session:
        session.run(train, model.feed())
        assert len(guard_threads() - others) == 1
    # The kernel lists a thread for a moment after it is joined.
    wait_until(lambda: guard_threads() <= others)
    with pytest.raises(SilentFaultError), tf.train.SingularMonitoredSession([hook]) as session:
        session.run(train, model.feed(items=np.nan))
    assert len(guard_threads() - others) == 1
    del hook, session
    gc.collect()
    wait_until(lambda: guard_threads() <= others)


@pytest.mark.estimator
def test_under_estimator_it_keeps_the_last_good_checkpoint_and_no_graph(tmp_path):
    graphs = []

    def model_fn(features, mode):
        graphs.append(weakref.ref(tf.get_default_graph()))
        step = tf.train.get_global_step()
        loss = tf.reduce_sum(sparse_lookup(models.make_table(), features["ids"]) * features["by"])
        train = gradient_descent.create_hash_optimizer(0.1).minimize(loss, step)
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train)

    def train(factors):
        data = {"ids": np.zeros([len(factors), 2], np.int64), "by": np.float32(factors)}
        hooks = [GraphModifierHook(), hook]
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(data), hooks)

    estimator, hook = tf.estimator.Estimator(model_fn, str(tmp_path)), SilentFaultHook("stop")
    train([1, 1, 1])
    with pytest.raises(SilentFaultError):
        train([1, np.nan, 1])
    assert found(hook) == [(5, "items")]
    assert estimator.latest_checkpoint().endswith("-3")
    tf.summary.FileWriterCache.clear()
    gc.collect()
    assert graphs[0]() is None


@pytest.mark.parametrize("optimizer", ["adagrad", "lazy_adam", "ftrl", "gradient_descent"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_sparse_optimizer_can_skip_and_count_non_finite_updates(optimizer, bad):
    made = importlib.import_module(f"mx_rec.optimizers.{optimizer}").create_hash_optimizer(0.1)
    made.skip_non_finite = True
    model = FedGradients()
    train = model.apply(sparse=made)
    rows = sparse_lookup(model.table, tf.range(5, dtype=tf.int64), is_train=False)
    one_bad = np.ones(model.SHAPE)
    one_bad[4, 7] = bad
    with models.started_session() as session:
        session.run(train, model.feed())
        before = session.run(rows)
        session.run(train, model.feed(items=one_bad))
        np.testing.assert_array_equal(session.run(rows), before)
        session.run(train, model.feed())
        assert np.all(session.run(rows) < before)  # So the slots are unharmed too.
        assert model.table.stats()["skipped_updates"] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"action": "halt"},
        {"sample_interval": 0},
        {"loss_scale": 0},
        {"skipping": "no"},
        {"decay": 1},
        {"warmup_samples": 0},
        {"threshold": float("nan")},
        {"strike_limit": 1.5},
        {"checksum_minutes": -1},
        {"checksum_tolerance": -1},
        {"clock": 5},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        SilentFaultHook(**arguments)


def test_it_cannot_join_a_graph_that_has_run():
    model = FedGradients()
    train = model.apply()
    with models.started_session() as session:
        session.run(train, model.feed())
        with pytest.raises(RuntimeError, match="already run"):
            SilentFaultHook().begin()

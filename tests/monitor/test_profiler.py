"""The profiler compares wall times, so each stage is slowed by far more than the machine's noise."""

import json
import logging
import time
from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.asc.feature_spec import FeatureSpec
from mx_rec.core.asc.helper import get_asc_insert_func
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.monitor import ProfilerHook
from mx_rec.optimizers import ftrl, gradient_descent
from mx_rec.util.initialize import init
from tests.monitor.support import hooked_session, summaries
from tests.support import models

FEW_KEYS = np.arange(4, dtype=np.int64)


def next_of(dataset):
    return tf.data.make_one_shot_iterator(dataset).get_next()


def repeating(keys=FEW_KEYS):
    return tf.data.Dataset.from_tensors(keys).repeat()


def after_sleep(tensor, seconds=0.1):
    def sleep(value):
        time.sleep(seconds)
        return value

    return tf.reshape(tf.py_func(sleep, [tensor], tensor.dtype), tensor.shape)


def trained(keys, transform=lambda rows: rows):
    loss = models.loss_of(transform(sparse_lookup(models.make_table(), keys)))
    return gradient_descent.create_hash_optimizer(0.01).minimize(loss)


def only_fetched(table, keys, **arguments):
    """A small lookup, which shares its prepare and its fetch with a large one that nothing uses."""
    sparse_lookup(table, keys, is_grad=False, **arguments)
    return sparse_lookup(table, keys[:1], is_grad=False, **arguments)


def slow_read():
    return trained(next_of(repeating().map(after_sleep)))


def slow_cut():
    keys = next_of(repeating())
    noise = tf.fill([1_000_000], tf.cast(keys[1], tf.float64))
    for _ in range(3):
        noise = tf.digamma(noise + 2)
    return trained(keys + tf.cast(tf.reduce_max(noise) > 1e9, tf.int64))


def slow_prepare():
    keys, table = next_of(repeating(np.arange(500_000) % 7)), models.make_table()
    for _ in range(12):
        small = only_fetched(table, keys)
    return small


def slow_acquire():
    keys = np.random.RandomState(0).permutation(600_000)
    table = create_table(tf.int64, 1, "items", tf.zeros_initializer(), 600_000)
    specs = [FeatureSpec(name, "items", access_threshold=1) for name in ("many", "one")]
    prepared = tf.data.Dataset.from_tensors({"many": keys, "one": keys[:1]})
    batch = next_of(prepared.map(get_asc_insert_func(specs)).cache().repeat())
    return [sparse_lookup(table, spec, batch=batch, is_grad=False) for spec in specs][1]


def slow_swap():
    start = tf.truncated_normal_initializer(seed=0)
    table = create_table(tf.int64, 2048, "items", start, 1000, 100_000)
    return only_fetched(table, next_of(tf.data.Dataset.range(100_000).batch(1000)))


def slow_update():
    table = models.make_table(dim=512)
    loss = models.loss_of(sparse_lookup(table, next_of(repeating(np.arange(200)))))
    optimizer = ftrl.create_hash_optimizer(0.1, learning_rate_power=-0.3)
    pairs = optimizer.compute_gradients(loss)
    return [optimizer.apply_gradients(pairs) for _ in range(25)]


def slow_model():
    return trained(next_of(repeating()), lambda rows: rows * after_sleep(tf.constant(1.0)))


SLOWED = {
    "read": slow_read,
    "cut": slow_cut,
    "prepare": slow_prepare,
    "acquire": slow_acquire,
    "swap": slow_swap,
    "update": slow_update,
    "model": slow_model,
}


def profiled(step, runs=6, pause=0.0, **arguments):
    hook = ProfilerHook(skip_steps=2, **arguments)
    with hooked_session(hook) as session:
        for _ in range(runs):
            session.run(step)
            time.sleep(pause)
    return hook.profile()


@pytest.mark.parametrize("stage", SLOWED)
def test_it_names_the_stage_that_is_slowed(stage, caplog):
    caplog.set_level(logging.INFO, "mx_rec")
    init(backend="cpu", prefetch_batches=1)
    profile = profiled(SLOWED[stage]())
    assert profile.bottleneck == stage, str(profile)
    assert f"\nBottleneck: {stage}. " in caplog.text
    is_ahead = stage in ("read", "cut", "prepare")
    assert max(profile.in_step, key=profile.in_step.get) == ("wait" if is_ahead else stage)


def test_the_queue_is_empty_behind_a_slow_reader():
    profile = profiled(slow_read())
    assert profile.steps == 4 and profile.queue_depth < 1
    assert profile.ahead["read"] >= 0.05


def test_the_profile_is_the_mean_of_the_traced_steps():
    init(backend="cpu")
    profile = profiled(slow_model(), output_dir="out")
    events = json.loads(Path("out/trace.rank-0.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["cat"] == "step"]

    def mean_seconds(name):
        return sum(span["dur"] for span in spans if span["name"] == name) / 4e6

    stages = {span["name"] for span in spans} - {"step"}
    assert stages >= {"acquire", "swap", "update"}
    for stage in stages:
        assert profile.in_step[stage] == pytest.approx(mean_seconds(stage)), stage
    running = profile.step_seconds - profile.in_step["between"]
    assert running == pytest.approx(mean_seconds("step"))
    times = [profile.in_step["wait"], *map(mean_seconds, stages)]  # They may overlap.
    assert running - sum(times) - 1e-9 <= profile.in_step["model"] <= running - max(times) + 1e-9


def test_a_slow_loop_is_named_and_fills_the_queue():
    init(prefetch_batches=3)
    profile = profiled(trained(next_of(repeating())), pause=0.15)
    assert profile.bottleneck == "between"
    assert 2 <= profile.queue_depth <= 5


def test_prepare_is_in_the_step_for_fed_keys():
    model, hook = models.Model(), ProfilerHook(skip_steps=0)
    assert str(hook.profile()) == "No step has been profiled."
    with hooked_session(hook) as session:
        model.train(session, models.zipf_batches(70))
    profile = hook.profile()
    assert (profile.steps, profile.queue_depth, profile.ahead["prepare"]) == (70, None, 0)
    assert all(profile.in_step[stage] > 0 for stage in ("prepare", "acquire", "swap", "model"))


@pytest.mark.releases
@pytest.mark.cpu_backend
def test_the_trace_and_the_summaries(tmp_path):
    step = trained(next_of(repeating()))
    profiled(step, runs=12, every_n_steps=4, output_dir=tmp_path / "out", trace_steps=5)
    events = json.loads((tmp_path / "out/trace.rank-0.json").read_text())["traceEvents"]

    def named(name, phase):
        return [event for event in events if (event["name"], event["ph"]) == (name, phase)]

    steps = named("step", "X")
    assert len(steps) == len(named("queue", "C")) == len(named("wait", "e")) == 5
    for step in steps:
        inside = [e["name"] for e in events if 0 < e["ts"] - step["ts"] < step["dur"]]
        assert inside.index("wait") < inside.index("acquire") < inside.index("swap")
    figures = summaries(tmp_path / "out")
    assert list(figures["mx_rec_profile/in_step/swap_ms"]) == [6, 10, 12]
    assert "mx_rec_profile/queue_depth" in figures


def test_it_changes_no_batch_and_the_input_still_ends():
    def losses(*hooks):
        with tf.Graph().as_default():
            keys = next_of(tf.data.Dataset.from_tensor_slices(models.zipf_batches(15)))
            loss = models.loss_of(sparse_lookup(models.make_table(), keys % 50))
            step, found = gradient_descent.create_hash_optimizer(0.1).minimize(loss), []
            with hooked_session(*hooks) as session:
                while not session.should_stop():
                    found.append(session.run([loss, step])[0])
            return found

    expected = losses()
    assert losses(ProfilerHook(), ProfilerHook()) == expected and len(expected) == 15


@pytest.mark.releases
def test_the_iterator_can_still_be_saved(tmp_path):
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(20).batch(2))
    keys = iterator.get_next()
    step = trained(keys)
    saver = tf.train.Saver([tf.data.experimental.make_saveable_from_iterator(iterator)])
    with hooked_session(ProfilerHook()) as session:
        raw = session.raw_session()
        raw.run(iterator.initializer)
        session.run(step)
        path = saver.save(raw, str(tmp_path / "input"))
        session.run(step)
        saver.restore(raw, path)
        assert session.run([keys, step])[0].tolist() == [2, 3]


@pytest.mark.cpu_backend
def test_listed_after_the_rewrite_it_says_what_it_misses(caplog):
    step, hook = trained(next_of(repeating())), ProfilerHook(skip_steps=0)
    with tf.train.SingularMonitoredSession([GraphModifierHook(), hook]) as session:
        session.run(step)
    assert "List it before GraphModifierHook" in caplog.text
    assert hook.profile().in_step["swap"] > 0


def test_begun_after_one_rewrite_it_times_the_pipelines_of_the_next():
    table, hook = models.make_table(), ProfilerHook(skip_steps=0)
    sparse_lookup(table, next_of(repeating()), is_train=False)
    GraphModifierHook().begin()
    rows = sparse_lookup(table, next_of(repeating()), is_train=False)
    with tf.train.SingularMonitoredSession([hook, GraphModifierHook()]) as session:
        session.run(rows)
    assert hook.profile().in_step["wait"] > 0


@pytest.mark.parametrize("name", ["every_n_steps", "output_dir", "skip_steps", "trace_steps"])
def test_a_bad_argument_is_named(name):
    with pytest.raises((TypeError, ValueError), match=name):
        ProfilerHook(**{name: -1})


@pytest.mark.cpu_backend
def test_it_shows_the_wait_for_the_planner_and_the_late_steps():
    assert profiled(trained(next_of(repeating())), runs=3).planned_late is None
    with tf.Graph().as_default():
        init(device="CPU:0", swap="staged")
        table = models.make_table(tier="ddr")
        keys = next_of(tf.data.Dataset.from_tensor_slices(models.zipf_batches(8)))
        loss = models.loss_of(sparse_lookup(table, keys))
        step = gradient_descent.create_hash_optimizer(0.01).minimize(loss)
        hook = ProfilerHook(skip_steps=0)
        with hooked_session(hook) as session:
            for _ in range(8):
                session.run(step)
            late = table.stats()["planned_late"]
    profile = hook.profile()
    assert profile.in_step["planner"] > 0 and profile.ahead["plan"] > 0
    assert profile.planned_late == late / 8
    assert f"planner: {1e3 * profile.in_step['planner']:.2f} ms, with {late / 8:.0%} of" in str(
        profile
    )

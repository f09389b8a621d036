"""Every way to run a session, on the emulated card."""

import concurrent.futures
import gc
import threading
import weakref

import numpy as np
import pytest
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from mx_rec import emulator
from mx_rec.compat import tf
from tests.emulator.support import config, host, recorded, ref_variable, session, turn, via_host


def two_clusters():
    x = tf.placeholder(tf.float32, [None], name="x")
    return x, tf.square(via_host(tf.multiply(x, 2.0, name="first")), name="second")


def regression(features, use_resource):
    weights = tf.get_variable(
        "w", initializer=np.float32([[0.5], [-1.0]]), use_resource=use_resource
    )
    loss = tf.reduce_mean(tf.square(tf.matmul(features, weights) - 1.0))
    step = tf.train.get_or_create_global_step()
    return loss, tf.train.AdamOptimizer(0.1).minimize(loss, step)


def batches():
    data = np.random.RandomState(0).rand(12, 2).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices(data).map(lambda row: row * 2).batch(3)


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_monitored_session_trains_saves_and_resumes_as_on_the_host(use_resource, mixed):
    def losses(config, folder):
        found = []
        for _ in range(2):
            with tf.Graph().as_default():
                features = tf.data.make_one_shot_iterator(batches()).get_next()
                loss, train = regression(features, use_resource)
                with tf.train.MonitoredTrainingSession(checkpoint_dir=folder, config=config) as run:
                    while not run.should_stop():
                        found.append(run.run([loss, train])[0])
        return found

    with emulator.recording() as runs:
        on_card = losses(config(grappler=True, mix_compile_mode=mixed), "card")
    np.testing.assert_allclose(on_card, losses(None, "host"), rtol=1e-6)
    assert len(on_card) == 8
    assert sum(any("ApplyAdam" in op for op in run.card_ops.values()) for run in runs) == 8


@pytest.mark.releases
@pytest.mark.estimator
def test_an_estimator_trains_and_evaluates():
    def model(features, mode):
        loss, train = regression(features, False)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def result(folder, config):
        settings = tf.estimator.RunConfig(folder, session_config=config)
        return tf.estimator.Estimator(model, config=settings).train(batches).evaluate(batches)

    with emulator.recording() as runs:
        on_card = result("card", config(grappler=True))
    assert on_card == pytest.approx(result("host", None))
    assert sum("ApplyAdam" in run.card_ops.values() for run in runs) == 4


@pytest.mark.releases
def test_callables_run_on_the_card():
    x, y = two_clusters()
    counter = ref_variable(0)
    count = tf.assign_add(counter, 1)
    metadata, traced = tf.RunMetadata(), tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
    with session() as card, emulator.recording() as runs:
        card.make_callable(counter.initializer)()
        assert card.make_callable(count)() == 1
        assert card.make_callable({"count": count})() == {"count": 2}
        assert card.make_callable(count, accept_options=True)(traced, metadata) == 3
        assert card.make_callable(y, [x])([1.0]) == [4.0]
        options = CallableOptions(feed=["x"], fetch=[y.name, y.name], target=[count.op.name])
        assert card._make_callable_from_options(options)(np.float32([2])) == [[16.0], [16.0]]
        assert card.run(counter) == 4
    assert [run.launches for run in runs] == [1, 1, 1, 1, 2, 2, 1]
    assert count.op.name in [
        stats.node_name for stats in metadata.step_stats.dev_stats[0].node_stats
    ]


@pytest.mark.releases
def test_any_tensor_can_be_fed():
    x, y = two_clusters()
    left, right = tf.split(tf.constant([1.0, 2.0]), 2)
    variable, default = ref_variable(1.0), tf.placeholder_with_default(3.0, [])
    with session(grappler=True) as card:
        assert card.run(y, {"first:0": [3.0]}) == [9.0]
        assert card.run(y, {"on_host:0": [5.0], x: [0.0]}) == [25.0]
        assert card.run(left + right, {right: [7.0]}) == [8.0]
        assert card.run(variable * default, {variable: 4.0}) == 12.0
        assert card.run([default * 2, default], {default: 5.0}) == [10.0, 5.0]
        with pytest.raises(tf.errors.InvalidArgumentError, match="placeholder tensor 'x'"):
            card.run(y)


def test_host_state_is_shared_by_distinct_runs_of_a_growing_graph():
    numbers = tf.data.make_one_shot_iterator(tf.data.Dataset.range(3)).get_next()
    queue = tf.FIFOQueue(4, tf.int64)
    with host():
        noise = tf.random_uniform([], seed=1)
    with tf.Session() as stock:
        expected = [stock.run(noise) for _ in range(2)]
    with session(grappler=True) as card:
        assert [card.run(noise), card.run(noise * 1)] == expected
        assert card.run(numbers) == 0
        assert card.run(numbers * 10) == 10
        card.run(queue.enqueue(numbers * 100))
        assert card.run(queue.dequeue() + 1) == 201
        with pytest.raises(tf.errors.OutOfRangeError) as raised:
            card.run(numbers + 1)
    assert raised.value.op is numbers.op
    assert "mx_rec" not in raised.value.message


@pytest.mark.releases
def test_run_options_and_metadata_reach_the_run():
    x, y = two_clusters()
    waiting = tf.FIFOQueue(1, tf.float32).dequeue() + 1
    metadata = tf.RunMetadata()
    with session() as card:
        card.run(y, {x: [1.0]}, tf.RunOptions(output_partition_graphs=True), metadata)
        with pytest.raises(tf.errors.DeadlineExceededError):
            card.run(waiting, options=tf.RunOptions(timeout_in_ms=20))
    found = {node.name: node.attr["_npu_cluster"].s for node in metadata.partition_graphs[0].node}
    assert [found[name] for name in ("first", "on_host", "second")] == [b"GeOp_0", b"", b"GeOp_1"]


def test_threads_share_the_card():
    counter = ref_variable(0)
    counts = [tf.assign_add(counter, n, use_locking=True) for n in range(1, 5)]
    with session() as card, concurrent.futures.ThreadPoolExecutor(4) as pool:
        card.run(counter.initializer)
        list(pool.map(card.run, counts * 25))
        assert card.run(counter) == 250


@pytest.mark.releases
def test_closing_cancels_a_run_and_frees_the_card():
    started = threading.Event()
    with tf.control_dependencies([tf.py_func(started.set, [], [])]):
        waiting = tf.FIFOQueue(1, tf.float32).dequeue() + 1
    card = session()
    call = card.make_callable(waiting)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(card.run, waiting)
        assert started.wait(20)
        card.close()
        assert isinstance(running.exception(60), tf.errors.CancelledError)
    with pytest.raises(tf.errors.CancelledError):
        call()
    inner = weakref.ref(card._runner)
    del card, call, running
    gc.collect()
    assert inner() is None


def test_only_sessions_that_ask_for_a_card_get_one():
    x, y = two_clusters()
    sessions = [tf.Session(), session(use_off_line=False), session()]
    emulator.uninstall()
    sessions.append(session())
    counts = []
    for each in sessions:
        with each, emulator.recording() as runs:
            assert each.run(y, {x: [1.0]}) == [4.0]
        counts.append(len(runs))
    assert counts == [0, 0, 1, 0]


def test_what_is_not_emulated_is_refused():
    for name, value in [("iterations_per_loop", 0), ("job", b"ps"), ("variable_placement", b"x")]:
        with pytest.raises(ValueError, match=name):
            session(**{name: value})
    x, y = two_clusters()
    with session() as card, pytest.raises(tf.errors.UnimplementedError, match="partial_run"):
        card.partial_run_setup([y], [x])


@pytest.mark.releases
@pytest.mark.parametrize("mixed", [False, True])
def test_enable_data_pre_proc_moves_the_read_of_a_batch_to_the_card(mixed):
    dataset = tf.data.Dataset.range(2).map(lambda n: (n + 2, tf.as_string(n)))
    iterator = tf.data.make_initializable_iterator(dataset)
    number, text = iterator.get_next(name="read")
    fetches = [tf.square(number), tf.strings.to_number(text)]
    one_shot = tf.square(tf.data.make_one_shot_iterator(dataset).get_next(name="one_shot")[0])
    with session(enable_data_pre_proc=True, mix_compile_mode=mixed) as card:
        for _ in range(2):
            card.run(iterator.initializer)
            values, run = recorded(card, fetches)
            assert [values, card.run(fetches)] == [[4, 0], [9, 1]]
            assert "read" in run.card_ops and (run.launches, run.bytes_to_card) == (1, 0)
            with pytest.raises(tf.errors.OutOfRangeError):
                card.run(fetches)
        assert "one_shot" in recorded(card, one_shot)[1].host_ops


def test_launches_and_bytes_are_counted_and_printed(monkeypatch, capsys):
    monkeypatch.setenv("MXREC_EMULATE_REPORT", "1")
    emulator.uninstall()
    emulator.install()
    x, y = two_clusters()
    total = tf.reduce_sum(tf.cast(y, tf.float64), name="total")
    with session() as card:
        card.run(total, {x: np.ones(3)})
        _, run = recorded(card, total, {x: np.ones(5)})
    monkeypatch.undo()
    assert (run.launches, run.bytes_to_card, run.bytes_to_host) == (2, 40, 28)
    assert run.host_ops == {"x": "Placeholder", "on_host": "Neg"}
    assert [line for line in capsys.readouterr().err.splitlines() if "GeOp_1" not in line] == [
        "[mx_rec card] graph 1, for total:0",
        "[mx_rec card]   GeOp_0: Const, Mul",
        "[mx_rec card]   host: Placeholder, Neg",
        "[mx_rec card] run 1, graph 1: launches 2, bytes to the card 24, bytes to the host 20",
        "[mx_rec card] run 2, graph 1: launches 2, bytes to the card 40, bytes to the host 28",
    ]


def test_runs_on_two_threads_that_can_deadlock_each_other_are_refused():
    started, may_end = threading.Event(), threading.Event()

    def pause():
        started.set()
        may_end.wait(20)
        return np.float32(1)

    x = tf.py_func(pause, [], tf.float32)
    both = [turn("a", x), turn("b", x)]
    with session() as card, concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(card.run, both)
        assert started.wait(20)
        with pytest.raises(tf.errors.FailedPreconditionError, match="another thread can deadlock"):
            card.run(both)
        may_end.set()
        running.result()
        card.run(both)

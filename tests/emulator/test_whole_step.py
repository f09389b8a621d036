"""A whole step on the card: its loop, its dataset, and its turns."""

import concurrent.futures
import itertools
import queue
import threading

import numpy as np
import pytest

from mx_rec import emulator
from mx_rec.compat import devices, plugin, tf
from mx_rec.emulator import host_queue
from tests.emulator.support import host, recorded, ref_variable, session
from tests.runner.support import logged_warnings


def looping(iterations, **more):
    settings = {"mix_compile_mode": False, "enable_data_pre_proc": True, **more}
    return session(iterations_per_loop=iterations, **settings)


def on_card(function, dtypes=()):
    with devices.flagged(plugin.CARD_OP):
        return tf.py_func(function, [], dtypes)


@pytest.mark.releases
@pytest.mark.parametrize("grappler", [False, True])
def test_the_card_repeats_its_cluster_in_one_launch_and_host_ops_act_once(grappler):
    calls, counter = [], itertools.count(1)
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(1, 11))
    fed, total = tf.placeholder(tf.int64, []), ref_variable(np.int64(0))
    scale = tf.py_func(lambda: np.int64(next(counter)), [], tf.int64, name="scale")
    with tf.control_dependencies([tf.py_func(lambda: calls.append("before"), [], [])]):
        added = total.assign_add(iterator.get_next() * tf.reshape(scale, []) + fed)
    loop = tf.group(added, name="IterationOp")
    shown = tf.py_func(lambda value: calls.append(int(value)), [added], [])
    with looping(4, grappler=grappler) as card, logged_warnings() as warnings:
        card.run(total.initializer)
        card.run(iterator.initializer)
        _, run = recorded(card, [loop, shown], {fed: 100})
        assert (run.launches, run.iterations, run.bytes_to_card) == (1, 4, 16)
        assert card.run([loop, added], {fed: 0})[1] == 410 + 2 * (5 + 6 + 7 + 8)
        assert calls == ["before", 410, "before"]
        with pytest.raises(tf.errors.OutOfRangeError, match="End of sequence"):
            card.run([loop, shown], {fed: 0})
        assert card.run(total) == 462 + 3 * (9 + 10) and calls[3:] == ["before"]
    assert warnings and all("run once for all" in each for each in warnings)


def test_the_count_is_the_cards_variable_once_that_is_loaded():
    count = tf.Variable(np.int64(1), name="npu_runconfig/iterations_per_loop", use_resource=True)
    total = ref_variable(0)
    step = total.assign_add(1)
    loop = tf.group(step, name="IterationOp")
    with looping(5) as card:
        card.run(total.initializer)
        assert card.run([loop, step])[1] == 5
        card.run(count.initializer)
        assert [card.run([loop, step])[1], card.run(step)] == [7, 8]
    with looping(5, mix_compile_mode=True) as card:
        card.run(total.initializer)
        assert card.run([loop, step])[1] == 1


def test_each_iteration_draws_its_own_numbers():
    total, noise = ref_variable(0.0), tf.random_uniform([], seed=1)
    loop = tf.group(total.assign_add(noise), name="IterationOp")
    with tf.Session() as stock:
        expected = sum(stock.run(noise) for _ in range(3))
    with looping(3) as card:
        card.run(total.initializer)
        card.run(loop)
        assert card.run(total) == pytest.approx(expected)


def test_an_early_iteration_fails_with_its_own_error():
    total = ref_variable(0)
    loop = tf.group(tf.Assert(tf.not_equal(total.assign_add(1), 2), ["second"]), name="IterationOp")
    with looping(3) as card:
        card.run(total.initializer)
        with pytest.raises(tf.errors.InvalidArgumentError, match="second"):
            card.run(loop)
        card.run(loop)
        assert card.run(total) == 5


@pytest.mark.releases
@pytest.mark.parametrize("shape, depth", [([1], 128), ([None], 3)])
def test_a_pipeline_runs_ahead_from_its_initializer_on(shape, depth):
    made = queue.Queue()

    def noted(number):
        note = tf.py_func(lambda n: made.put(int(n)) or n.reshape(1), [number], tf.int64)
        note.set_shape(shape)
        return note

    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(999).map(noted))
    batch = iterator.get_next()
    with looping(1) as card:
        for _ in range(2):
            card.run(iterator.initializer)
            assert [made.get(timeout=60) for _ in range(depth)] == list(range(depth))
            assert card.run(batch * 1) == [0] and made.get(timeout=60) == depth
    assert made.empty()


def test_the_depth_goes_by_the_elements():
    def depth(*specs):
        return host_queue.depth([d.as_datatype_enum for d, _ in specs], [s for _, s in specs])

    assert depth((tf.int64, [2**20, 4]), (tf.float32, [2**23])) == 32
    assert depth((tf.int64, [2**30])) == 2
    assert depth((tf.int64, [2]), (tf.string, [2])) == 64


@pytest.mark.releases
def test_sparse_elements_and_fed_initializers_pass_through_the_queue():
    first = tf.placeholder(tf.int64, [])
    sparse = tf.data.Dataset.range(first, 9).map(lambda n: (n, tf.SparseTensor([[1]], [n], [3])))
    iterator = tf.data.make_initializable_iterator(sparse)
    number, _ = iterator.get_next()
    with looping(1) as card:
        card.run(iterator.initializer, {first: 7})
        assert [card.run(number), card.run(number)] == [7, 8]


def test_launches_of_one_session_take_turns():
    inside, may_end, events = threading.Event(), threading.Event(), []

    def first():
        inside.set()
        may_end.wait(60)
        events.append("first")

    slow, fast = on_card(first), on_card(lambda: events.append("second"))
    with host():
        on_host = tf.py_func(lambda: events.append("host"), [], [])
    with session() as card, session() as other, concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(card.run, slow)
        assert inside.wait(60)
        card.run(on_host)
        other.run(fast)
        with pytest.raises(tf.errors.DeadlineExceededError):
            card.run(fast, options=tf.RunOptions(timeout_in_ms=50))
        may_end.set()
        running.result()  # First, since TensorFlow's mutex is left open by a wait that is cancelled.
        card.run(fast)
    assert events == ["host", "second", "first", "second"]


def test_a_seed_delays_independent_reads_and_changes_no_value(monkeypatch):
    iterators = [tf.data.make_initializable_iterator(tf.data.Dataset.range(20)) for _ in "ab"]
    total = tf.add_n([iterator.get_next() for iterator in iterators])

    def pauses(seed):
        slept = []
        monkeypatch.setattr("mx_rec.emulator.delays.time.sleep", slept.append)
        monkeypatch.setenv("MXREC_EMULATE_DELAYS", seed)
        emulator.uninstall()
        emulator.install()
        with looping(1) as card:
            card.run([iterator.initializer for iterator in iterators])
            assert [card.run(total) for _ in range(20)] == list(range(0, 40, 2))
        return sorted(slept)

    assert len(set(pauses("1"))) > 10 and pauses("1") == pauses("1") != pauses("2")
    with pytest.raises(ValueError, match="MXREC_EMULATE_DELAYS"):
        pauses("soon")
    monkeypatch.undo()

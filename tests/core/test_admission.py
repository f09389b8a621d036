"""Thresholds in both of their meanings, shared counts, and the order of a step's lookups."""

import numpy as np
import pytest

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.core.asc.helper import FeatureSpec, get_asc_insert_func
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers import gradient_descent
from mx_rec.saver.freeze import freeze
from mx_rec.util.initialize import init
from mx_rec.util.ops import import_host_pipeline_ops
from tests.serving.support import export, make_checkpoint, serve
from tests.support.models import (
    TIERS,
    ids_placeholder,
    initialized_session,
    make_table,
    started_session,
)


@pytest.fixture
def rec_sdk(monkeypatch):
    monkeypatch.setenv(mode.REC_SDK_VARIABLE, "1")


def ones_table(name="items", **arguments):
    return make_table(name, 1, emb_initializer=tf.ones_initializer(), **arguments)


def counted(table, ids, threshold, **rule):
    rule["access_threshold"] = threshold
    return sparse_lookup(table, ids, access_and_evict_config=rule)


def descend(*rows):
    """Each occurrence of a key lowers its row by 1/64."""
    loss = sum(map(tf.reduce_sum, rows))
    return gradient_descent.create_hash_optimizer(1 / 64).minimize(loss)


def steps_of(rows):
    """How many occurrences each row was trained on, or None for a key that shows no row."""
    return [round(64 * (1 - value)) if value else None for value in np.ravel(rows).tolist()]


class Counted:
    def __init__(self, threshold, **arguments):
        self.table, self.ids = ones_table(**arguments), ids_placeholder()
        self.rows = counted(self.table, self.ids, threshold)
        self.read_rows = sparse_lookup(self.table, self.ids, is_train=False)
        self.train_op, self.value = descend(self.rows), tf.placeholder(tf.int32)
        self.change = import_host_pipeline_ops().set_threshold(self.value, emb_name="items")
        self.saver, self.session = tf.train.Saver(), started_session()

    def step(self, *keys):
        return steps_of(self.session.run([self.rows, self.train_op], {self.ids: keys})[0])

    def read(self, *keys):
        return steps_of(self.session.run(self.read_rows, {self.ids: keys}))

    def set(self, threshold):
        self.session.run(self.change, {self.value: threshold})


@pytest.mark.parametrize("tier", TIERS)
def test_a_raised_threshold_hides_keys_until_they_catch_up(tier, rec_sdk):
    model = Counted(1, tier=tier)
    model.step(1, 2, 2, 2, 2)
    for first in range(100, 400, 30):
        model.step(*range(first, first + 30))
    model.set(3)
    assert model.read(1, 2) == model.step(1, 2) == [None, 4]
    assert model.step(1) == [1]
    assert model.read(100) == [None]
    model.set(1)
    assert model.read(1, 100) == [2, 1]


@pytest.mark.parametrize("incremental_saves", [0, 3])
def test_a_checkpoint_keeps_the_threshold_for_training_and_serving(incremental_saves, rec_sdk):
    init(incremental_saves=incremental_saves)
    model = Counted(1)
    model.step(1, 2, 2, 2, *range(100, 120))
    model.saver.save(model.session, "./model", 0)
    model.set(3)
    model.set(0)
    path = model.saver.save(model.session, "./model", 1)
    export(model.session, {"ids": model.ids}, {"rows": model.read_rows}, "trained")
    with tf.Graph().as_default():
        resumed = Counted(1, tier="ddr")
        resumed.saver.restore(resumed.session, path)
        assert resumed.step(1, 1, 1, 2, 3) == [None, None, None, 3, None]
        resumed.set(1)
        assert resumed.read(1, 3) == [1, None]
    with tf.Graph().as_default():
        ids = ids_placeholder()
        rows = sparse_lookup(ones_table(), ids, is_train=False)
        with initialized_session() as session:
            tf.train.Saver().restore(session, path)
            assert steps_of(session.run(rows, {ids: [1, 2]})) == [None, 3]
            export(session, {"ids": ids}, {"rows": rows}, "evaluated")
    for name in ("trained", "evaluated"):
        freeze(name, "frozen", overwrite=True)
        assert steps_of(serve("frozen", {"ids": np.int64([1, 2])})["rows"]) == [None, 3]


def test_rows_that_come_with_no_counts_are_not_hidden(rec_sdk):
    model = Counted(5)
    path = make_checkpoint("imported/model", items=(np.int64([1]), np.ones([1, 1], np.float32)))
    model.saver.restore(model.session, path)
    assert model.step(1, 2) == [0, None]
    assert model.read(1) == [1]


def test_zero_stops_the_counting_and_keeps_the_threshold(rec_sdk):
    model = Counted(2)
    model.step(1, 1, 2)
    model.set(0)
    assert model.step(1, 2, 3, 3) == [2, None, None, None]
    model.set(1)
    assert model.step(2, 3) == [0, None]


def test_outside_the_mode_keys_stay_visible_and_a_restore_undoes_a_change(caplog):
    mode._warn_once.cache_clear()
    model = Counted(1)
    model.step(1)
    model.set(60)
    assert model.step(1, 2) == [1, None]
    model.saver.restore(model.session, model.saver.save(model.session, "./model"))
    assert model.step(3) == [0]
    assert caplog.text.count("set_threshold(0)") == 1


def test_an_eviction_threshold_of_zero_is_off_in_the_mode(rec_sdk):
    rows = counted(ones_table(), [1], 1, eviction_threshold=0)
    step = descend(rows)
    with started_session() as session:  # It would need a timestamp.
        assert steps_of(session.run([rows, step])[0]) == [0]


def test_a_threshold_with_no_name_is_for_every_table_that_counts():
    tables, keys = [ones_table(name) for name in "abc"], tf.constant([1], tf.int64)
    rows = [counted(tables[0], keys, 9)]
    change = import_host_pipeline_ops().set_threshold(1, emb_name="")
    step = descend(*rows, counted(tables[1], keys, 9), sparse_lookup(tables[2], keys))
    with started_session() as session:
        session.run(change)
        session.run(step)
    assert [table.size() for table in tables] == [1, 1, 1]


@pytest.mark.parametrize("by_hand", [False, True])
def test_each_lookup_counts_by_its_own_coefficient(by_hand):
    data = tf.data.Dataset.from_tensors({"a": [1, 1, 1, 2, -1], "b": [[2], [3], [4], [4]]})
    specs = [
        FeatureSpec(name, "items", access_threshold=4, faae_coefficient=coefficient)
        for name, coefficient in (("a", 1), ("b", 3))
    ]
    data = data.map(get_asc_insert_func(specs)) if by_hand else data
    table, iterator = ones_table(), tf.data.make_initializable_iterator(data)
    batch = iterator.get_next()
    rows = [sparse_lookup(table, spec, batch=batch) for spec in specs]
    step = descend(*rows)
    modify_graph_and_start_emb_cache()
    with initialized_session() as session:
        session.run(iterator.initializer)
        found = [steps_of(each) for each in session.run([rows, step])[0]]
    assert found == [[None, None, None, 0, None], [0, None, 0, 0]]


@pytest.mark.parametrize("incremental_saves", [0, 3])
def test_combined_counts_add_up_over_tables_and_follow_a_restore(incremental_saves, monkeypatch):
    monkeypatch.setenv("USE_COMBINE_FAAE", "true")
    init(incremental_saves=incremental_saves)
    ids = ids_placeholder(), ids_placeholder()
    rows = [counted(ones_table("a"), ids[0], 4), counted(ones_table("b"), ids[1], 5)]
    step, saver = descend(*rows), tf.train.Saver()
    with started_session() as session, initialized_session() as other:

        def run(a, b, session=session):
            found = session.run([rows, step], dict(zip(ids, (a, b))))[0]
            return [steps_of(each) for each in found]

        assert run([7], [7]) == [[None], [None]]
        saver.save(session, "./model", 0)
        assert run([8], [7]) == [[None], [None]]
        path = saver.save(session, "./model", 1)
        assert run([7], [7], other) == [[None], [None]]
        assert run([7, 8], [7, 8]) == [[0, None], [0, None]]
        saver.restore(session, path)
        assert run([8], [7]) == [[None], [None]]
        assert run([7, 8], [9]) == [[0, None], [None]]


def test_lookups_with_different_inputs_run_in_the_order_that_they_were_built():
    table, ids = ones_table(), [ids_placeholder() for _ in range(3)]
    slow = ids[0] + tf.cast(tf.reduce_min(tf.random.uniform([200_000])), tf.int64)
    rows = [counted(table, slow, 2), sparse_lookup(table, ids[1], is_train=False)]
    rows.append(counted(table, ids[2], 2))
    step = descend(rows[0] * rows[1], rows[2])
    with started_session() as session:
        for key in range(0, 20, 2):
            feeds = dict(zip(ids, ([key, key + 1, key + 1], [key + 1], [key])))
            found = [steps_of(each) for each in session.run([rows, step], feeds)[0]]
            assert found == [[None, 0, 0], [0], [0]]
        if table.backend.name != "ascend":
            assert steps_of(session.run(rows[2], {ids[2]: [50, 50]})) == [0, 0]


def test_a_lookup_that_waits_for_its_turn_ends_with_the_input_of_the_one_before():
    table = ones_table()
    first, second = (
        tf.data.make_one_shot_iterator(tf.data.Dataset.range(n).batch(1)).get_next() for n in (1, 9)
    )
    step = descend(counted(table, first, 1), counted(table, second, 1))
    with started_session() as session:
        session.run(step)
        for _ in range(3):
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(step)

"""`assign`, `remove`, `export` and `top_k` in graph mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.importing import LAYOUTS
from mx_rec.util.initialize import init
from mx_rec.util.ops import import_host_pipeline_ops
from tests.serving.support import by_key, contents, make_checkpoint, rows_for
from tests.support import search
from tests.support.models import (
    TIERS,
    Model,
    ids_placeholder,
    initialized_session,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable
from tests.support.search import assert_same

QUERIES = rows_for(range(6), seed=5).reshape(2, 3, 4)


class Live:
    """A table's operations, fed through placeholders."""

    def __init__(self, table):
        self.keys, self.rows = tf.placeholder(table.key_dtype), tf.placeholder(tf.float32)
        self.k = tf.placeholder(tf.int32)
        self.assigned = table.assign(self.keys, self.rows)
        self.removed = table.remove(self.keys)
        self.exported, self.best = table.export(), table.top_k(self.rows, self.k)

    def assign(self, session, keys, rows):
        session.run(self.assigned, {self.keys: keys, self.rows: rows})

    def remove(self, session, keys):
        return session.run(self.removed, {self.keys: keys})

    def top_k(self, session, queries, k):
        return session.run(self.best, {self.rows: queries, self.k: k})


def follow_a_reference(session, model, live, share=lambda keys: keys, barrier=lambda: None):
    """Steps, assignments and removals in turn. Rows that agree later show that the slots do."""
    reference, random = ReferenceTable(model.table), np.random.RandomState(0)
    for turn, batches in enumerate(zipf_batches(24).reshape(4, 6, 8, 4)):
        for keys in batches:
            model.train(session, [share(keys)])
            reference.train(keys)
        chosen = np.union1d(batches[-1, :2], random.randint(0, 400, 20))
        rows = rows_for(chosen, seed=turn)
        live.assign(session, chosen, rows)
        reference.rows.update(zip(chosen.tolist(), rows.astype(np.float64)))
        gone = [*batches[-1, -2:].ravel().tolist(), *random.randint(-1, 400, 20).tolist()]
        assert live.remove(session, gone) == len(set(gone) & set(reference.rows))
        for key in gone:
            reference.rows.pop(key, None), reference.slots.pop(key, None)
        model.train(session, [share(batches[0])])
        reference.train(batches[0])

        keys, rows = session.run(live.exported)
        assert keys.tolist() == sorted(reference.rows)
        assert_allclose(rows, reference.read(keys), atol=1e-5)
        assert_array_equal(rows, model.read(session, keys))
        for k in (7, 500):
            assert_same(live.top_k(session, QUERIES, k), search.top_k(keys, rows, QUERIES, k))
        barrier()


@pytest.mark.card
@pytest.mark.gpu_path
@pytest.mark.parametrize("tier", ["cache", "ddr", pytest.param("ssd", marks=pytest.mark.smoke)])
def test_operations_between_steps_follow_a_reference(tier):
    table = make_table(tier=tier)
    early = Live(table) if tier != "ddr" else None  # Before the table has slots, or a lookup.
    model = Model(table)
    start_asc_pipeline()
    live = early or Live(table)
    with initialized_session() as session:
        follow_a_reference(session, model, live)
    stats = table.stats()
    assert stats["assigned"] > 80 and stats["removed"] > 20 and stats[f"{tier}_keys"] > 0


@pytest.mark.card
@pytest.mark.gpu_path
@pytest.mark.releases
def test_a_step_may_train_on_what_it_finds_and_then_remove_it():
    users, items = make_table("users"), make_table(tier="ddr")
    data = tf.data.Dataset.from_tensor_slices(np.array([[3], [4]], np.int64))
    user = sparse_lookup(users, tf.data.make_one_shot_iterator(data).get_next())
    scores, hardest = items.top_k(user, 2)
    assert hardest.shape.as_list() == [1, 2] and tf.gradients(scores, user) == [None]
    step = OPTIMIZERS["sgd"][0]().minimize(loss_of(sparse_lookup(items, hardest) + user))
    with tf.control_dependencies([step]):
        removed = items.remove(hardest)
    keys, rows = np.arange(50), rows_for(range(50))
    filled, (left, _) = items.assign(keys, rows), items.export()
    modify_graph_and_start_emb_cache()
    with initialized_session() as session:
        session.run(filled)
        for _ in range(2):
            query, found, count = session.run([user, hardest, removed])
            assert_array_equal(found, search.top_k(keys, rows[keys], query, 2)[1])
            keys = np.setdiff1d(keys, found)
            assert count == 2 and session.run(left).tolist() == keys.tolist()


@pytest.mark.card
def test_changes_drop_the_gradients_accumulated_for_their_keys():
    table = make_table(dim=1, tier="ddr", emb_initializer=tf.zeros_initializer())
    ids, live = ids_placeholder(), Live(table)
    sgd = AccumulatingOptimizer(OPTIMIZERS["sgd"][0](), 2)
    step = sgd.minimize(-10 * tf.reduce_sum(sparse_lookup(table, ids)), var_list=[table.variable])
    with started_session() as session:
        session.run(step, {ids: [1, 2, 3]})
        live.assign(session, [1], [[5]])
        live.remove(session, [2])
        session.run(step, {ids: [3, 4, 5]})  # These take the rows that were freed.
        keys, rows = session.run(live.exported)
    assert keys.tolist() == [1, 3, 4, 5]
    assert_allclose(rows[:, 0], [5, 2, 1, 1], rtol=1e-6)


def test_a_removed_key_must_earn_its_row_again_and_an_assigned_one_need_not():
    model = Model(access_and_evict_config={"access_threshold": 2})
    live = Live(model.table)
    with started_session() as session:
        model.train(session, [[1, 1, 2]])
        assert live.remove(session, [1, 2]) == 1 and model.table.stats()["counted_keys"] == 0
        live.assign(session, [3], np.zeros([1, 4]))
        model.train(session, [[1, 2, 3]])
        keys, rows = session.run(live.exported)
    assert keys.tolist() == [3] and rows.all()


def test_keys_that_a_raised_threshold_hides_are_left_out_until_assigned(monkeypatch):
    monkeypatch.setenv(mode.REC_SDK_VARIABLE, "1")
    model = Model(access_and_evict_config={"access_threshold": 1})
    live, raised = Live(model.table), import_host_pipeline_ops().set_threshold(2)
    with started_session() as session:
        model.train(session, [[1, 1, 2, 3]])
        session.run(raised)
        assert live.top_k(session, np.zeros(4), 3)[1].tolist() == [1, -1, -1]
        live.assign(session, [3, 4], np.ones([2, 4]))
        assert session.run(live.exported)[0].tolist() == [1, 3, 4]


@pytest.mark.card
@pytest.mark.parametrize("increments", [0, 3])
def test_changes_reach_checkpoints_and_exports_of_changes(increments):
    init(incremental_saves=increments)
    model = Model(make_table(tier="ssd"), access_and_evict_config={"access_threshold": 1})
    live, saver, prefixes = Live(model.table), tf.train.Saver(), []

    def save():
        prefixes.append(saver.save(session, "./model", len(prefixes), write_meta_graph=False))
        assert contents(prefixes[-1], "items") == by_key(*session.run(live.exported))
        return open_checkpoint(prefixes[-1])

    with started_session() as session:
        model.train(session, np.arange(200).reshape(-1, 20))
        first = save()
        live.assign(session, [0, 150, 199], np.ones([3, 4]))
        second = save()
        live.remove(session, [1, 151, 198, 0, 999])
        live.assign(session, [0, 500], np.full([2, 4], 2))
        third = save()
    assert sum(len(part.keys) for part in third.table("items").history()) == 198
    assert first.table("items").rows_id != second.table("items").rows_id
    slots = [contents(prefix, "items", "Adagrad_accumulator") for prefix in prefixes]
    assert slots[0] == slots[1] and slots[2][0] == slots[2][500] != slots[0][0]
    export_tables(third, "changes", LAYOUTS["numpy"], since=first)
    assert sorted(np.load("changes/items/keys.npy")) == [0, 150, 199, 500]
    assert sorted(np.load("changes/items/evicted-keys.npy")) == [1, 151, 198]


def test_a_table_that_is_not_trained_is_searched_in_its_files_or_made_writable():
    keys, rows = np.arange(100) * -(10**12), rows_for(range(100))
    prefix = make_checkpoint("model/saved", items=(keys, rows))
    table = make_table(tier="ddr")
    with tf.Session() as session:
        tf.train.Saver().restore(session, prefix)
        assert_same(session.run(table.top_k(QUERIES, 5)), search.top_k(keys, rows, QUERIES, 5))
        assert_same(session.run(table.export()), [keys[::-1], rows[::-1]])
        with pytest.raises(tf.errors.FailedPreconditionError, match="before the session first"):
            session.run(table.remove([0]))
    with tf.Graph().as_default(), tf.Session() as session:
        removed = make_table(tier="ddr").remove({0, 1})
        tf.train.Saver().restore(session, prefix)
        assert session.run(removed) == 1


def test_ties_nan_strings_and_nothing():
    table, words = make_table(dim=1), make_table("words", 1, key_dtype=tf.string)
    live, texts = Live(table), Live(words)
    with initialized_session() as session:
        assert_same(session.run(live.exported), [np.zeros(0), np.zeros([0, 1])])
        assert_same(live.top_k(session, [1], 2), [[-np.inf] * 2, [-1, -1]])
        live.assign(session, [], [])
        rows = [[1], [1], [np.nan], [-np.inf], [np.inf], [9], [9], [-1]]
        live.assign(session, [2**63 - 1, -(2**63), 3, 4, 5, -1, -1, 6], rows)
        scores, keys = live.top_k(session, [1], 7)
        assert keys.tolist() == [5, -(2**63), 2**63 - 1, 6, 3, 4, -1]
        assert_array_equal(scores, [np.inf, 1, 1, -1, np.nan, -np.inf, -np.inf])
        assert live.top_k(session, np.zeros([0, 1]), 3)[1].shape == (0, 3)
        assert live.top_k(session, [[1]], 0)[1].shape == (1, 0)

        texts.assign(session, [["a", "é"], ["", "c"]], [[[1], [2]], [[3], [4]]])
        assert texts.remove(session, ["c", "d"]) == 1
        rows = session.run(sparse_lookup(words, ["a", "é", "c"], is_train=False))
        assert rows.ravel().tolist() == [1, 2, 0]


@pytest.mark.parametrize("limit", [{"host_vocabulary_size": 40}, {"max_ram_bytes": 1_500_000}])
def test_bad_arguments_and_a_full_table_change_nothing(limit):
    table = make_table(**{**TIERS["ddr"], "host_vocabulary_size": 10**6, **limit})
    live, ones = Live(table), np.ones([40_000, 4])
    with initialized_session() as session:
        live.assign(session, [1, 2], ones[:2])
        for keys, rows, message in [
            ([1, 7, 1], 2 * ones[:3], "several rows for key 1"),
            (
                [[1, 2]],
                2 * ones[:2, None],
                r"keys of shape \[1, 2\] with rows of shape \[2, 1, 4\]",
            ),
            (range(len(ones)), 2 * ones, "is full|max_ram_bytes"),
        ]:
            with pytest.raises(tf.errors.OpError, match=message):
                live.assign(session, keys, rows)
        assert_same(session.run(live.exported), [[1, 2], ones[:2]])
        for queries, k, message in [(ones[:4, :2], 1, r"shape \[4, 2\]"), (ones[0], -1, "is -1")]:
            with pytest.raises(tf.errors.InvalidArgumentError, match=message):
                live.top_k(session, queries, k)


def test_a_table_that_evicts_when_full_makes_room_for_what_fits():
    live = Live(make_table(dim=1, device_vocabulary_size=10, when_full="evict"))
    with initialized_session() as session:
        live.assign(session, range(8), np.ones([8, 1]))
        live.assign(session, range(6, 15), np.ones([9, 1]))
        with pytest.raises(tf.errors.ResourceExhaustedError, match="needs 11 keys at once"):
            live.assign(session, range(20, 31), np.ones([11, 1]))
        assert session.run(live.exported)[0][1:].tolist() == list(range(6, 15))


def test_mistakes_that_show_while_building_are_refused_then():
    table = make_table()
    for error, message, call in [
        (ValueError, "one row", lambda: table.assign([1, 2], np.ones([2, 3]))),
        (TypeError, "rows to assign", lambda: table.assign([1], [["a"] * 4])),
        (TypeError, "key_dtype int64", lambda: table.remove(["a"])),
        (TypeError, "dense tensor", lambda: table.remove(tf.ragged.constant([[1], []]))),
        (ValueError, "has dim 4", lambda: table.top_k(np.ones([4, 1]), 1)),
        (ValueError, "has dim 4", lambda: table.top_k(1.0, 1)),
        (ValueError, "k of top_k", lambda: table.top_k(np.ones(4), -1)),
        (TypeError, "k of top_k", lambda: table.top_k(np.ones(4), tf.constant(1.0))),
    ]:
        with pytest.raises(error, match=message):
            call()
    with tf.Session() as session, pytest.raises(tf.errors.OpError, match="not initialized"):
        session.run(table.export())
    with tf.Graph().as_default(), pytest.raises(ValueError, match="another graph"):
        table.export()


@pytest.mark.gpu_path
def test_control_flow_is_served_on_the_cpu_and_refused_elsewhere(control_flow, accelerator):
    model, is_wanted = Model(), tf.placeholder(tf.bool, [])
    count = tf.cond(is_wanted, lambda: model.table.remove([1]), lambda: tf.constant(9, tf.int64))
    if accelerator:
        with pytest.raises(RuntimeError, match="Build it outside"):
            start_asc_pipeline()
        return
    with started_session() as session:
        model.train(session, [[1, 2]])
        assert [session.run(count, {is_wanted: each}) for each in (False, True, True)] == [9, 1, 0]

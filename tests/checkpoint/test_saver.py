"""Saving and restoring through the user's own Saver."""

import os
import shutil
from time import sleep

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import graphs, tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.checkpoint import TableWriter, open_checkpoint, write_checkpoint
from mx_rec.v1.saving import restoring
from tests.checkpoint.helpers import KEYS, Job, Reader, contents, files_of
from tests.support.models import Model, loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS

BATCHES = zipf_batches()


@pytest.mark.gpu_path
@pytest.mark.card
@pytest.mark.parametrize(
    ("optimizer", "saved_tier", "restored_tier", "saver"),
    [
        ("adagrad", "cache", "ddr", {}),
        ("adam", "ddr", "ssd", {"sharded": True}),
        ("ftrl", "ssd", "cache", {"reshape": True}),
    ],
)
def test_a_restored_run_continues_with_the_same_bits(optimizer, saved_tier, restored_tier, saver):
    first = Job(optimizer, tier=saved_tier, saver=saver).train(BATCHES[:15])
    prefix = first.save()
    other_seed = tf.random_normal_initializer(seed=2)
    second = Job(optimizer, tier=restored_tier, saver=saver, emb_initializer=other_seed)
    second.train(BATCHES[-3:]).restore(prefix)
    assert second.table.size() == len(np.unique(BATCHES[:15]))
    assert_array_equal(second.train(BATCHES[15:]).rows(), first.train(BATCHES[15:]).rows())
    assert contents(second.save("second")) == contents(first.save("first"))


@pytest.mark.releases
@pytest.mark.parametrize("listed", [False, True])
def test_a_saver_may_come_before_the_optimizer_and_a_restore_needs_no_initializer(listed):
    table = make_table(tier="ddr")
    saver = tf.train.Saver(tf.global_variables() if listed else None)
    model = Model(table, "adam")
    with started_session() as session:
        model.train(session, BATCHES[:10])
        saver.save(session, "./model")
        expected = model.train(session, BATCHES[10:])
    with tf.Session() as session:
        saver.restore(session, "./model")
        assert not len(session.run(tf.report_uninitialized_variables()))
        assert model.train(session, BATCHES[10:]) == expected


@pytest.mark.releases
@pytest.mark.parametrize("arguments", [{"name": "save/"}, {"write_version": tf.train.SaverDef.V1}])
def test_a_second_saver_in_the_same_scope_or_the_old_format_works(arguments):
    job = Job().train(BATCHES[:5])
    with job.graph.as_default():
        job.saver = tf.train.Saver(**arguments)
    before = job.rows()
    prefixes = [job.save("./other", step) for step in (1, 2)]
    assert_array_equal(job.train(BATCHES[5:]).restore(prefixes[0]).rows(), before)


@pytest.mark.releases
def test_an_object_based_checkpoint_is_refused():
    table = make_table()
    with started_session().as_default(), pytest.raises(TypeError, match="cannot save"):
        tf.train.Checkpoint(table=table.variable).save("./objects")


@pytest.mark.card
def test_another_optimizer_keeps_the_rows_starts_fresh_slots_and_warns(capfd):
    first = Job("adagrad").train(BATCHES)
    second = Job("adam").train(BATCHES[:2]).restore(first.save())
    warning = capfd.readouterr().err
    assert "'items'" in warning and "LazyAdam_momentum" in warning and "Adagrad_accum" in warning
    before = first.rows()
    assert_array_equal(second.rows(), before)
    key = BATCHES[0, 0, 0]
    expected = OPTIMIZERS["adam"][1](before[key], before[key] - 1, {}, 1)
    np.testing.assert_allclose(second.train([[key]]).rows()[key], expected, rtol=1e-5)


def two_tables(names, **saver_arguments):
    """Gives the tables' rows, a function that trains them, the Saver and the session."""
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        ids = tf.placeholder(tf.int64, None)
        tables = [make_table(name) for name in names]
        loss = tf.add_n([loss_of(sparse_lookup(table, ids)) for table in tables])
        variables = [table.variable for table in tables]
        train_op = OPTIMIZERS["adam"][0]().minimize(loss, step, variables)
        reads = {t.table_name: sparse_lookup(t, tf.constant(KEYS), is_train=False) for t in tables}
        start_asc_pipeline()
        saver, session = tf.train.Saver(**saver_arguments), started_session()

    def train(batches):
        for keys in batches:
            session.run(train_op, {ids: keys})
        return session.run({**reads, "step": step})

    return train, saver, session


def test_a_dropped_table_is_skipped_and_the_others_keep_the_step_count():
    train, saver, session = two_tables(["a", "b"])
    train(BATCHES[:10])
    saver.save(session, "./model")
    train_b, saver_b, session_b = two_tables(["b"])
    saver_b.restore(session_b, "./model")
    assert_array_equal(train_b(BATCHES[10:])["b"], train(BATCHES[10:])["b"])


def test_an_added_table_is_an_error_that_points_to_warm_start():
    _, saver, session = two_tables(["a"])
    saver.save(session, "./model")
    _, saver, session = two_tables(["a", "b"])
    with pytest.raises(tf.errors.DataLossError, match=r"no rows of table 'b'.*warm start"):
        saver.restore(session, "./model")


def test_a_fallback_serves_a_new_table_and_never_one_whose_files_are_lost():
    source = Job().train(BATCHES)
    saved = open_checkpoint(source.save("source")).table("items")
    # Enough tensors for the index to have several blocks.
    dense = {f"{letter}/{i}/{'x' * 30_000}": 0 for letter in "az" for i in range(10)}
    write_checkpoint("dense", [], dense)
    model = Model()
    saver = tf.train.Saver()
    restoring.if_missing(model.table, saved.prefix, saved.manifest)
    with started_session() as session:
        saver.restore(session, "dense")
        assert_array_equal(model.read(session), source.rows())
        with TableWriter("both", "items", 4) as writer:
            writer.add([7], [[1, 2, 3, 4]])
            write_checkpoint("both", [writer.close()], dense)
        saver.restore(session, "both")
        assert model.read(session, [7]).tolist() == [[1, 2, 3, 4]] and model.table.size() == 1
        shutil.rmtree("both.sparse")
        with pytest.raises(tf.errors.DataLossError, match="is missing from checkpoint"):
            saver.restore(session, "both")


def flip_a_byte(path):
    with open(path, "r+b") as file:
        file.seek(os.path.getsize(path) // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_damaged_or_missing_file_is_named_and_nothing_changes(sharded):
    train, saver, session = two_tables(["a", "b"], sharded=sharded)
    for damage in (
        flip_a_byte,
        lambda path: os.truncate(path, 100),
        os.remove,
        lambda path: shutil.rmtree(os.path.dirname(path)),
    ):
        train(BATCHES[:2])
        saver.save(session, "./model", write_meta_graph=False)
        before = train(BATCHES[2:4])
        (path,) = files_of("model", "b")
        damage(path)
        with pytest.raises(tf.errors.DataLossError) as error:
            saver.restore(session, "./model")
        assert (path if os.path.exists("model.sparse") else "model.sparse/") in error.value.message
        np.testing.assert_equal(train([]), before)


@pytest.mark.releases
def test_a_missing_dense_variable_leaves_the_table_as_it_was():
    prefix = Reader().save()
    job = Job().train(BATCHES)
    before = job.rows()
    with pytest.raises(tf.errors.NotFoundError, match="global_step"):
        job.restore(prefix)
    assert_array_equal(job.rows(), before)


def test_another_dim_or_too_little_room_is_refused():
    prefix = Job().train(BATCHES).save()
    for arguments, message in [
        ({"dim": 5}, r"'items' has dim 5.*has dim 4"),
        ({"device_vocabulary_size": 40}, rf"capacity of 40.*has {len(np.unique(BATCHES))} keys"),
    ]:
        job = Job(**arguments).train(BATCHES[:1])
        before = job.rows()
        with pytest.raises(tf.errors.OpError, match=message):
            job.restore(prefix)
        assert_array_equal(job.rows(), before)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_save_makes_its_directory_however_late_the_table_is(sharded):
    model = Model()
    tf.Variable(3.0, name="dense")
    saver = tf.train.Saver(sharded=sharded)
    delay = tf.numpy_function(lambda: sleep(0.2), [], [])
    graphs.add_control_input(model.table.checkpoint.synced, delay)
    with started_session() as session:
        model.train(session, BATCHES[:1])
        prefix = saver.save(session, "./not/there/model", write_meta_graph=False)
    assert tf.train.load_variable(prefix, "dense") == 3
    assert open_checkpoint(prefix).table("items").size == np.unique(BATCHES[0]).size


@pytest.mark.releases
def test_a_saver_may_wait_for_another_save(graph):
    model, dense = Model(), tf.Variable(3.0, name="dense")
    start_asc_pipeline()
    first = tf.train.Saver([dense], filename="./first").saver_def.save_tensor_name
    with tf.control_dependencies([graph.get_tensor_by_name(first)]):
        second = tf.train.Saver(sharded=True)
    with started_session() as session:
        model.train(session, BATCHES[:1])
        second.save(session, "./second", write_meta_graph=False)
    assert tf.train.load_variable("./first", "dense") == 3
    assert open_checkpoint("second").table("items").size == np.unique(BATCHES[0]).size


@pytest.mark.parametrize("sharded", [False, True])
def test_a_table_that_is_not_saved_comes_back_empty(sharded, capfd):
    job = Job("adam", is_save=False, saver={"sharded": sharded})
    expected = job.train(BATCHES).rows()
    prefix = job.save()
    assert not os.path.exists(prefix + ".sparse") and not open_checkpoint(prefix).tables
    assert job.restore(prefix).table.size() == 0
    assert_array_equal(job.train(BATCHES).rows(), expected)

    assert Job().train(BATCHES[:1]).restore(prefix).table.size() == 0
    assert "'items' starts empty" in capfd.readouterr().err

    _, saver, session = two_tables(["other"])
    assert job.restore(saver.save(session, "./without")).table.size() == 0


def test_counts_and_stamps_survive_every_tier_and_a_restore():
    history = {"access_threshold": 3, "eviction_threshold": 10}
    job, counts, stamps = Job(history=history, tier="ssd"), {}, {}
    for time, keys in enumerate(BATCHES, 100):
        job.train([keys], time)
        for key in keys.ravel().tolist():
            counts[key], stamps[key] = counts.get(key, 0) + 1, time
    for tier in ("ddr", "cache", "ssd"):
        prefix = job.save(tier)
        records, saved = contents(prefix)
        assert saved == {key: (counts[key], stamps[key]) for key in counts}
        assert set(records) == {key for key in counts if counts[key] >= 3}
        job = Job(history=history, tier=tier).restore(prefix)
    assert job.session.run(job.evict) == sum(stamps[key] <= 129 - 10 for key in records) > 0

"""Checkpoints of 16-bit rows and row-wise slots, and restores from one layout into another."""

import os

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.embedding import dense_variables
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.importing import LAYOUTS
from mx_rec.saver.warm_start import Source, WarmStartHook
from mx_rec.util.initialize import init
from mx_rec.v1.saving import restoring
from tests.checkpoint.helpers import KEYS, Job, Reader, contents, files_of
from tests.serving.support import make_checkpoint, rows_for
from tests.support.models import Model, make_table, started_session, zipf_batches
from tests.support.rounding import nearest

BATCHES = zipf_batches(12)
SUM = "RowwiseAdagrad_accumulator"


def job(dtype, optimizer="rowwise_adagrad", **arguments):
    return Job(optimizer, dim=5, value_dtype=tf.as_dtype(dtype), **arguments)


def reader(dtype):
    """Its cache is too small for the rows, so they stay in their files."""
    return Reader(dim=5, value_dtype=tf.as_dtype(dtype), device_vocabulary_size=1)


def saved(prefix):
    return open_checkpoint(prefix).table("items")


def sums(prefix):
    return saved(prefix).index().lookup(KEYS)[0].slots[SUM]


def test_a_resumed_run_has_the_same_bits_from_small_files():
    init(incremental_saves=3)
    first = job("bfloat16", tier="ssd").train(BATCHES[:6])
    table = saved(first.save("a/model", 1))
    assert (table.value_dtype, table.row_wise_slots, table.version) == ("bfloat16", (SUM,), 4)
    assert 0 < os.path.getsize(*table.files) - table.size * (8 + 12 + 4) < 100
    prefix = first.train(BATCHES[6:8]).save("a/model", 2)
    assert len(files_of(prefix)) == 2
    whole = first.train(BATCHES[8:]).save("a/model", 3)
    resumed = job("bfloat16").restore(prefix).train(BATCHES[8:]).save("b/model")
    assert contents(resumed) == contents(whole)


def test_a_chain_restores_into_every_precision_and_training_goes_on(capfd):
    init(incremental_saves=3)
    dtypes = ("float32", "bfloat16", "float16")
    jobs, readers = ({dtype: make(dtype) for dtype in dtypes} for make in (job, reader))
    for old in dtypes:
        jobs[old].train(BATCHES[:8]).save(f"{old}/model", 1)
        prefix = jobs[old].train(BATCHES[8:9]).save(f"{old}/model", 2)
        rows = jobs[old].rows()
        for new in (dtype for dtype in dtypes if dtype != old):
            capfd.readouterr()
            wanted = rows if new == "float32" else nearest(rows, new)
            for other in (jobs[new], readers[new]):
                np.testing.assert_array_equal(other.restore(prefix).rows(), wanted)
                again = saved(other.save("again/model"))
                assert (again.value_dtype, again.increments) == (new, 0)
                assert (again.rows_id == saved(prefix).rows_id) == (new == "float32")
                np.testing.assert_array_equal(again.index().lookup(KEYS)[0].rows, other.rows())
            assert ("rounded to nearest" in capfd.readouterr().err) == (new != "float32")
            np.testing.assert_array_equal(
                sums(jobs[new].save(f"{old}-{new}/model", 1)), sums(prefix)
            )
            later = jobs[new].train(BATCHES[9:10]).save(f"{old}-{new}/model", 2)
            assert saved(later).increments > 0
            np.testing.assert_array_equal(readers[new].restore(later).rows(), jobs[new].rows())


def test_a_value_too_large_for_float16_is_refused_and_nothing_changes():
    rows = rows_for(KEYS, 5)
    rows[7, 0], rows[9, 1] = np.inf, 65519
    step = {"global_step": np.int64(3)}
    fitting = make_checkpoint("fits/model", step, items=(KEYS, rows))
    too_large = make_checkpoint(
        "large/model", step, items=(KEYS, np.where(rows == 65519, 65520, rows))
    )
    for one in (job("float16"), reader("float16")):
        one.restore(fitting)
        with pytest.raises(
            Exception, match=r"Key 9 of table 'items' in .*large/model.* 65520.*float16"
        ):
            one.restore(too_large)
        np.testing.assert_array_equal(one.rows(), nearest(rows, "float16"))


def test_a_slot_of_the_same_name_and_another_shape_starts_afresh(capfd):
    rows = rows_for(KEYS, 5)
    prefix = make_checkpoint(
        "full/model", {"global_step": np.int64(3)}, items=(KEYS, rows, {SUM: rows})
    )
    one = job("float32").restore(prefix)
    assert (
        f"afresh: {SUM} (row-wise). These saved slots are left out: {SUM}."
        in capfd.readouterr().err
    )
    np.testing.assert_array_equal(one.rows(), rows)
    assert sums(one.save()).shape == (300, 1) and len(np.unique(sums("model"))) == 1


def test_rec_sdks_layout_and_a_warm_start_fill_a_16_bit_table():
    source = job("float32").train(BATCHES)
    prefix, wanted = source.save("run/model"), nearest(source.rows(), "bfloat16")
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.train.get_or_create_global_step().initializer)
        tf.train.Saver().save(session, "theirs/model")
    export_tables(
        open_checkpoint(prefix), "theirs/sparse-model", LAYOUTS["rec-sdk"], with_state=True
    )
    np.testing.assert_array_equal(reader("bfloat16").restore("theirs/model").rows(), wanted)
    for start in (prefix, "theirs/model"):
        with tf.Graph().as_default():
            model = Model(make_table(dim=5, value_dtype=tf.bfloat16), "rowwise_adagrad")
            WarmStartHook(Source(start, with_slots=True)).begin()
            saver, session = tf.train.Saver(), started_session()
            np.testing.assert_array_equal(model.read(session), wanted)
            np.testing.assert_array_equal(sums(saver.save(session, "warm/model")), sums(prefix))


@pytest.mark.parametrize("width", [1, 5])
def test_a_dense_variable_and_its_slot_restore_into_small_records(width):
    rows, slot = rows_for(KEYS, 5), rows_for(KEYS, width, seed=1)
    prefix = make_checkpoint("dense/model", {"w": rows, "w/sum": slot})
    model = Model(make_table(dim=5, value_dtype=tf.float16), "rowwise_adagrad")
    whole = dense_variables.Rows(300, 0, 300)
    entry = dense_variables.manifest("items", 5, whole, "w", {SUM: "w/sum"}, row_wise=[SUM])
    restoring.or_from_variable(model.table, entry)
    saver, session = tf.train.Saver([model.table.variable]), started_session()
    saver.restore(session, prefix)
    np.testing.assert_array_equal(model.read(session), nearest(rows, "float16"))
    found = sums(saver.save(session, "table/model"))
    assert (found == slot).all() if width == 1 else len(np.unique(found)) == 1

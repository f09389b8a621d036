"""Savers, Estimators and warm starts on ram:// and S3."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mx_rec
from mx_rec import files
from mx_rec.compat import tf
from mx_rec.saver.checkpoint import CheckpointError, TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.warm_start import WarmStartHook
from mx_rec.util.initialize import init
from tests.checkpoint import rec_sdk_files
from tests.checkpoint.helpers import KEYS, Job, Reader, contents, files_of
from tests.checkpoint.test_frameworks import Start, input_of, model_fn, served_rows
from tests.checkpoint.test_rec_sdk import rows_of
from tests.support.models import Model, loss_of, zipf_batches

BATCHES = zipf_batches()


def names(directory, pattern="*"):
    return sorted(path.name for path in directory.glob(pattern))


@pytest.mark.releases
def test_increments_and_max_to_keep_hold_and_a_run_resumes_with_the_same_bits(root):
    init(incremental_saves=2)
    job = Job("adam", saver={"max_to_keep": 1}, tier="ddr").train(BATCHES)
    prefixes = []
    for step in (1, 10, 11):  # One name starts the others.
        prefixes.append(job.train(BATCHES[step : step + 1]).save(root / "model", step))
        assert open_checkpoint(root).table("items").increments == len(prefixes) - 1
    assert names(root, "*.sparse") == ["model-10.sparse", "model-11.sparse"]
    assert names(root / "model-11.sparse") == sorted(f.split("/")[-1] for f in files_of(root))

    resumed = Job("adam", tier="ssd").restore(tf.train.latest_checkpoint(str(root)))
    served = Reader(tier="ddr").restore(prefixes[-1])
    files.copy(root, files.path_of("copied"))
    files.remove_tree(root)
    assert_array_equal(served.rows(), job.rows())
    assert contents("copied") == contents(job.save("local/model"))
    assert_array_equal(resumed.train(BATCHES).rows(), job.train(BATCHES).rows())


@pytest.mark.skipif(tf.VERSION.startswith("1."), reason="its client cannot copy inside the store")
def test_an_increment_sends_only_its_changes(store, bucket):
    init(incremental_saves=1)
    job = Job().train(BATCHES)
    job.save(bucket / "model", 1)
    store.take_log()
    prefix = job.train(BATCHES[:1]).save(bucket / "model", 2)
    sent = sum(size for request, size in store.take_log() if ".rows" in request)
    base, increment = open_checkpoint(prefix).table("items").files.values()
    assert sent == increment < base / 5


def test_a_chain_ends_between_file_systems_and_at_twenty_increments(ram):
    init(incremental_saves=1000)
    job = Job(saver={"max_to_keep": 1}).train(BATCHES)
    job.save("local/model")
    saved = (job.train([[step]]).save(ram / "model", step) for step in range(22))
    assert [open_checkpoint(one).table("items").increments for one in saved] == [*range(21), 0]


def test_saving_over_a_prefix_leaves_only_the_new_files(ram):
    job = Job("rowwise_adagrad", value_dtype=tf.bfloat16)
    for part in (BATCHES[:5], BATCHES[5:]):
        prefix = job.train(part).save(ram / "model")
    assert len(names(ram / "model.sparse")) == 1
    for widened in (Job(), Reader(tier="ddr")):
        assert_array_equal(widened.restore(prefix).rows(), job.rows())
    with pytest.raises(tf.errors.InvalidArgumentError, match="names no checkpoint inside"):
        job.save(ram)


@pytest.mark.releases
def test_a_file_of_several_blocks_streams_and_its_damage_is_found(root):
    keys = np.arange(9000)
    rows = np.random.RandomState(0).rand(len(keys), 256).astype(np.float32)
    with TableWriter(root / "model", "items", 256) as writer:
        writer.add(keys, rows)
        table = write_checkpoint(root / "model", [writer.close()]).table("items")
    assert_array_equal(np.concatenate([chunk.rows for chunk in table.chunks()]), rows)
    assert_array_equal(table.index().lookup(keys[::-1])[0].rows, rows[::-1])

    (path,) = map(files.path_of, table.files)
    files.copy(path, root / "copy")
    data = bytearray((root / "copy").read_bytes())
    assert data == path.read_bytes()
    data[5 * 2**20] ^= 1
    for damaged, message in ((data, "checksum is wrong"), (data[:99], "cut short")):
        with files.atomic_write(path) as file:
            file.write(damaged)
        with pytest.raises(CheckpointError, match=f"{path.name}.*{message}"):
            table.verify()
    path.unlink()
    with pytest.raises(CheckpointError, match=f"{path.name}' is missing"):
        table.verify()


@pytest.mark.releases
@pytest.mark.estimator
def test_an_estimator_resumes_evaluates_exports_and_warm_starts_another(bucket, capfd):
    expected = Job("adam").train(BATCHES).rows()
    estimator = tf.estimator.Estimator(model_fn, str(bucket / "model"))
    for part in (BATCHES[:13], BATCHES[13:]):
        estimator.train(input_of(part), hooks=[Start()])
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn(
        {"ids": tf.placeholder(tf.int64, [None])}
    )
    export = estimator.export_saved_model(str(bucket / "exports"), receiver).decode()
    assert_array_equal(served_rows(export), expected)
    loss = estimator.evaluate(input_of(KEYS[None]))["loss"]
    assert loss == pytest.approx(((expected - 1) ** 2).sum() / 2, rel=1e-5)

    started = tf.estimator.Estimator(model_fn, "started", warm_start_from=estimator.model_dir)
    started.train(input_of(np.array([[1000]])), hooks=[Start()])
    assert_array_equal(
        open_checkpoint("started").table("items").index().lookup(KEYS)[0].rows, expected
    )
    assert "mx_rec WARNING" not in capfd.readouterr().err


def test_the_warm_start_hook(ram):
    job = Job().train(BATCHES)
    job.save(ram / "model")
    model = Model()
    with tf.train.MonitoredSession(hooks=[WarmStartHook(str(ram)), Start()]) as session:
        assert_array_equal(model.read(session), job.rows())


def test_rec_sdks_checkpoint_is_restored(ram):
    records = rec_sdk_files.write_series("work/run", ssd="work")[30]
    files.copy(files.path_of("work"), ram)
    files.remove_tree(files.path_of("work"))
    for model in (Job("adam", tier="ddr"), Reader(tier="ddr")):
        assert_array_equal(model.restore(ram / "run/model.ckpt-30").rows(), rows_of(records))


@pytest.mark.estimator
def test_a_converted_estimator_goes_on_from_its_remote_checkpoint(ram):
    def dense_model_fn(features, mode):
        matrix = tf.get_variable("items", [300, 4], initializer=tf.zeros_initializer())
        loss = loss_of(tf.nn.embedding_lookup(matrix, features["ids"]))
        step = tf.train.GradientDescentOptimizer(0.5).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    config = tf.estimator.RunConfig(save_summary_steps=0, log_step_count_steps=None)
    estimator = tf.estimator.Estimator(dense_model_fn, str(ram), config)
    estimator.train(input_of(np.array([[7]])))
    mx_rec.convert(estimator, min_rows=1).train(input_of(np.array([[7]])))
    rows = open_checkpoint(ram / "converted").table("items").index().lookup([7])[0].rows
    assert rows.tolist() == [[0.75] * 4]

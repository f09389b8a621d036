"""Increments, and the life of checkpoint folders."""

import glob
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.checkpoint import TableWriter, open_checkpoint
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job, Reader, contents, files_of
from tests.support import forks
from tests.support.models import loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS

BATCHES = zipf_batches(60)
ROOT = Path(__file__).parents[2]


def increments(prefix):
    return open_checkpoint(prefix).table("items").increments


@pytest.mark.parametrize("tier", ["ddr", "ssd"])
def test_a_base_and_its_increments_equal_a_full_save(tier):
    history = {"access_threshold": 2, "eviction_threshold": 30}
    full = Job("adam", history)
    init(incremental_saves=3)
    chained = Job("adam", history, {"max_to_keep": 1}, tier=tier)
    lengths, evicted = [], 0
    for time, keys in enumerate(BATCHES):
        for job in (full, chained):
            evicted += job.train([keys], time).session.run(job.evict)
        if time >= 40 and time % 2:
            prefix = chained.save("chained", time)
            assert contents(prefix) == contents(full.save("full"))
            lengths.append(increments(prefix))
        if time == 51:
            chained = Job("adam", history, {"max_to_keep": 1}).restore(prefix)
    assert evicted > 0 and lengths == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert_array_equal(Reader(tier="ddr").restore(prefix).rows(), full.rows())


def test_an_increment_after_one_percent_changes_is_under_three_percent():
    init(incremental_saves=1)
    job, keys = Job(device_vocabulary_size=20_000), np.arange(20_000)
    job.train([keys]).save(step=0)
    base, increment = map(os.path.getsize, files_of(job.train([keys[::100]]).save(step=1)))
    assert increment < 0.03 * base
    assert os.path.samefile(files_of("model-0")[0], files_of("model-1")[0])


def test_chains_survive_other_savers_failed_saves_deletions_and_going_back():
    full = Job().train(BATCHES[:40])
    init(incremental_saves=10)
    job = Job().train(BATCHES[:40])
    with job.graph.as_default():
        other = tf.train.Saver()
    steps = iter(BATCHES[40:])

    def check(saver, prefix, expected_increments):
        keys = next(steps)
        saver.save(job.train([keys]).session, prefix, write_meta_graph=False)
        assert contents(prefix) == contents(full.train([keys]).save("full/model"))
        assert increments(prefix) == expected_increments

    check(job.saver, "a/1", 0)
    check(other, "b/2", 1)
    os.makedirs("a/3.index/in the way")
    with pytest.raises(tf.errors.OpError):
        check(job.saver, "a/3", None)
    full.train([BATCHES[42]])
    check(job.saver, "a/4", 3)
    check(job.saver, "a/4", 4)
    job.restore("b/2"), full.restore("b/2")
    check(job.saver, "a/5", 2)
    shutil.rmtree("a")
    check(other, "b/6", 0)


def test_a_directory_can_be_moved_or_copied():
    init(incremental_saves=5)
    job = Job().train(BATCHES[:30])
    job.save("first/model", 1)
    job.train(BATCHES[30:32]).save("first/model", 2)
    os.mkdir("copy of it é")
    for path in glob.glob("first/model-2*"):
        target = os.path.join("copy of it é", os.path.basename(path).replace("model-2", "best"))
        (shutil.copytree if os.path.isdir(path) else shutil.copy)(path, target)
    os.rename("first", "moved")
    for path in ("moved", "copy of it é"):
        assert_array_equal(Job().restore(open_checkpoint(path).prefix).rows(), job.rows())


def test_orphans_are_collected_and_nothing_else_is():
    job = Job(saver={"max_to_keep": 2}).train(BATCHES[:5])
    os.makedirs("notes.sparse")
    Path("notes.sparse/mine.txt").write_text("kept")
    Job().save("elsewhere/model")
    os.symlink("elsewhere/model.sparse", "link.sparse")
    with TableWriter("unfinished", "items", 4):
        for step in range(6):
            job.save(step=step)
        kept = ["link", "model-3", "model-4", "model-5", "notes", "unfinished"]
        assert sorted(glob.glob("*.sparse")) == [f"{name}.sparse" for name in kept]
    job.save(step=5)
    kept = ["link", "model-4", "model-5", "notes"]
    assert sorted(glob.glob("*.sparse")) == [f"{name}.sparse" for name in kept]
    assert [len(os.listdir(f"{name}.sparse")) for name in kept] == [1] * 4


def test_rec_sdk_programs_find_each_checkpoint_by_a_folder_that_goes_with_it():
    theirs = Path("sparse-model-1/items/key/slice.data")
    theirs.parent.mkdir(parents=True)
    theirs.write_text("kept")
    Path("sparse-model-2").write_text("kept")
    os.mkdir("sparse-features")
    job = Job(saver={"max_to_keep": 1}).train(BATCHES[:1])
    for step in range(6):
        job.save(step=step)
    kept = ["features", "model-1", "model-2", "model-4", "model-5"]
    assert sorted(glob.glob("sparse-*")) == [f"sparse-{name}" for name in kept]
    assert theirs.read_text() == Path("sparse-model-2").read_text() == "kept"
    job.save("export/variables/variables")
    assert not glob.glob("export/variables/sparse-*")


def test_a_save_cut_short_leaves_the_checkpoint_that_was_at_its_prefix():
    job = Job().train(BATCHES[:5])
    before = contents(job.save())
    job.train(BATCHES[5:])
    (commit,) = [op for op in job.graph.get_operations() if op.type == "MxRecCommitShards"]
    job.session.run(commit, {job.saver.saver_def.filename_tensor_name: "model"})
    assert len(os.listdir("model.sparse")) == 2
    assert contents("model") == before
    assert contents(job.save()) != before and len(os.listdir("model.sparse")) == 1


def test_evaluation_reads_in_place_outlives_the_files_and_saves_again():
    job = Job("adam").train(BATCHES)
    reader = Reader(tier="ddr").restore(job.save("old/model"))
    shutil.rmtree("old")
    assert reader.table.size() == job.table.size() and "ddr_keys" not in reader.table.stats()
    assert_array_equal(reader.rows(), job.rows())
    assert_array_equal(Reader().restore(reader.save()).rows(), job.rows())


@pytest.mark.card
def test_a_save_holds_one_step_while_the_input_is_prefetched():
    dataset = tf.data.Dataset.from_tensor_slices(BATCHES).prefetch(20)
    table = make_table(tier="ddr")
    loss = loss_of(sparse_lookup(table, tf.data.make_one_shot_iterator(dataset).get_next()))
    train_op = OPTIMIZERS["adam"][0]().minimize(loss, var_list=[table.variable])
    start_asc_pipeline()
    saver = tf.train.Saver()
    with started_session() as session:
        session.run(tf.tables_initializer())
        for _ in range(7):
            session.run(train_op)
        saver.save(session, "./prefetched")
    assert contents("prefetched") == contents(Job("adam").train(BATCHES[:7]).save())
    assert open_checkpoint("prefetched").table("items").counters == {"LazyAdam_steps": 7}


def status_bytes(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024


def peak_growth(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def test_saving_and_evaluating_take_fixed_buffers():
    sizes = {"dim": 1024, "device_vocabulary_size": 1000, "host_vocabulary_size": 40_000}
    zeros = {"emb_initializer": tf.zeros_initializer(), **sizes}
    job, reader = Job("sgd", **zeros), Reader(**zeros)
    reader.restore(job.save())
    job.train(np.arange(40_000).reshape(40, -1))
    table_bytes = 40_000 * 1024 * 4
    assert peak_growth(job.save) < table_bytes / 4
    assert peak_growth(lambda: reader.restore("model")) < table_bytes / 4
    assert_array_equal(reader.rows(), job.rows())
    shutil.rmtree("model.sparse")


def test_kill_9_leaves_the_latest_checkpoint_whole():
    command = [*forks.python(), ROOT / "tools/crash_test.py", "--rounds", "4", "--directory", "."]
    command += ["--records", "float32-adagrad", "bfloat16-rowwise_adagrad"]
    result = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 of 4 rounds" in result.stdout

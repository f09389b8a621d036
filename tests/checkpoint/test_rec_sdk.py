"""Rec SDK's checkpoints, through a Saver and through `mx-rec checkpoint import`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.saver.checkpoint import NO_TIME, CheckpointError, open_checkpoint
from mx_rec.saver.freeze import freeze
from mx_rec.saver.importing import import_tables
from mx_rec.saver.warm_start import WarmStartHook
from tests.checkpoint import rec_sdk_files as files
from tests.checkpoint.helpers import KEYS, Job, Reader, contents
from tests.serving.support import export, refusal, run_json, serve
from tests.support.models import Model, started_session, zipf_batches

NOW = 1_700_000_000


def as_bytes(records):
    return {key: record.tobytes() for key, record in records.items()}


def rows_of(records):
    return np.array([records[k][0] if k in records else np.zeros(files.DIM) for k in KEYS])


def imported(source, **arguments):
    return import_tables(source, "imported", overwrite=True, **arguments)


@pytest.mark.parametrize("step", [10, 20, 30])
def test_deltas_and_every_ranks_ssd_come_whole(step):
    records, prefix = files.write_series()[step], f"run/model.ckpt-{step}"
    for tier in ("ddr", "ssd"):
        job = Job("adam", tier=tier).restore(prefix)
        assert contents(job.save(f"{tier}/model"))[0] == as_bytes(records)
        assert open_checkpoint(tier).table("items").counters == {"LazyAdam_steps": step}
    reader = Reader(tier="ddr").restore(prefix)
    assert_array_equal(reader.rows(), rows_of(records))
    assert_array_equal(Reader().restore(reader.save("served/model")).rows(), rows_of(records))
    folder = f"run/{'delta-' * (step > 10)}sparse-model.ckpt-{step}"
    for source in (prefix, folder, f"{folder}/items", *["run"] * (step == 30)):
        done = imported(source)
        assert (done.notes, done.tables["items"].keys) == ([], len(records))
        assert contents("imported")[0] == as_bytes(records)
        assert open_checkpoint("imported").table("items").counters == {"LazyAdam_steps": step}


def test_ssd_rows_are_found_at_the_tables_path_or_by_the_flag(capsys):
    records = files.write_series(ssd="a")[30]
    shutil.move("a/ssd_sparse_model_rank_1", "b/ssd_sparse_model_rank_1")
    job = Job("adam", tier="ssd", ssd_data_path=["a", "b"]).restore("run/model.ckpt-30")
    assert_array_equal(job.rows(), rows_of(records))
    words = ["checkpoint", "import", "run", "out", "--ssd-data-path", "a"]
    assert "rank 1 are missing" in refusal(capsys, *words)
    assert "no ssd_sparse_model_rank_" in refusal(capsys, *words, "--ssd-data-path", "run")
    run_json(capsys, *words, "--ssd-data-path", "b")
    assert contents("out")[0] == as_bytes(records)
    with pytest.raises(tf.errors.DataLossError, match=r"has an SSD tier.*ssd_data_path"):
        Job("adam", tier="ssd", host_vocabulary_size=100).restore("run/model.ckpt-30")


def test_training_goes_on_as_if_it_had_never_stopped():
    batches = zipf_batches(12)
    job = Job("adam").train(batches[:6])
    saved = contents(job.save("own/model"))[0]
    records = {key: np.frombuffer(one, "<f4").reshape(3, -1) for key, one in saved.items()}
    slots = [name.replace("_", "ByAddress_") for name in files.ADAM]
    files.write_table("run/sparse-model-6/items", records, slots, ranks=12)
    prefix = files.write_dense("run/model", 6, **files.beta_powers(6))
    resumed = Job("adam").restore(prefix)
    # The seed is the model's own, so new keys start alike too.
    assert contents(resumed.train(batches[6:]).save(prefix)) == contents(
        job.train(batches[6:]).save()
    )
    assert_array_equal(Job("adam").restore(prefix).rows(), job.rows())
    assert os.path.exists("run/sparse-model-6/items/key/slice.data")


@pytest.mark.parametrize(
    ("steps", "global_step", "betas"),
    [
        (0, 0, (0.9, 0.999)),
        (7, 0, (0.9, 0.999)),
        (40_000, 5, (0.9, 0.999)),
        (5_000, 5_000, (0.8, 0.99)),
        (30, 0, (0.85, 0.98)),
        (200_000, 200_000, (0.9, 0.999)),
    ],
)
def test_beta_powers_give_lazy_adams_steps(steps, global_step, betas):
    prefix = files.write_dense("run/model", global_step, **files.beta_powers(steps, *betas, "_1"))
    records = files.records_for([1], slots=files.ADAM)
    files.write_table(f"run/sparse-model-{global_step}/items", records, files.ADAM)
    assert imported(prefix).tables["items"].counters == {"LazyAdam_steps": steps}


@pytest.mark.parametrize("is_merged", [True, False])
@pytest.mark.parametrize("clock", [0, NOW, NOW + 1])
@pytest.mark.parametrize(("ranks", "count"), [(1, 50), (2, 300), (8, 3), (12, 30_000)])
def test_each_ranks_history_is_told_apart(ranks, count, clock, is_merged):
    random = np.random.RandomState(count)
    keys = np.unique(random.randint(-20, 3 * count, count) + random.choice([0, NOW], count))
    ages = random.choice([0, 0, 8, 86_400], len(keys))
    history = {
        key: (random.choice([1, 2, 900]), clock and clock - age)
        for key, age in zip(keys.tolist(), ages.tolist())
        if key != -1
    }
    records, folder = files.records_for(list(history)[:200:2]), "run/sparse-model-1/items"
    files.write_table(folder, records, ranks=ranks, is_merged=is_merged)
    files.write_history(folder, history, [2, -1, 0], clock, ranks, is_merged)
    imported("run/sparse-model-1")
    expected = {key: (seen, stamp or NO_TIME) for key, (seen, stamp) in history.items()}
    assert contents("imported") == (as_bytes(records), expected)
    table = open_checkpoint("imported").table("items")
    assert table.clock == (clock or None)
    assert table.state == {"access_threshold": 2, "hidden_below": 2, "counting_stopped": 1}


@pytest.mark.parametrize("in_mode", [False, True])
def test_counts_stamps_and_the_threshold_go_on(in_mode, monkeypatch, capfd):
    monkeypatch.setenv(mode.REC_SDK_VARIABLE, str(int(in_mode)))
    history = {1: (9, NOW), 2: (3, NOW), 3: (4, NOW), 4: (1, NOW), 5: (9, NOW - 500)}
    records, folder = files.records_for([1, 2, 5]), "run/sparse-model-1/items"
    files.write_table(folder, records, ranks=2)
    files.write_history(folder, history, [5, 100, 1], NOW, ranks=2)
    prefix = files.write_dense("run/model", 1)
    job = Job("sgd", {"access_threshold": 2, "eviction_threshold": 100}).restore(prefix)
    assert ("access_threshold was 5" in capfd.readouterr().err) != in_mode
    for model in (job, Reader().restore(prefix)):
        assert model.rows([1, 2]).any(axis=1).tolist() == [True, not in_mode]
    assert job.train([[3, 4]], NOW).session.run(job.evict) == 1
    assert job.rows([3, 4, 5]).any(axis=1).tolist() == [True, not in_mode, False]


def test_rows_below_the_threshold_are_neither_evaluated_nor_frozen():
    records, folder = files.records_for([1, 2, 3]), "run/sparse-model-1/items"
    files.write_table(folder, records)
    files.write_history(folder, {1: (5, 0), 2: (4, 0)}, [5, -1, 1], 0)
    prefix = imported(files.write_dense("run/model", 1)).prefix
    reader = Reader().restore(prefix)
    expected = rows_of({key: records[key] for key in (1, 3)})
    assert_array_equal(reader.rows(), expected)
    with reader.graph.as_default():
        export(reader.session, {"ids": reader.ids}, {"rows": reader.values})
    # An export from a training session has the hidden rows too, as the import does.
    for suffix in (".index", ".data-00000-of-00001", ".sparse"):
        os.rename(f"export/variables/variables{suffix}", f"unused{suffix}")
        os.rename(prefix + suffix, f"export/variables/variables{suffix}")
    assert [table.keys for table in freeze("export", "frozen")] == [2]
    assert_array_equal(serve("frozen", {"ids": KEYS})["rows"], expected)


def test_a_job_that_went_back_leaves_its_later_delta_out():
    tables = files.write_series()
    newer = files.records_for([3, 200], 5, files.ADAM)
    files.write_table("run/delta-sparse-model.ckpt-25/items", newer, files.ADAM)
    files.write_ssd(".", 25, {}, 2, is_delta=True)
    files.write_index("run", ("base", 10), ("delta", 20), ("delta", 30), ("delta", 25))
    imported("run/delta-sparse-model.ckpt-25")
    assert contents("imported")[0] == as_bytes({**tables[20], **newer})


def cut(path, by=1):
    Path(path).write_bytes(Path(path).read_bytes()[:-by])


def overwrite(path, content):
    Path(path).write_bytes(content + Path(path).read_bytes()[len(content) :])


BASE, SSD = "run/sparse-model.ckpt-10/items", "ssd_sparse_model_rank_1/items"
LOSSES = [
    (lambda: shutil.rmtree("run/sparse-model.ckpt-10"), "needs .*sparse-model.ckpt-10"),
    (lambda: shutil.rmtree("run/delta-sparse-model.ckpt-20"), "needs .*delta-sparse-model.ckpt-20"),
    (lambda: shutil.rmtree("run/delta-sparse-model.ckpt-30"), "needs .*delta-sparse-model.ckpt-30"),
    (lambda: os.remove("run/model_index.json"), "is a delta.*model_index.json"),
    (lambda: cut("run/model_index.json", 9), "model_index.json' is not a JSON list"),
    (lambda: files.write_index("run", ("base", 10)), "does not list its step"),
    (lambda: files.write_index("run", ("delta", 30)), "no base"),
    (lambda: cut(f"{BASE}/embedding/slice.data", 16), "embedding/slice.data' has"),
    (lambda: shutil.rmtree(f"{BASE}/LazyAdam_velocity"), "other slots"),
    (lambda: overwrite(f"{BASE}/key/slice.data", bytes(16)), "a key that the table already has"),
    (lambda: shutil.rmtree("ssd_sparse_model_rank_0"), "rank 0 are missing"),
    (lambda: shutil.rmtree("ssd_sparse_model_rank_1"), "rank 1 are missing"),
    (lambda: os.remove(f"{SSD}/items.meta.20"), "has no items.meta.20"),
    (lambda: cut(f"{SSD}/items.meta.10", 8), "counts 2 files"),
    (lambda: os.remove(f"{SSD}/delta-11.data.20"), "delta-11.data.20' is missing"),
    (lambda: cut(f"{SSD}/3.meta.10"), "3.meta.10' ends inside"),
    (lambda: cut(f"{SSD}/3.data.10", 56), "3.data.10' has no record of key"),
    (lambda: overwrite(f"{SSD}/3.data.10", bytes(64)), "3.data.10' gives key .* 0 floats"),
    (lambda: files.write_history(BASE, {1: (-1, 0)}, [2, -1, 1], 0), "a count of -1"),
]


def test_what_cannot_be_brought_over_is_an_error_and_changes_nothing(tmp_path):
    files.write_series("whole/run", ssd="whole")
    job = Job("adam", {"access_threshold": 1}).train([[7]])
    before = job.rows()
    for number, (lose, message) in enumerate(LOSSES):
        os.chdir(shutil.copytree(tmp_path / "whole", tmp_path / str(number)))
        lose()
        with pytest.raises(tf.errors.DataLossError, match=message):
            job.restore("run/model.ckpt-30")
        with pytest.raises(CheckpointError, match=f"{message}|twice"):
            imported("run/model.ckpt-30")
        assert_array_equal(job.rows(), before)
        assert not os.path.exists("imported")


def test_unmerged_slices_must_all_be_there():
    files.write_table("sparse-m/items", files.records_for(range(9)), ranks=3, is_merged=False)
    os.remove("sparse-m/items/embedding/slice_2.data")
    with pytest.raises(CheckpointError, match="the part of one rank or more is missing"):
        imported("sparse-m")
    os.remove("sparse-m/items/key/slice_1.data")
    with pytest.raises(CheckpointError, match=r"lacks slice_1.data"):
        imported("sparse-m")


def test_an_empty_marker_is_no_checkpoint_of_rec_sdks(capsys):
    prefix = Job().save("own/model", 1)
    assert "mx_rec's already" in refusal(capsys, "checkpoint", "import", prefix, "out")
    files.write_dense("own/model", 1)
    with pytest.raises(tf.errors.DataLossError, match="has no rows of table 'items'"):
        Job().restore(prefix)
    files.write_series()
    assert "mx-rec checkpoint import" in refusal(capsys, "checkpoint", "verify", "run")


def test_the_hook_warm_starts_from_rec_sdk():
    records, model = files.write_series()[30], Model()
    WarmStartHook("run").begin()
    with started_session() as session:
        assert_array_equal(model.read(session, KEYS), rows_of(records))

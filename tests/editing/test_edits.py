"""`mx-rec checkpoint edit`, on checkpoints of real training, against dictionaries of their contents."""

import fcntl
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import adagrad
from mx_rec.saver import output
from mx_rec.saver.bundle import DenseVariables
from mx_rec.saver.checkpoint import CheckpointError, TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.editing import edit_checkpoint
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job, Reader, contents, files_of
from tests.editing.support import (
    EVICTED,
    HISTORY,
    LATE,
    PEOPLE,
    PREFIXES,
    STAYS,
    UNADMITTED,
    files_with,
    listed,
    snapshot,
    without,
)
from tests.released import model as released
from tests.serving.support import export, make_checkpoint, refusal, rows_for, run, run_json, serve
from tests.serving.test_updates import Server, export_from
from tests.support.models import Model, make_table, started_session

EDIT = ("checkpoint", "edit")
RELEASED = Path(released.__file__).with_name("b7fc3a1")


def records_of(prefix, dim=4, name="items"):
    records = contents(prefix, name)[0]
    return {key: np.frombuffer(data, np.float32).reshape(-1, dim) for key, data in records.items()}


@pytest.mark.smoke
def test_all_leaves_no_byte_of_a_key_and_the_next_run_resumes(days, capsys):
    before = [contents(prefix) for prefix in PREFIXES]
    assert open_checkpoint("run").table("items").increments > 1
    assert EVICTED in before[0][0] and EVICTED not in before[3][1]
    assert UNADMITTED in before[0][1] and UNADMITTED not in before[0][0]
    assert "model-first.sparse" in {os.path.dirname(path) for path in files_with(STAYS)}

    done = run_json(capsys, *EDIT, "run", "--all", "--remove", f"items={listed(*PEOPLE, 12345)}")
    assert [done["checkpoints"][p]["items"]["removed"] for p in PREFIXES] == [2, 2, 3, 2]
    assert (done["not_found"], done["stray_files"]) == ({"items": 1}, [])
    assert done["notes"] == ["Table 'items' did not have 1 of the 5 keys to remove: 12345"]
    assert [files_with(key) for key in PEOPLE] == [[]] * 4
    assert not files_with(before[3][0][STAYS][:16])
    for prefix, old in zip(PREFIXES, before):
        assert contents(prefix) == without(PEOPLE, *old)
        assert run_json(capsys, "checkpoint", "verify", prefix)["ok"]
    assert os.path.samefile(files_of(PREFIXES[0])[0], files_of(PREFIXES[2])[0])

    init(incremental_saves=5)
    job = Job(history=HISTORY, tier="ddr").restore(tf.train.latest_checkpoint("run"))
    assert job.session.run(job.step) == 14 and not job.rows([STAYS]).any()
    job.train([[STAYS]], time=131)  # It has to be admitted again.
    records, history = contents(job.save("run/model", 4))
    assert records == without(PEOPLE, before[3][0])[0] and history[STAYS] == (1, 131)


def test_without_all_the_other_checkpoints_stay(days, capsys):
    before, old = snapshot("run"), contents(PREFIXES[2])
    code, out, err = run(capsys, *EDIT, PREFIXES[2], "--remove", f"items={listed(STAYS)}")
    assert code == 0 and "Checkpoints changed: 1 of 1." in out and "--all edits them too" in err
    assert contents(PREFIXES[2]) == without([STAYS], *old)
    assert not [path for path in files_with(STAYS) if path.startswith("model-2")]
    others = [{p: d for p, d in s.items() if "model-2" not in p} for s in (before, snapshot("run"))]
    assert others[0] == others[1]


def test_an_edit_rewrites_only_what_it_changes(days):
    old = files_of("run")
    arguments = {"remove": {"items": [LATE]}, "assign": {"items": ([5000], np.ones([1, 4]))}}
    edit_checkpoint("run", **arguments, all_checkpoints=True)
    assert len(set(old) - set(files_of("run"))) == 1
    before = snapshot()
    again = edit_checkpoint("run", **arguments, all_checkpoints=True)
    assert snapshot() == before
    assert not any(tables["items"].changed for tables in again.checkpoints.values())


def test_an_assigned_key_is_seen_where_a_low_count_hides_a_row(monkeypatch):
    monkeypatch.setenv(mode.REC_SDK_VARIABLE, "1")
    history = {"access_threshold": 3}
    job = Job(history=history).train([[5, 5, 5, 6, 8]])
    with job.graph.as_default():
        prefix = job.saver.save(job.session, "run/model")
    rows = np.arange(1, 9).reshape(2, 4)
    edit_checkpoint(prefix, assign={"items": ([6, 7], rows)})
    assert_array_equal(Job(history=history).restore(prefix).rows([6, 7]), rows)
    assert {key: count for key, (count, _) in contents(prefix)[1].items()} == {5: 3, 6: 3, 8: 1}


def test_assign_keeps_slots_and_history_and_starts_new_keys_afresh(days):
    keys, rows = [STAYS, EVICTED, 9999], rows_for(range(3))
    before = {prefix: (records_of(prefix), contents(prefix)[1]) for prefix in PREFIXES}
    done = edit_checkpoint("run", assign={"items": (keys, rows)}, all_checkpoints=True)
    counts = [
        (done.checkpoints[p]["items"].replaced, done.checkpoints[p]["items"].added)
        for p in PREFIXES
    ]
    assert counts == [(2, 1), (2, 1), (2, 1), (1, 2)]
    assert "Adagrad_accumulator at 0.9" in done.notes[0]
    for prefix, (expected, history) in before.items():
        for key, row in zip(keys, rows):
            slot = expected[key][1] if key in expected else np.full(4, 0.9, np.float32)
            expected[key] = np.stack([row, slot])
        assert contents(prefix) == ({key: r.tobytes() for key, r in expected.items()}, history)
    assert_array_equal(Job(history=HISTORY).restore(PREFIXES[3]).rows(keys), rows)
    assert_array_equal(Reader(device_vocabulary_size=8).restore(PREFIXES[3]).rows(keys), rows)


@pytest.mark.releases
def test_a_wider_table_trains_on_as_if_it_had_been_assigned_so():
    def job(dim):
        return Job(adagrad.create_hash_optimizer(0.5, initial_accumulator_value=3.0), dim=dim)

    old = job(2).train([[1, 2]])
    old.saver.save(old.session, "run/model")
    rows = old.rows([1, 2])
    done = edit_checkpoint("run", resize={"items": 3}, assign={"items": ([7], [[4, 5, 6]])})
    assert len(done.notes) == 1 and "--stddev" in done.notes[0]
    new = job(3).restore("run/model")
    assert_array_equal(new.rows([1, 2, 7]), [[*rows[0], 0], [*rows[1], 0], [4, 5, 6]])
    after = new.train([[1, 7]]).rows([1, 7])
    assert_allclose(after[0, 2], 0.5 / np.sqrt(3 + 1), rtol=1e-5)
    assert_allclose(
        after[1], [4, 5, 6] - 0.5 * np.arange(3, 6) / np.sqrt(3 + np.arange(3, 6) ** 2), 1e-5
    )


def test_resize_keeps_the_first_columns_and_draws_the_new_ones_by_key(days, capsys):
    before = [records_of(prefix) for prefix in PREFIXES]
    run_json(capsys, *EDIT, "run", "--all", "--resize", "items=3")
    run_json(capsys, *EDIT, "run", "--all", "--resize", "items=40", "--stddev", "0.25")
    after = [records_of(prefix, 40) for prefix in PREFIXES]
    for old, new in zip(before, after):
        assert old.keys() == new.keys()
        assert_array_equal([new[key][:, :3] for key in old], [old[key][:, :3] for key in old])
    drawn = np.array([record[0, 3:] for record in after[0].values()])
    assert abs(drawn.std() - 0.25) < 0.01 and abs(drawn.mean()) < 0.01
    assert_array_equal(after[0][STAYS][0, 3:], after[3][STAYS][0, 3:])


def test_the_clock_moves_either_way_and_eviction_goes_by_it(days, capsys):
    records, history = contents("run")
    run_json(capsys, *EDIT, "run", "--clock", "items=150")
    assert open_checkpoint("run").table("items").clock == 150 and contents("run")[1] == history
    job = Job(history=HISTORY).restore(PREFIXES[3])
    job.session.run(job.evict)
    assert set(contents(job.save("later/model"))[1]) == {
        k for k, (_, at) in history.items() if at > 125
    }

    run_json(capsys, *EDIT, "run", "--clock", "items=115")
    assert contents("run") == (records, {k: (n, min(at, 115)) for k, (n, at) in history.items()})
    run_json(
        capsys, *EDIT, "run", "--clock", f"items={17 * 10**11}"
    )  # Another unit expires no key.
    assert {at for _, at in contents("run")[1].values()} == {17 * 10**11}


def test_an_earlier_release_s_checkpoint_of_two_ranks_with_string_keys(capsys):
    shutil.copytree(RELEASED / "two_ranks", "run")
    before, new = contents("run"), list(range(100, 120))
    edit_checkpoint("run", remove={"items": [1, 2], "words": ["1", "5"]})
    edit_checkpoint("run", assign={"items": (new, rows_for(new, 2))})
    assert without(new, *contents("run")) == without([1, 2], *before)
    assert open_checkpoint("run").table("items").shards == 2
    trainer = released.Trainer(3)
    with trainer.session("run/model-3") as session:
        words = session.raw_session().run(trainer.reads["words"])
    expected = released.Expected(3).read("words") * ~np.isin(released.KEYS, [1, 5])[:, None]
    assert_allclose(words, expected, rtol=1e-5)


@pytest.mark.releases
def test_dense_variables_stay_as_they_are_in_any_number_of_data_files():
    model = Model()
    tf.get_variable("split", [6, 3], partitioner=tf.fixed_size_partitioner(2))
    tf.Variable([b"a", b"bc"], name="text")
    with tf.device("CPU:1"):
        tf.Variable(np.arange(5), name="other")
    saver = tf.train.Saver(sharded=True)
    os.mkdir("run")
    with started_session(tf.ConfigProto(device_count={"CPU": 2})) as session:
        model.train(session, [[1, 2]])
        saver.save(session, "run/model")
        others = [v for v in tf.global_variables() if v is not model.table.variable]
        before, names = session.run(others), set(os.listdir("run"))
        edit_checkpoint("run", remove={"items": [1]})
        session.run(tf.global_variables_initializer())
        saver.restore(session, "run/model")
        assert set(os.listdir("run")) == names and len(list(Path("run").glob("*.data-*"))) > 1
        assert model.read(session, [1, 2]).any(axis=1).tolist() == [False, True]
        for old, new in zip(before, session.run(others)):
            assert_array_equal(old, new)


def test_an_index_of_many_blocks_and_a_linked_copy():
    dense = {f"layer{i}": np.int32(i) for i in range(1100)}
    make_checkpoint("run/model", dense, items=([1, 2], rows_for([1, 2])))
    shutil.copytree("run", "copy", copy_function=os.link)
    before = snapshot("copy")
    edit_checkpoint("run", remove={"items": [1]})
    variables = DenseVariables("run/model")
    assert {name: variables.read(name) for name in variables.names} == dense
    assert list(contents("run")[0]) == [2] and snapshot("copy") == before


def test_an_export_is_edited_by_itself_and_is_named_by_an_edit_above_it(days, capsys):
    ids = tf.placeholder(tf.int64, [None])
    rows = sparse_lookup(make_table(), ids, is_train=False)
    with tf.Session() as session:
        tf.train.Saver().restore(session, PREFIXES[3])
        export(session, {"ids": ids}, {"rows": rows}, "run/export/1")
    remove = ("--remove", f"items={listed(STAYS)}", "--all")
    assert "'run/export/1' has tables of its own" in run(capsys, *EDIT, "run", *remove)[2]
    assert "would no longer load" in refusal(capsys, *EDIT, "run/export/1", "--resize", "items=2")
    run_json(capsys, *EDIT, "run/export/1", *remove)
    assert not files_with(STAYS)
    served = serve("run/export/1", {"ids": np.array([STAYS, LATE])})["rows"]
    assert served.any(axis=1).tolist() == [False, True]


def test_a_server_takes_a_removal_and_then_the_changes_that_follow_the_scrubbing(days, capsys):
    def ship(since, until):
        run_json(capsys, "checkpoint", "export", until, "changes", "--since", since, "--overwrite")
        server.apply("changes")
        return server(ids=[STAYS, LATE, 4000])["rows"].any(axis=1).tolist()

    export_from(PREFIXES[2], lambda ids: {"rows": sparse_lookup(make_table(), ids, is_train=False)})
    run_json(capsys, "freeze", "export", "served", "--updatable")
    server = Server("served")
    edit_checkpoint("run", remove={"items": [STAYS]})
    assert ship(PREFIXES[2], PREFIXES[3]) == [False, True, False]
    done = edit_checkpoint("run", remove={"items": [STAYS, EVICTED]}, all_checkpoints=True)
    assert done.checkpoints[PREFIXES[3]]["items"].changed  # It held old bytes of the evicted key.
    later = (
        Job(history=HISTORY).restore(PREFIXES[3]).train([[4000, 4000]], 131).save("run/model", 4)
    )
    assert ship(PREFIXES[3], later) == [False, True, True]


def test_a_checkpoint_that_lacks_the_table_is_passed_over(days):
    make_checkpoint("run/older", users=([1], rows_for([1])))
    done = edit_checkpoint("run/model-1", remove={"items": [STAYS]}, all_checkpoints=True)
    assert done.notes == ["'run/older' has no table 'items'."] and not files_with(STAYS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to edit"),
        (["--remove", "users=keys.txt"], "no table named 'users'"),
        (["--remove", "items=absent.txt"], "'absent.txt' is missing"),
        (["--remove", "items=keys.txt", "--assign", "items=rows.csv"], "both to be removed"),
        (["--assign", "items=rows.csv", "--assign", "items=rows.csv"], "Key 1 has several rows"),
        (
            ["--assign", "items=rows.csv", "--resize", "items=5"],
            "line 1: '1,0,0,0,0' is not a key and 5",
        ),
        (["--resize", "items=0"], "must be 1 to 8192"),
        (["--resize", "items=2", "--resize", "items=3"], "gives table 'items' 2 and 3"),
        (["--clock", f"items={2**63}"], "must be an int64"),
        (["--clock", "items=5", "--stddev", "1"], "--stddev is for"),
        (["--resize", "items=5", "--stddev", "nan"], "finite"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(days, capsys, words, message):
    listed(1, 2), listed("1,0,0,0,0", name="rows.csv")
    before = snapshot()
    assert message in refusal(capsys, *EDIT, "run", "--all", *words)
    assert snapshot() == before


def test_a_table_with_no_timestamps_has_no_clock(capsys):
    make_checkpoint("run/model", items=([1], rows_for([1])))
    assert "keeps no timestamps" in refusal(capsys, *EDIT, "run", "--clock", "items=5")


def test_damage_in_the_last_checkpoint_reached_undoes_the_work_on_the_others(days, capsys):
    make_checkpoint("run/aaa", items=([STAYS], rows_for([1])))
    path = Path(files_of("run/aaa")[0])
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    remove = f"items={listed(STAYS)}"
    before = snapshot()
    assert path.name in refusal(capsys, *EDIT, "run", "--all", "--remove", remove)
    assert snapshot() == before


def test_a_save_during_the_edit_stops_it(days, monkeypatch):
    progress, before = output.progress, [contents(prefix) for prefix in PREFIXES]

    def after_a_save(*arguments):
        write_checkpoint("run/model-9", [], {"global_step": np.int64(9)})
        return progress(*arguments)

    monkeypatch.setattr(output, "progress", after_a_save)
    with pytest.raises(CheckpointError, match="Stop the job"):
        edit_checkpoint("run", remove={"items": [STAYS]}, all_checkpoints=True)
    assert [contents(prefix) for prefix in PREFIXES] == before


def test_the_files_of_a_save_that_is_under_way_are_reported(days, capsys):
    words = (*EDIT, "run", "--all", "--remove", f"items={listed(STAYS)}")
    writer = TableWriter("run/model-9", "items", 4)
    writer.add([STAYS], rows_for([1]))
    (path,) = writer.close().files
    assert run_json(capsys, *words, code=1)["stray_files"] == [os.path.relpath(path)]
    del writer
    run_json(capsys, *words)
    assert not files_with(STAYS)


def test_a_writer_whose_save_is_done_keeps_no_file():
    with TableWriter("run/model", "items", 4) as writer:
        writer.add([STAYS], rows_for([1]))
        write_checkpoint("run/model", [writer.close()])
        edit_checkpoint("run", remove={"items": [STAYS]})
    assert not files_with(STAYS) and contents("run") == ({}, {})


def test_one_edit_of_a_directory_at_a_time(days, capsys):
    descriptor = os.open("run", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "Another edit" in refusal(capsys, *EDIT, "run", "--clock", "items=5")
    os.close(descriptor)


def test_a_file_system_with_no_symbolic_links(days, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    edit_checkpoint("run", remove={"items": [STAYS]}, all_checkpoints=True)
    assert not files_with(STAYS) and not os.path.exists("run/mx-rec-edit")

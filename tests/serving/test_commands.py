"""`mx-rec checkpoint` and `mx-rec freeze`, on checkpoints whose contents the test knows."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from mx_rec.cli.main import main
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver import sparse
from mx_rec.saver.checkpoint import CheckpointError, open_checkpoint
from mx_rec.saver.freezing.rows import VariablesWriter
from tests.serving.support import (
    KEYS,
    by_key,
    contents,
    export,
    make_checkpoint,
    refusal,
    rows_for,
    run,
    run_json,
)
from tests.support.models import Model, initialized_session, make_table, started_session

ROWS = rows_for(KEYS)
DENSE = {"global_step": np.int64(12), "bias": np.ones(3, np.float32)}


@pytest.fixture
def old():
    slots = {"Adagrad_accumulator": ROWS**2}
    return make_checkpoint(
        "old/model", DENSE, items=(KEYS, ROWS, slots), users=(KEYS[:2], ROWS[:2])
    )


@pytest.fixture
def new():
    """Against `old`: two keys left, one came, a row and a slot changed, and the order differs."""
    keys, rows, slot = (
        np.append(KEYS[2:], 99),
        ROWS[[*range(2, 9), 0]],
        ROWS[[*range(2, 9), 0]] ** 2,
    )
    rows[0, 1] += 0.5
    slot[1] += 1
    items = (keys[::-1], rows[::-1], {"Adagrad_accumulator": slot[::-1]})
    dense = {"global_step": np.int64(13), "bias": DENSE["bias"], "text": np.array(b"a", object)}
    return make_checkpoint("new/model", dense, items=items, tags=(KEYS[:3], ROWS[:3]))


def damage(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)


def test_info(old, capsys):
    info = run_json(capsys, "checkpoint", "info", "old")
    assert (info["prefix"], info["global_step"]) == (old, 12)
    assert info["dense_variables"] == ["bias", "global_step"]
    items = info["tables"]["items"]
    assert (items["keys"], items["dim"], items["slots"]) == (9, 4, ["Adagrad_accumulator"])
    assert items["bytes"] == sum(map(os.path.getsize, items["files"]))
    code, out, err = run(capsys, "checkpoint", "info", old)
    assert (code, err) == (0, "")
    assert [line.split()[:3] for line in out.splitlines()[2:]] == [
        ["items", "9", "4"],
        ["users", "2", "4"],
    ]


@pytest.mark.parametrize("harm", [damage, os.remove, lambda path: os.truncate(path, 5)])
def test_verify_finds_harm_to_any_file(old, harm, capsys):
    assert run_json(capsys, "checkpoint", "verify", old)["whole_tables"] == ["items", "users"]
    tables = open_checkpoint(old).tables.values()
    for path in [*(path for table in tables for path in table.files), f"{old}.data-00000-of-00001"]:
        whole = Path(path).read_bytes()
        harm(path)
        report = run_json(capsys, "checkpoint", "verify", old, code=1)
        assert not report["ok"] and (path if ".sparse" in path else old) in report["problems"][0]
        Path(path).write_bytes(whole)


@pytest.mark.parametrize("words", [["info"], ["verify"], ["diff", "old"], ["export", "nowhere"]])
def test_a_path_that_is_no_checkpoint_is_an_error(old, words, capsys):
    assert "'nowhere'" in refusal(capsys, "checkpoint", *words, "nowhere")


def test_diff(old, new, capsys):
    found = run_json(capsys, "checkpoint", "diff", old, new, code=1)
    assert found["tables"]["items"] == {
        "added": 1,
        "removed": 2,
        "changed": 1,
        "slots_changed": 1,
        "other": [],
        "max_abs_change": pytest.approx(0.5),
    }
    assert (found["tables"]["users"]["removed"], found["tables"]["tags"]["added"]) == (2, 3)
    assert found["dense"] == {"global_step": "changed", "text": "added"}
    one = run_json(capsys, "checkpoint", "diff", old, new, "--table", "tags", code=1)
    assert (list(one["tables"]), one["dense"]) == (["tags"], {})
    assert "no table named 'x'" in refusal(capsys, "checkpoint", "diff", old, new, "--table", "x")
    assert run(capsys, "checkpoint", "diff", new, new) == (0, "No differences.\n", "")


def test_diff_goes_by_bits_and_sees_another_dim(capsys):
    rows = np.array([[np.nan], [0.0]], np.float32)
    first = make_checkpoint("a/model", items=([1, 2], rows))
    second = make_checkpoint("b/model", items=([1, 2], np.array([[np.nan], [-0.0]], np.float32)))
    wide = make_checkpoint("c/model", items=([1, 3], np.zeros((2, 2))))
    assert (
        run_json(capsys, "checkpoint", "diff", first, second, code=1)["tables"]["items"]["changed"]
        == 1
    )
    found = run_json(capsys, "checkpoint", "diff", first, wide, code=1)["tables"]["items"]
    assert (found["added"], found["removed"], found["other"]) == (1, 1, ["dim: 1 -> 2"])
    assert "Export it whole" in refusal(
        capsys, "checkpoint", "export", wide, "out", "--since", first
    )


@pytest.mark.parametrize("layout", ["numpy", "rec-sdk"])
def test_changes_bring_a_server_up_to_date(old, new, layout, capsys):
    def read(table, name, folder, dtype):
        if layout == "numpy":
            return np.load(f"out/{table}/{name}.npy")
        return np.fromfile(f"out/{table}/{folder}/slice.data", dtype)

    done = run_json(capsys, "checkpoint", "export", new, "out", "--since", old, "--format", layout)
    assert [(t["keys"], t["evicted"]) for t in done["tables"].values()] == [(2, 2), (3, 0)]
    assert done["notes"] == ["Table 'users' is no longer in the checkpoint. Drop all of its keys."]
    for table, served in (("items", by_key(KEYS, ROWS)), ("tags", {})):
        rows = read(table, "rows", "embedding", "<f4").reshape(-1, 4)
        served.update(by_key(read(table, "keys", "key", "<i8"), rows))
        for key in read(table, "evicted-keys", "evicted_key", "<i8"):
            del served[key]
        assert served == contents(new, table)
    assert "only the changes" in refusal(capsys, "checkpoint", "import", "out", "back")


def test_output_is_replaced_only_on_request_and_only_by_its_own_kind(old, new, capsys):
    Path("out").mkdir()
    run_json(capsys, "checkpoint", "export", old, "out")
    assert "--overwrite" in refusal(capsys, "checkpoint", "export", new, "out")
    assert "not earlier output" in refusal(
        capsys, "checkpoint", "export", old, "new", "--overwrite"
    )
    assert "replace the input" in refusal(capsys, "checkpoint", "export", old, ".", "--overwrite")
    assert "not earlier output" in refusal(
        capsys, "checkpoint", "import", "out", "new", "--overwrite"
    )
    assert "scheme" in refusal(capsys, "checkpoint", "export", old, "mock://bucket/out")
    run_json(capsys, "checkpoint", "export", new, "out", "--overwrite", "--table", "tags")
    assert sorted(os.listdir("out")) == ["mx-rec-export.json", "tags"]
    assert sorted(os.listdir()) == ["new", "old", "out"]

    damage(next(iter(open_checkpoint(old).table("users").files)))
    refusal(capsys, "checkpoint", "export", old, "out", "--overwrite")

    for _ in range(2):
        run_json(capsys, "checkpoint", "import", "out", "model", "--overwrite")
    make_checkpoint("model/model.ckpt-100", items=(KEYS, ROWS))
    assert "training job" in refusal(capsys, "checkpoint", "import", "out", "model", "--overwrite")


def test_a_table_name_cannot_lead_out_of_the_export(capsys):
    source = make_checkpoint("model", **{"..": (KEYS, ROWS)})
    assert "a folder cannot have that name" in refusal(
        capsys, "checkpoint", "export", source, "out"
    )


def test_progress_shows_on_a_terminal_only(old, capsys, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    assert run(capsys, "checkpoint", "export", old, "quiet")[2] == ""
    monkeypatch.setattr(sys, "stderr", Terminal())
    run_json(capsys, "checkpoint", "export", old, "shown")
    assert "items:   0%" in sys.stderr.getvalue()


def test_rec_sdks_export_writes_the_last_save():
    model = Model()
    make_table("users")
    with started_session() as session:
        for step in (1, 2):
            model.train(session, [KEYS])
            tf.train.Saver().save(session, "saved/model", step)
        rows = model.read(session, KEYS)
    path = os.path.abspath("saved/sparse-model-2/items/key-emb.npy")
    assert {name: os.path.abspath(p) for name, p in sparse.export(["items"]).items()} == {
        "items": path
    }
    written = np.load(path, allow_pickle=True).item()
    assert by_key(written, written.values()) == by_key(KEYS, rows)
    assert list(sparse.export(checkpoint="saved/model-1")) == ["items", "users"]
    with pytest.raises(TypeError, match="list of table names"):
        sparse.export("items")
    with pytest.raises(CheckpointError, match="no table named 'item'"):
        sparse.export(["item"])


def exported(rows=ROWS, finish=lambda tensor: tensor):
    ids = tf.placeholder(tf.int64, [None])
    result = finish(sparse_lookup(make_table(), ids, is_train=False))
    with initialized_session() as session:
        tf.train.Saver().restore(session, make_checkpoint("known/model", items=(KEYS, rows)))
        return export(session, {"ids": ids}, {"rows": result})


def test_freeze_reports_the_error_of_float16(capsys):
    table = run_json(capsys, "freeze", exported(), "frozen", "--float16")["tables"]["items"]
    assert table["max_abs_error"] == np.abs(ROWS.astype(np.float16) - ROWS).max()
    assert table["rms_value"] == pytest.approx(np.sqrt(np.square(ROWS).mean()))
    assert "--overwrite" in refusal(capsys, "freeze", "export", "frozen")
    code, out, _ = run(capsys, "freeze", "export/saved_model.pb", "frozen", "--overwrite")
    assert (code, out.splitlines()[1].split()) == (0, ["items", "9", "4", "float32", "280", "B"])
    assert "frozen already" in refusal(capsys, "freeze", "frozen", "again")
    assert "replace the input" in refusal(capsys, "freeze", "export", "export", "--overwrite")
    assert "inside the SavedModel" in refusal(capsys, "freeze", "export", "export/frozen")
    assert "not a SavedModel" in refusal(capsys, "freeze", "known", "again")


def test_a_name_that_the_locale_lacks_is_spelled_out(monkeypatch):
    prefix = make_checkpoint("known/mod\xe8le", items=(KEYS, ROWS))
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["checkpoint", "info", prefix]) == 0
    assert b"mod\\xe8le" in sys.stdout.buffer.getvalue()


def test_a_frozen_model_is_not_taken_for_a_damaged_checkpoint(capsys):
    run_json(capsys, "freeze", exported(), "frozen")
    for action, *rest in (["info"], ["verify"], ["diff", "export"], ["export", "tables"]):
        assert "a frozen model" in refusal(capsys, "checkpoint", action, "frozen", *rest)


def test_freeze_refuses_a_value_beyond_float16(capsys):
    rows = ROWS.copy()
    rows[0, 2] = 1e5
    assert "Key 7 of table 'items'" in refusal(capsys, "freeze", exported(rows), "out", "--float16")


def test_freeze_refuses_an_op_that_no_server_can_run(capsys):
    source = exported(finish=lambda rows: tf.py_func(lambda x: x, [rows], tf.float32))
    assert "needs the PyFunc op" in refusal(capsys, "freeze", source, "out")


def test_freeze_leaves_nothing_of_a_damaged_export_or_a_full_disk(capsys, monkeypatch):
    source = exported()
    rows = next(iter(open_checkpoint(source).table("items").files))
    for path in (rows, "export/saved_model.pb", "export/variables/variables.index"):
        whole = Path(path).read_bytes()
        for size in (0, len(whole) // 2):
            os.truncate(path, size)
            assert "export/" in refusal(capsys, "freeze", source, "out")
        Path(path).write_bytes(whole)

    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(VariablesWriter, "close", fail)
    assert "No space left" in refusal(capsys, "freeze", source, "out")

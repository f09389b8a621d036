"""The command line, with its inputs and outputs on ram:// and S3."""

import io
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec import files
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver import joint_export, sparse
from mx_rec.saver.checkpoint import TableWriter, write_checkpoint
from tests.distributed.jobs import ROOT
from tests.remote.test_saving import names
from tests.serving.support import KEYS, by_key, contents, export, rows_for, run, run_json, serve
from tests.serving.test_updates import Server, export_from
from tests.support import forks
from tests.support.models import initialized_session, make_table

ROWS = rows_for(KEYS)


def written(prefix, rows=ROWS):
    with TableWriter(prefix, "items", 4) as writer:
        writer.add(KEYS, rows)
        return write_checkpoint(prefix, [writer.close()], {"global_step": 3}).prefix


def error_of(capsys, *words):
    code, _, err = run(capsys, *words)
    assert code == 2
    return err


@pytest.mark.parametrize("layout", ["numpy", "rec-sdk"])
def test_tables_are_exported_and_imported(ram, capsys, layout):
    written(ram / "run/model")
    run_json(capsys, "checkpoint", "export", ram / "run", ram / "out", "--format", layout)
    run_json(capsys, "checkpoint", "import", ram / "out", ram / "back", "--dense", ram / "run")
    assert contents(ram / "back", "items") == by_key(KEYS, ROWS)
    run_json(capsys, "checkpoint", "diff", ram / "run", ram / "back")
    assert "exists" in error_of(capsys, "checkpoint", "export", ram / "run", ram / "out")
    words = ["checkpoint", "export", ram / "run", ram / "back", "--overwrite"]
    assert "not earlier output" in error_of(capsys, *words)
    assert "replace the input" in error_of(capsys, "checkpoint", "export", ram / "run", ram)
    assert "is not a checkpoint" in error_of(capsys, "checkpoint", "info", ram / "ru")


@pytest.mark.releases
def test_a_saved_model_is_frozen_and_shown(root, capsys):
    table, ids = make_table(), tf.placeholder(tf.int64, [None])
    rows, session = sparse_lookup(table, ids, is_train=False), initialized_session()
    tf.train.Saver([table.variable]).restore(session, written(root / "run/model"))
    export(session, {"ids": ids}, {"rows": rows}, str(root / "export"))
    run_json(capsys, "checkpoint", "verify", root / "export")
    run_json(capsys, "freeze", root / "export", root / "frozen")
    assert_array_equal(serve(str(root / "frozen"), {"ids": KEYS})["rows"], ROWS)
    assert run(capsys, "graph", root / "export", "--html", root / "page.html")[0] == 0
    assert "items" in (root / "page.html").read_text()


def test_rec_sdks_two_exports(ram):
    (path,) = sparse.export(checkpoint=written(ram / "model")).values()
    rows = np.load(io.BytesIO(files.path_of(path).read_bytes()), allow_pickle=True).item()
    assert by_key(rows, rows.values()) == by_key(KEYS, ROWS)

    def export_into(directory):
        written(f"{directory}/1/variables/variables")
        Path(directory, "1", "saved_model.pb").touch()
        return f"{directory}/1".encode()

    joint_export.export(str(ram / "export"), export_into)
    assert contents(ram / "export", "items") == by_key(KEYS, ROWS)
    with pytest.raises(FileExistsError, match="is not empty"):
        joint_export.export(str(ram / "export"), export_into)


def test_a_served_model_takes_remote_changes(ram, capsys):
    def model(ids):
        return {"rows": sparse_lookup(make_table(), ids, is_train=False)}

    old, new = written(ram / "old/model"), written(ram / "new/model", ROWS + 1)
    export_from(old, model, str(ram / "export"))
    run_json(capsys, "freeze", ram / "export", ram / "frozen", "--updatable")
    run_json(capsys, "checkpoint", "export", new, ram / "changes", "--since", old)
    server = Server(str(ram / "frozen"))
    assert server.apply(ram / "changes")
    assert_array_equal(server(ids=KEYS)["rows"], ROWS + 1)


def test_an_interrupted_upload_is_never_taken_for_whole_output(store, bucket, capsys):
    old, new, out = written("old/model"), written("new/model", ROWS + 1), bucket / "out"
    with store.failing(r"PUT .*rows\.npy"):
        assert "rows.npy" in error_of(capsys, "checkpoint", "export", old, out)
    assert "mx-rec-export.json" not in names(out)
    assert "interrupted" in error_of(capsys, "checkpoint", "import", out, "back")
    run_json(capsys, "checkpoint", "export", old, out)

    whole = names(out)
    with store.failing(r"PUT .*rows\.npy"):
        error_of(capsys, "checkpoint", "export", new, out, "--overwrite")
    for rows in (ROWS, ROWS + 1):
        assert names(out) == whole
        run_json(capsys, "checkpoint", "import", out, "back", "--overwrite")
        assert contents("back", "items") == by_key(KEYS, rows)
        run_json(capsys, "checkpoint", "export", new, out, "--overwrite")


def test_the_command_loads_the_client_and_exits_with_its_own_code(bucket):
    written(bucket / "model")
    files.remove_tree(bucket / "model.sparse")
    command = [*forks.python(), "-m", "mx_rec.cli", "checkpoint", "verify", str(bucket)]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (finished.returncode, "is missing" in finished.stdout) == (1, True), finished.stderr

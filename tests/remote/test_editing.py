"""`mx-rec checkpoint edit` and Parquet on remote storage."""

import numpy as np
import pytest

from mx_rec import files
from mx_rec.saver.checkpoint import TableWriter, write_checkpoint
from tests.editing.support import STAYS, files_with, listed
from tests.serving.support import by_key, contents, rows_for, run_json

KEYS, ROWS = [STAYS, 1, 2], rows_for(range(3))


def save(prefix):
    with TableWriter(prefix, "items", 4) as writer:
        writer.add(KEYS, ROWS)
        write_checkpoint(prefix, [writer.close()], {"bias": np.ones(3)})


def test_all_leaves_no_byte_of_a_key(root, capsys):
    for step in (1, 2):
        save(root / f"run/model-{step}")
    files.copy(files.path_of(listed(STAYS)), root / "keys.txt")
    words = ("--all", f"--remove=items={root}/keys.txt")
    assert run_json(capsys, "checkpoint", "edit", root / "run", *words)["notes"] == []
    for step in (1, 2):
        assert contents(root / f"run/model-{step}", "items") == by_key(KEYS[1:], ROWS[1:])
    assert run_json(capsys, "checkpoint", "verify", root / "run")["ok"]
    files.copy(root / "run", files.path_of("run"))
    assert files_with(ROWS[1].tobytes()) and not files_with(STAYS)


def test_parquet_goes_out_and_comes_back(ram, capsys):
    pytest.importorskip("pyarrow")
    save("run/model")
    run_json(capsys, "checkpoint", "export", "run", ram / "out", "--format", "parquet")
    run_json(capsys, "checkpoint", "import", ram / "out", "again")
    assert contents("again", "items") == by_key(KEYS, ROWS)

"""The SSD tier's files: where they go, whose they are, and when they leave."""

import os
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from tests.support import forks
from tests.support.models import Model, make_table, started_session

BATCHES = np.arange(960).reshape(-1, 32)
ROOT = Path(__file__).resolve().parents[2]

# Trains, and then leaves its session open for good.
JOB = """
import ctypes, os, signal, sys
from tests.storage.test_directories import BATCHES, ssd_model, started_session, tf
tf.disable_eager_execution()
model = ssd_model("shared")
session = started_session()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
model.train(session, BATCHES)
print("trained", flush=True)
if sys.stdin.read() == "die":
    os.kill(os.getpid(), signal.SIGKILL)
"""


def ssd_model(path, **table):
    return Model(make_table(dim=16, tier="ssd", ssd_data_path=path, **table))


def _names(directory):
    return set(os.listdir(directory))


def test_files_are_spread_over_the_directories_and_leave_with_the_session(tmp_path):
    directories = [tmp_path / "made" / "on demand", tmp_path / "caf\u00e9 %41\n=x"]
    model = ssd_model(directories)
    with started_session() as session:
        model.train(session, BATCHES)
        counts = [len(_names(directory)) for directory in directories]
        assert min(counts) >= 2 and max(counts) - min(counts) <= 1
        assert sum(counts) == model.table.stats()["ssd_files"]
    assert not any(map(_names, directories))


def test_initializing_again_removes_the_files():
    model = ssd_model("ssd")
    with started_session() as session:
        model.train(session, BATCHES)
        assert _names("ssd")
        session.run(tf.global_variables_initializer())
        assert not _names("ssd")


def test_a_table_that_fits_in_ram_has_no_files():
    model = ssd_model("ssd", ssd_vocabulary_size=10**9)
    with started_session() as session:
        model.train(session, BATCHES[:2])
        assert not _names("ssd")


def test_the_files_are_as_the_manual_says():
    model = ssd_model("ssd")
    with started_session() as session:
        model.train(session, BATCHES)
        rows = model.read(session, BATCHES.ravel())  # It waits for no write, so take the fullest.
        data = max((path.read_bytes() for path in Path("ssd").iterdir()), key=len)
    magic, version, floats, block_bytes, count = struct.unpack_from("<8s4I", data)
    assert (magic, version, floats, block_bytes % 4096) == (b"MXRECSSD", 1, 32, 0)
    layout = [("key", "<i8"), ("row", "<f4", 16), ("slot", "<f4", 16), ("crc", "<u4")]
    records = np.frombuffer(data, layout, count, offset=24)
    assert count == (block_bytes - 24) // records.itemsize
    assert_array_equal(records["row"], rows[records["key"]])


def test_tables_of_one_name_share_a_directory():
    runs = []
    for seed in range(2):
        with tf.Graph().as_default():
            model = ssd_model("shared", emb_initializer=tf.random_normal_initializer(seed=seed))
            session = started_session()
            model.train(session, BATCHES)
            runs.append((model, session, model.read(session)))
    assert not np.array_equal(runs[0][2], runs[1][2])
    for model, session, rows in runs:
        assert_array_equal(model.read(session), rows)
        session.close()
    assert not _names("shared")


def test_only_a_dead_jobs_files_are_cleaned_up():
    def start():
        job = subprocess.Popen(
            [*forks.python(), "-c", JOB],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
        )
        assert job.stdout.readline() == b"trained\n"
        return job

    os.mkdir("shared")
    Path("shared/notes.segment").write_text("Not ours.")
    with start() as killed:
        orphans = _names("shared") - {"notes.segment"}
        with start() as survivor:
            kept = _names("shared") - orphans
            assert orphans and len(kept) > 1 and orphans < _names("shared")
            killed.communicate(b"die")
            assert killed.returncode == -signal.SIGKILL
            ssd_model("shared")
            started_session().close()
            assert _names("shared") == kept
        assert survivor.returncode == 0
    assert _names("shared") == {"notes.segment"}


@pytest.mark.parametrize("path", ["file", "file/below", "dangling"])
def test_a_bad_directory_is_an_error_at_initialization(path):
    Path("file").write_text("")
    Path("dangling").symlink_to("nowhere")
    ssd_model(["fine", path])
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*ssd_data_path") as error:
        started_session()
    assert os.path.abspath(path.split("/")[0]) in error.value.message


def test_a_directory_that_is_removed_is_made_again_and_loses_nothing():
    model = ssd_model("ssd")
    with started_session() as session:
        model.train(session, BATCHES[:10])
        rows = model.read(session)
        os.rename("ssd", "moved")
        model.train(session, BATCHES[10:])
        assert os.listdir("ssd")
        assert_array_equal(model.read(session), rows)
        assert model.table.size() == BATCHES.size


def test_a_damaged_file_is_an_error_that_names_it():
    model = ssd_model("ssd")
    with started_session() as session:
        model.train(session, BATCHES)
        path = max(Path("ssd").iterdir(), key=lambda path: path.stat().st_size)
        with path.open("r+b") as file:
            file.seek(100)
            file.write(b"damage")
        with pytest.raises(tf.errors.DataLossError, match=f"{path.name}' is damaged at byte 24"):
            model.read(session, BATCHES.ravel())


def test_a_full_table_names_the_setting():
    model = ssd_model("ssd", ssd_vocabulary_size=600)
    with started_session() as session:
        with pytest.raises(tf.errors.ResourceExhaustedError, match="Raise ssd_vocabulary_size"):
            model.train(session, BATCHES)
        assert model.table.size() == model.table.capacity() == 640

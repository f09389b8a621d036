"""Requests that fail, kills, and saves by several processes, on S3."""

import contextlib
import itertools
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec import files
from mx_rec.compat import tf
from mx_rec.files import leases
from mx_rec.saver.checkpoint import CheckpointError, open_checkpoint
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job, contents
from tests.distributed import jobs
from tests.distributed.conftest import mpi  # noqa: F401
from tests.remote import job as program
from tests.remote.job import BATCHES
from tests.remote.test_saving import names
from tests.support import forks, s3


def test_a_save_that_is_cut_off_at_any_write_leaves_a_whole_checkpoint(store, bucket):
    """Once no write arrives, the store is as a kill leaves it."""
    init(incremental_saves=1)
    job = Job().train(BATCHES)
    for writes in itertools.count():
        directory = bucket / str(writes)
        job.saver.set_last_checkpoints([])
        job.save("local/model")  # Ends the chain.
        job.save(directory / "model", 1)
        before = contents("local")
        job.train(BATCHES[:1])
        with store.failing(s3.WRITES, after=writes), contextlib.suppress(tf.errors.OpError):
            job.save(directory / "model", 2)
        if "model-2.index" in names(directory):
            assert contents(directory / "model-2") == contents(job.save("local/model"))
        else:
            assert contents(directory) == before
        if not store.faults():
            break
    assert writes > 5 and open_checkpoint(directory).table("items").increments == 1


@pytest.mark.releases
def test_a_refused_save_names_its_file_and_the_next_save_has_its_changes(store, bucket):
    init(incremental_saves=5)
    job = Job().train(BATCHES)
    job.save(bucket / "model", 1)
    job.train(BATCHES[:1])
    with store.failing(r"PUT .*\.rows\?", after=1):
        with pytest.raises(tf.errors.InternalError, match=r"model-2.sparse/items-.*\.rows"):
            job.save(bucket / "model", 2)
    with store.failing("", times=2, status=500):
        prefix = job.save(bucket / "model", 3)
    assert store.faults() == 2
    assert names(bucket, "*.sparse") == ["model-1.sparse", "model-3.sparse"]
    assert contents(prefix) == contents(job.save("local/model"))


@pytest.mark.releases
def test_a_failed_request_is_never_taken_for_a_missing_or_short_file(store, bucket):
    job, other = Job().train(BATCHES), Job().train(BATCHES[:3])
    prefix, before = job.save(bucket / "model", 1), other.rows()
    for pattern in (r"GET /[^?]*\.rows\?", r"HEAD .*\.rows\?"):
        with store.failing(pattern), pytest.raises(tf.errors.InternalError, match="rows"):
            other.restore(prefix)
        assert_array_equal(other.rows(), before)
    with store.failing(r"HEAD .*model-1\.index"):
        job.save(bucket / "model", 2)
        with pytest.raises(CheckpointError, match="requests for it fail"):
            open_checkpoint(prefix)
    with store.failing(r"HEAD .*\.rows\?", times=1):
        assert_array_equal(other.restore(prefix).rows(), job.rows())


def test_a_running_save_is_left_alone_and_a_killed_one_is_collected(store, bucket, monkeypatch):
    other = Job().train(BATCHES[:2])
    with store.stalling(r"PUT .*model-2\.(data|index)"):
        process = subprocess.Popen(
            [*forks.python(), "-m", program.__name__, str(bucket)], cwd=jobs.ROOT
        )
        try:
            assert store.faults(wait_seconds=500)
            written = names(bucket / "model-2.sparse")
            other.save(bucket / "other", 1)
            assert names(bucket / "model-2.sparse") == written and len(written) == 3
        finally:
            process.kill()
            process.wait()
    init(incremental_saves=1)
    resumed = Job().restore(bucket / "model-1")
    assert_array_equal(resumed.rows(), Job().train(BATCHES[:10]).rows())
    monkeypatch.setattr(leases, "SECONDS", 0)
    prefix = resumed.train(BATCHES[10:]).save(bucket / "model", 3)
    assert names(bucket, "*.sparse") == ["model-1.sparse", "model-3.sparse", "other-1.sparse"]
    assert_array_equal(Job().restore(prefix).rows(), Job().train(BATCHES).rows())


def test_a_lease_is_renewed_until_it_is_released(store, bucket, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.01)
    with store.failing(r"PUT .*\.lock", after=1, times=1):
        lease = leases.Lease(str(bucket / "file"))
        assert store.faults(wait_seconds=500)
    with store.failing(r"PUT .*\.lock", times=1):  # A failure did not end it.
        assert store.faults(wait_seconds=500)
    assert names(bucket) == ["file.lock"]
    lease.release()
    assert not files.path_of(bucket / "file.lock").exists()


@pytest.mark.releases
def test_two_ranks_save_and_restore(mpi, bucket, tmp_path):  # noqa: F811
    finished = jobs.run(2, program.__name__, str(bucket), directory=tmp_path)
    assert finished.returncode == 0, finished.stdout[-6000:]
    assert "Rank 1 has ended." in finished.stdout
    table = open_checkpoint(bucket).table("items")
    assert (table.shards, table.increments, table.size) == (2, 1, np.unique(BATCHES).size)
    assert not list(bucket.glob("*.sparse/*.lock"))
    np.testing.assert_allclose(
        Job().restore(table.prefix).rows(), Job().train(BATCHES).rows(), atol=1e-5
    )

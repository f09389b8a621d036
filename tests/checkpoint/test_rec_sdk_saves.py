"""Rec SDK's arguments for saving, restoring and exporting, in its mode and outside it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from mx_rec import saver
from mx_rec.compat import tf
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.freeze import freeze
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job, Reader
from tests.serving.support import export, serve
from tests.support import forks
from tests.support.models import zipf_batches


def run_in_mode(scenarios, launcher=()):
    command = [*forks.in_rec_sdk_mode(), "-m", "tests.checkpoint.in_rec_sdk_mode"]
    done = subprocess.run(
        [*launcher, *command, *scenarios],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert f"{scenarios[-1]} passed" in done.stdout


@pytest.mark.releases
def test_in_the_mode():
    estimators = ["timers", "warm_start_from_lists", "resume_and_export"] * hasattr(tf, "estimator")
    run_in_mode(["deltas_on_request", "direct_warm_start_from_lists", *estimators])


@pytest.mark.estimator
def test_in_the_mode_on_two_ranks():
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec") or pytest.skip("this needs mpiexec")
    run_in_mode(["deltas_on_request", "resume_and_export"], [launcher, "-n", "2"])


def test_a_chosen_step_is_restored_until_the_job_saves_its_own():
    job, rows = Job(), {}
    for step in (1, 2):
        latest = job.train([[1]]).save("run/model", step)
        rows[step] = job.rows()
    init(restore_model_version=1)
    resumed = Job().restore(latest)
    assert resumed.session.run(resumed.step) == 1
    reader = Reader().restore(latest)
    with reader.graph.as_default():
        bias = tf.get_variable("bias", [])
        bias.load(0, reader.session)
        export(reader.session, {"ids": reader.ids}, {"rows": reader.values + bias})
    freeze("export", "frozen")
    assert_array_equal(serve("frozen", {"ids": [1]})["rows"], rows[1][1:2])
    assert_array_equal(Reader().restore(latest).rows(), rows[1])
    latest = resumed.train([[2], [2]]).save("run/model", 3)
    assert_array_equal(Reader().restore(latest).rows(), resumed.rows())
    init(restore_model_version=9)
    with pytest.raises(tf.errors.OpError, match=r"restore_model_version is 9.*no 'run/model-9'"):
        Job().restore(latest)


def test_outside_the_mode_saves_are_incremental_and_the_rest_is_reported(caplog):
    init(
        is_incremental_checkpoint=True,
        save_checkpoint_due_time=900,
        save_delta_checkpoints_secs=60,
        recent_key_count_threshold=5,
    )
    assert "do not time them" in caplog.text and "leaves no key out" in caplog.text
    job = Job().train(zipf_batches())
    prefixes = [job.save(step=0), job.train([[299]]).save(step=1)]
    prefixes += [saver.save(job.saver, job.session, "model", 2 + n, save_delta=n) for n in (0, 1)]
    assert [open_checkpoint(one).table("items").increments for one in prefixes] == [0, 1, 0, 1]
    restored = Job()
    saver.restore(restored.saver, restored.session, prefixes[1])
    assert_array_equal(restored.rows(), job.rows())
    with pytest.raises(TypeError, match="mx-rec run"):
        with job.graph.as_default():
            tf.train.warm_start(prefixes, ["items"] * len(prefixes))

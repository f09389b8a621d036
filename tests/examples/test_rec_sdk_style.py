import re

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.saver.checkpoint import open_checkpoint
from tests.distributed.jobs import launcher
from tests.examples.processes import MX_REC_RUN, REAL_RATINGS, SMALL, auc_of, run
from tests.support import forks

SCRIPT = "movie_ratings/rec_sdk_style.py"


@pytest.mark.skipif(not REAL_RATINGS.is_dir(), reason=f"MovieTweetings is not in {REAL_RATINGS}")
def test_it_reaches_its_auc_on_real_ratings():
    done = run(SCRIPT, "--data", REAL_RATINGS, runner=MX_REC_RUN)
    assert auc_of(done) >= 0.76
    assert "94 runs, from step 0 to step 940" in done.stdout and "synthetic" not in done.stdout


@pytest.mark.skipif(not REAL_RATINGS.is_dir(), reason=f"MovieTweetings is not in {REAL_RATINGS}")
def test_it_reaches_its_auc_on_the_emulated_card_with_ten_steps_in_one_launch():
    runner = (*MX_REC_RUN, "--emulate", "--report")
    done = run(SCRIPT, "--data", REAL_RATINGS, "--model-dir", "model", runner=runner)
    assert auc_of(done) >= 0.76 and "94 runs, from step 0 to step 940" in done.stdout
    steps = re.findall(
        r"graph (\d+): launches 1, bytes to the card 0, .* iterations 10", done.stderr
    )
    assert len(steps) == 94
    assert re.search(
        rf"graph {steps[0]}, for IterationOp.*\n.*GeOp_0.*\n.*host: nothing", done.stderr
    )
    assert open_checkpoint("model").table("users").size > 10 * 1024  # Ten times its cache.


def test_ten_steps_a_run_resumed_on_two_ranks_train_as_single_steps_on_the_card_do():
    pytest.importorskip("mpi4py")
    if not launcher():
        pytest.skip("needs mpiexec")
    in_mode = forks.in_rec_sdk_mode()
    first = run(SCRIPT, *SMALL, "--model-dir", "parts", runner=in_mode)
    assert "10 runs, from step 0 to step 100" in first.stdout
    twice = (SCRIPT, *SMALL, "--epochs", 2, "--model-dir")
    second = run(*twice, "parts", runner=in_mode, launcher=(*launcher(), "-n", 2))
    assert "10 runs, from step 100 to step 200" in second.stdout
    whole = run(*twice, "whole", "--mixed", runner=(*MX_REC_RUN, "--emulate"))
    assert "200 runs, from step 0 to step 200" in whole.stdout
    assert auc_of(second) == pytest.approx(auc_of(whole), abs=0.0005) and auc_of(whole) > 0.6

    for name in ("score/bias", "score/factor_weights"):
        values = [tf.train.load_variable(folder, name) for folder in ("parts", "whole")]
        np.testing.assert_allclose(*values, atol=1e-4)
    for name, table in open_checkpoint("whole").tables.items():
        resumed = open_checkpoint("parts").table(name)
        assert resumed.size == table.size > 0
        for chunk in table.chunks():
            found, _ = resumed.index().lookup(chunk.keys)
            np.testing.assert_allclose(found.rows, chunk.rows, atol=1e-4)

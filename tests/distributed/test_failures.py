"""A job that goes wrong ends, says why, and leaves its last checkpoint whole."""

import re

import pytest

from mx_rec.compat import tf
from tests.distributed import jobs
from tests.distributed.scenarios.saving import assert_saved
from tests.support.models import make_table, zipf_batches

KILLED = r"(?i)signal 9|exit code: 9|killed"  # The launcher says so.
CAUSES = {
    "never_starts": r"rank 0 waited 2 s for the other ranks to start",
    "stopped_while_the_other_exits": r"heard nothing from rank 1 for 1 s",
    "stuck_while_staged": r"Rank 0 waited 1 s for rank 1 in a training lookup of table 'items'",
    "rounds_alone": r"init's exchange_dtype is 'b?float\d+' on rank \d, and 'b?float\d+' on rank",
    "differs": r"the dim of table 'items' is '\d' on rank \d, and '\d' on rank \d",
    "killed_in_a_step": KILLED,
    "killed_in_a_save": KILLED,
    "stuck": r"Rank 0 waited 1 s for rank 1 in a training lookup of table 'items'",
    "crashes": r"rank 0 sees it: Rank 1 died of KeyError: 'no such feature'",
    "looks_up_alone": r"rank 1 has gone on to another step: it ran a training lookup alone",
    "leaves": r"Rank 0 runs a training lookup of table 'items' alone: rank 1 finished",
}


@pytest.mark.parametrize("fault", CAUSES)
def test_the_job_ends_and_names_the_cause(mpi, tmp_path, fault):
    job = jobs.run(2, "tests.distributed.failing", fault, directory=tmp_path)
    assert job.returncode != 0
    assert re.search(CAUSES[fault], job.stdout), job.stdout[-4000:]
    if list(CAUSES).index(fault) > list(CAUSES).index("differs"):
        prefix = tf.train.latest_checkpoint(str(tmp_path))
        assert prefix.endswith("model-2")
        assert_saved(prefix, make_table(), zipf_batches(4)[:2])

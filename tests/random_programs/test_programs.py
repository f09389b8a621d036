"""Seeded random programs, against NumPy and, bit for bit, against another placement."""

import pytest

from tests.distributed import jobs
from tests.distributed.conftest import mpi  # noqa: F401
from tests.random_programs import run
from tests.support.transports import TRANSPORTS


@pytest.mark.parametrize("seed", range(1, 7))
def test_one_process(seed, tmp_path):
    run.check(seed, tmp_path)


@pytest.mark.parametrize("seed, name", list(zip([1, 2, 5, 4], TRANSPORTS)))
def test_staged_swaps(seed, name, tmp_path, monkeypatch, accelerator):
    if accelerator:
        pytest.skip("this test chooses its backend itself")
    monkeypatch.setenv("MXREC_EMULATE_DELAYS", str(seed))
    with TRANSPORTS[name].machine():
        run.check(seed, tmp_path, TRANSPORTS[name])


@pytest.mark.usefixtures("mpi")
def test_two_ranks(tmp_path):
    job = jobs.run(2, run.__name__, "7", "9", directory=tmp_path)
    assert job.returncode == 0 and job.stdout.count("Seed 9 passed.") == 2, job.stdout[-6000:]


@pytest.mark.usefixtures("mpi")
def test_two_ranks_with_staged_swaps(tmp_path, accelerator):
    if accelerator:
        pytest.skip("this test chooses its backend itself")
    job = jobs.run(2, run.__name__, "5", "5", "process", directory=tmp_path)
    assert job.returncode == 0 and job.stdout.count("Seed 5 passed.") == 2, job.stdout[-6000:]

"""What Rec SDK mode changes in a process, and what stays as it is outside it."""

import importlib.util
from pathlib import Path

import pytest

from tests.distributed.jobs import ROOT, launcher
from tests.runner.support import RUN, finished

HERE = Path(__file__).parent


def test_in_the_mode():
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", Path.cwd() / "cases"]
    done = finished([*RUN, "-m", "pytest", *options, HERE / "in_mode.py"], cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not (launcher() and importlib.util.find_spec("mpi4py")), reason="needs MPI")
def test_on_two_ranks():
    done = finished([*launcher(), "-n", 2, *RUN, HERE / "on_two_ranks.py"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed") == 2

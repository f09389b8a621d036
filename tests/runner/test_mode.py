"""What Rec SDK mode changes in a process, and what stays as it is outside it."""

import importlib.util
import sys
from pathlib import Path

import pytest

from tests.distributed.jobs import ROOT, launcher
from tests.runner.support import RUN, environment, finished

HERE = Path(__file__).parent


def test_in_the_mode():
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", Path.cwd() / "cases"]
    done = finished([*RUN, "-m", "pytest", *options, HERE / "in_mode.py"], cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not (launcher() and importlib.util.find_spec("mpi4py")), reason="needs MPI")
@pytest.mark.parametrize("flags", [[], pytest.param(["--emulate"], marks=pytest.mark.one_release)])
def test_on_two_ranks(flags):
    done = finished([*launcher(), "-n", 2, *RUN, *flags, HERE / "on_two_ranks.py"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed") == 2


@pytest.mark.one_release
@pytest.mark.parametrize(
    "start, variables", [([*RUN, "--emulate"], {}), ([sys.executable], {"MXREC_EMULATE": "1"})]
)
def test_on_the_emulated_card(start, variables):
    done = finished([*start, HERE / "emulated.py"], env=environment(**variables))
    assert done.returncode == 0, done.stdout + done.stderr

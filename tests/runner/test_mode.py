"""What Rec SDK mode changes in a process, and what stays as it is outside it."""

import importlib.util
import sys
from pathlib import Path

import pytest

from tests.distributed.jobs import ROOT, launcher
from tests.runner.support import RUN, environment, finished
from tests.support import forks

HERE = Path(__file__).parent
ACTIVATING = [
    sys.executable,
    "-c",
    "import runpy, sys; from mx_rec import runner; runner.activate(); "
    "runpy.run_path(sys.argv[1], run_name='__main__')",
]


@pytest.mark.smoke
def test_in_the_mode():
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", Path.cwd() / "cases"]
    done = finished([*RUN, "-m", "pytest", *options, HERE / "in_mode.py"], cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not (launcher() and importlib.util.find_spec("mpi4py")), reason="needs MPI")
@pytest.mark.parametrize("emulate", [pytest.param(False, marks=pytest.mark.releases), True])
def test_on_two_ranks(emulate):
    start = [*RUN, "--emulate"] if emulate else forks.in_rec_sdk_mode()
    done = finished([*launcher(), "-n", 2, *start, HERE / "on_two_ranks.py"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed") == 2


@pytest.mark.parametrize(
    "start, variables", [([*RUN, "--emulate"], {}), (ACTIVATING, {"MXREC_EMULATE": "1"})]
)
def test_on_the_emulated_card(start, variables):
    done = finished([*start, HERE / "emulated.py"], env=environment(**variables))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", ["MXREC_REC_SDK_MODE", "MXREC_EMULATE"])
def test_a_switch_that_nothing_acted_on_is_refused(name):
    done = finished(
        [sys.executable, "-c", "import mx_rec.core.embedding"], env=environment(**{name: "1"})
    )
    assert f"ImportError: {name} is set" in done.stderr and "mx-rec run" in done.stderr

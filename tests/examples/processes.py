"""Runs an example as its users do."""

import os
import re
import subprocess
import sys
from pathlib import Path

import mx_rec
from tests.support import forks

ROOT = Path(__file__).resolve().parents[2]
MX_REC_RUN = (sys.executable, "-m", "mx_rec.cli", "run")
REAL_RATINGS = ROOT.parent / "shared" / "data" / "movietweetings"
SMALL = ("--rows", 8000, "--epochs", 1, "--batch-size", 64, "--cache-rows", 128)


def run(script, *flags, cwd=None, launcher=(), runner=(), status=0):
    """`runner` is the command that takes the script. By default it starts with TensorFlow imported."""
    environment = {**os.environ, "PYTHONPATH": str(Path(mx_rec.__file__).parents[1])}
    command = [*launcher, *(runner or forks.python()), ROOT / "examples" / script, *flags]
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def auc_of(done):
    return float(re.fullmatch(r"auc=(\d\.\d{4})", done.stdout.splitlines()[-1]).group(1))


def figures_of(done, table):
    """From a line such as `users: 5 keys, 2 swapped out`."""
    (line,) = re.findall(rf"^{table}: (.*)$", done.stdout, re.MULTILINE)
    return {name: int(value) for value, name in re.findall(r"(\d+) ([a-z ]+)", line)}

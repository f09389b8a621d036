import subprocess

import pytest

from mx_rec.compat import tf
from mx_rec.util.initialize import terminate_config_initializer
from tests.editing.support import train_days


@pytest.fixture(scope="session")
def _days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    with pytest.MonkeyPatch.context() as patch, tf.Graph().as_default():
        patch.chdir(folder)
        train_days()
    terminate_config_initializer()
    return folder


@pytest.fixture
def days(_days, graph):
    """`run` has four checkpoints, which share files."""
    subprocess.run(["cp", "-a", _days / "run", "."], check=True)

import importlib.util

import pytest

from tests.distributed import jobs


@pytest.fixture(scope="session")
def mpi():
    if importlib.util.find_spec("mpi4py") is None or not jobs.launcher():
        pytest.skip("needs mpi4py and mpiexec")

"""One job of two ranks runs every selected scenario, and then goes wrong on purpose."""

import json

import pytest

from tests.distributed import jobs
from tests.distributed.conftest import mpi  # noqa: F401
from tests.keras import ranks_job

pytestmark = pytest.mark.releases


@pytest.fixture(scope="module")
def job(mpi, request, tmp_path_factory):  # noqa: F811
    items = [i for i in request.session.items if getattr(i, "function", None) is test_scenario]
    selected = {"rank_0_saves_for_all", *(item.callspec.params["name"] for item in items)}
    directory = tmp_path_factory.mktemp("keras_ranks")
    names = [name for name in ranks_job.SCENARIOS if name in selected]
    finished = jobs.run(2, ranks_job.__name__, *names, directory=directory)
    (directory / "output.txt").write_text(finished.stdout)
    return finished, directory


@pytest.mark.parametrize("name", ranks_job.SCENARIOS)
def test_scenario(job, name):
    finished, directory = job
    paths = [directory / f"results-{rank}.json" for rank in range(2)]
    results = [json.loads(path.read_text()).get(name) if path.exists() else None for path in paths]
    assert not any(results), "\n".join(filter(None, results))
    assert None not in results, f"The job ended before this scenario:\n{finished.stdout[-6000:]}"


def test_one_process_resumes_what_two_ranks_saved(job):
    expected, model = ranks_job.resumed(str(job[1] / "saved"))
    expected.check(model)


def test_ranks_that_make_different_calls_end_with_the_cause(job):
    finished, _ = job
    assert finished.returncode != 0
    assert "make the same training calls on every rank" in finished.stdout, finished.stdout[-6000:]

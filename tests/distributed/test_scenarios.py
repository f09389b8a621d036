"""Each job starts once, and runs all the selected scenarios for its number of ranks."""

import functools
import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from mx_rec.compat import tf
from mx_rec.saver.freeze import freeze
from tests.distributed import jobs
from tests.distributed.scenarios import saving
from tests.distributed.scenarios.tables import CLOSE, KEYS, trained
from tests.support.models import make_table

SAVES, EXPORTS = "rank_0_alone_saves", "estimator_trains_twice_and_rank_0_exports"


def marks_of(ranks, name):
    """A scenario is repeated elsewhere with the fewest ranks that it takes."""
    sizes, _, _, marks = jobs.scenarios()[name]
    marks = [*marks] * (ranks == min(sizes)) + ["estimator"] * ("estimator" in name)
    return [getattr(pytest.mark, mark) for mark in marks]


CASES = [
    pytest.param(ranks, name, marks=marks_of(ranks, name))
    for ranks in (2, 3, 4)
    for name, (sizes, *_) in jobs.scenarios().items()
    if ranks in sizes
]


@pytest.fixture(scope="module")
def job_of(mpi, request, tmp_path_factory):
    """Gives a finished job and its directory. It has run the selected scenarios, and the one named."""
    selected = {
        (item.callspec.params["ranks"], item.callspec.params["name"])
        for item in request.session.items
        if getattr(item, "function", None) is test_scenario
        and (hasattr(tf, "estimator") or not item.get_closest_marker("estimator"))
    }

    @functools.lru_cache(maxsize=None)
    def run(ranks, *names):
        directory = tmp_path_factory.mktemp(f"ranks{ranks}")
        if "resume_what_two_ranks_saved" in names:
            (directory / "on_two").symlink_to(job_with(2, SAVES)[1] / "on_two")
        job = jobs.run(ranks, jobs.__name__, *names, directory=directory)
        (directory / "output.txt").write_text(job.stdout)
        return job, directory

    def job_with(ranks, needed):
        return run(ranks, *[n for n in jobs.scenarios() if (ranks, n) in selected or n == needed])

    return job_with


@pytest.mark.parametrize("ranks, name", CASES)
def test_scenario(job_of, ranks, name):
    job, directory = job_of(ranks, name)
    paths = [directory / f"results-{rank}.json" for rank in range(ranks)]
    results = [json.loads(path.read_text()).get(name) if path.exists() else None for path in paths]
    assert not any(results), "\n".join(filter(None, results))
    assert None not in results, f"The job ended before this scenario:\n{job.stdout[-6000:]}"


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=marks_of(2, "smoke")), 3, 4])
def test_the_job_exits_cleanly(job_of, ranks):
    job, _ = job_of(ranks, "smoke")
    assert job.returncode == 0, job.stdout[-6000:]


def test_one_process_resumes_what_two_ranks_saved(job_of):
    saving.resume_what_two_ranks_saved(str(job_of(2, SAVES)[1] / "on_two" / "model"))


@pytest.mark.estimator
def test_one_process_evaluates_exports_and_freezes_with_every_key(job_of):
    directory = job_of(2, EXPORTS)[1]
    expected = trained(make_table(), saving.BATCHES[:7])
    estimator = tf.estimator.Estimator(saving.model_fn, str(directory / "estimator"))
    loss = estimator.evaluate(saving.input_of([KEYS[None]]))["loss"]
    assert loss == pytest.approx(((expected - 1) ** 2).sum() / 2, rel=1e-4)
    estimator.export_saved_model("exported", saving.serving_input)
    for folder in (Path("exported"), directory / "exported_in_job"):
        (export,) = folder.iterdir()
        freeze(export, "frozen", overwrite=True)
        with tf.Session(graph=tf.Graph()) as session:
            model = tf.saved_model.load(session, ["serve"], "frozen")
            signature = model.signature_def["serving_default"]
            rows = session.run(signature.outputs["rows"].name, {signature.inputs["ids"].name: KEYS})
            types = {op.type for op in session.graph.get_operations()}
        assert not [name for name in types if name.startswith("MxRec") or "PyFunc" in name]
        assert_allclose(rows, expected, **CLOSE)

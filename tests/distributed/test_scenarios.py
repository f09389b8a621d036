"""Each job starts once, and runs all the scenarios for its number of ranks."""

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

CASES = [
    pytest.param(ranks, name, marks=[pytest.mark.estimator] if "estimator" in name else [])
    for ranks in (2, 3, 4)
    for name, (sizes, _, _) in jobs.scenarios().items()
    if ranks in sizes and name != "smoke" and "two_cards" not in name
]


def check(job, directory, ranks, name):
    paths = [directory / f"results-{rank}.json" for rank in range(ranks)]
    results = [json.loads(path.read_text()).get(name) if path.exists() else None for path in paths]
    assert not any(results), "\n".join(filter(None, results))
    assert None not in results, f"The job ended before this scenario:\n{job.stdout[-6000:]}"


def test_two_ranks_train_save_and_use_two_cards(mpi, tmp_path):
    """The few scenarios that run on every release."""
    on_cards = "rows_and_gradients_go_through_hccl_on_two_cards"
    names = ["smoke", "rank_0_alone_saves", f"{on_cards}-True", f"{on_cards}-False"]
    names.append("dense_variables_are_broadcast_and_averaged_on_two_cards")
    job = jobs.run(2, jobs.__name__, *names, directory=tmp_path)
    for name in names:
        check(job, tmp_path, 2, name)
    assert job.returncode == 0, job.stdout


@pytest.fixture(scope="module")
def job_of(mpi, tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def run(ranks):
        directory = tmp_path_factory.mktemp(f"ranks{ranks}")
        if ranks == 3:
            (directory / "on_two").symlink_to(run(2)[1] / "on_two")
        names = [
            case.values[1]
            for case in CASES
            if case.values[0] == ranks and (not case.marks or hasattr(tf, "estimator"))
        ]
        job = jobs.run(ranks, jobs.__name__, *names, directory=directory)
        (directory / "output.txt").write_text(job.stdout)
        return job, directory

    return run


@pytest.mark.one_release
@pytest.mark.parametrize("ranks, name", CASES)
def test_scenario(job_of, ranks, name):
    check(*job_of(ranks), ranks, name)


@pytest.mark.one_release
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_job_exits_cleanly(job_of, ranks):
    job, _ = job_of(ranks)
    assert job.returncode == 0, job.stdout[-6000:]


@pytest.mark.one_release
def test_one_process_resumes_what_two_ranks_saved(job_of):
    saving.resume_what_two_ranks_saved(str(job_of(2)[1] / "on_two" / "model"))


@pytest.mark.one_release
@pytest.mark.estimator
def test_one_process_evaluates_exports_and_freezes_with_every_key(job_of):
    directory = job_of(2)[1]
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

import collections
import gzip
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from examples.dlrm import criteo
from examples.movie_ratings import ratings
from mx_rec.compat import tf
from tests.distributed.jobs import launcher
from tests.examples.processes import REAL_RATINGS, SMALL, auc_of, figures_of, run


def exact_auc(labels, scores):
    differences = scores[labels == 1, None] - scores[labels == 0]
    return np.mean(np.sign(differences)) / 2 + 0.5


@pytest.mark.releases
def test_the_quickstart_learns_with_more_keys_than_its_cache_holds():
    done = run("quickstart.py", runner=[sys.executable])
    first, last, keys = re.fullmatch(r"loss (.+) -> (.+), (\d+) keys\n", done.stdout).groups()
    assert float(last) < float(first) / 2
    assert int(keys) == len(set(np.random.RandomState(0).zipf(1.2, 100_000) % 50_000))
    assert "1 of 1 lookups are prepared in the input pipeline" in done.stderr


@pytest.mark.estimator
@pytest.mark.skipif(not REAL_RATINGS.is_dir(), reason=f"MovieTweetings is not in {REAL_RATINGS}")
def test_the_movie_model_reaches_its_auc_on_real_ratings():
    done = run("movie_ratings/train.py", "--data", REAL_RATINGS)
    assert auc_of(done) >= 0.76
    assert "80000 ratings to train on" in done.stdout and "synthetic" not in done.stdout
    assert "3 of 3 lookups are prepared in the input pipeline" in done.stderr
    assert all(figures_of(done, table)["swapped out"] > 10_000 for table in ("users", "movies"))


@pytest.mark.estimator
@pytest.mark.skipif(not REAL_RATINGS.is_dir(), reason=f"MovieTweetings is not in {REAL_RATINGS}")
def test_the_movie_model_reaches_its_auc_on_the_emulated_card(monkeypatch):
    monkeypatch.setenv("MXREC_EMULATE", "1")
    monkeypatch.setenv("MXREC_EMULATE_REPORT", "1")
    done = run("movie_ratings/train.py", "--data", REAL_RATINGS)
    assert auc_of(done) >= 0.76
    assert "ScatterUpdate" in done.stderr and "nothing runs on the card" not in done.stderr
    assert "3 of 3 lookups are prepared in the input pipeline" in done.stderr
    assert all(figures_of(done, table)["swapped out"] > 10_000 for table in ("users", "movies"))


@pytest.mark.estimator
def test_the_movie_model_admits_evicts_and_exports():
    more = ("--admit-after", 2, "--evict-after-days", 30)
    more += ("--value-dtype", "bfloat16", "--optimizer", "rowwise_adagrad")
    done = run("movie_ratings/train.py", *SMALL, *more, "--model-dir", "kept", "--export", "out")
    assert "synthetic" in done.stdout
    train, test = ratings.load(None, 8000, 8)
    admitted = sum(count >= 2 for count in collections.Counter(train["user"]).values())
    users = figures_of(done, "users")
    assert users["turned away"] > 0 and users["evicted"] > 0 and 0 < users["keys"] < admitted
    assert tf.train.latest_checkpoint("kept").endswith("-100")

    (export,) = Path("out").iterdir()
    with tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], str(export)).signature_def[
            "serving_default"
        ]
        feeds = {tensor.name: test[name] for name, tensor in signature.inputs.items()}
        scores = session.run(signature.outputs["probability"].name, feeds)
    assert auc_of(done) == pytest.approx(exact_auc(test["liked"], scores), abs=0.002)
    assert auc_of(done) > 0.6


@pytest.mark.estimator
def test_two_ranks_train_the_movie_model_as_one_does():
    pytest.importorskip("mpi4py")
    mpiexec = launcher()
    if not mpiexec:
        pytest.skip("needs mpiexec")
    alone = run("movie_ratings/train.py", *SMALL)
    both = run(
        "movie_ratings/train.py", *SMALL, "--model-dir", "both", launcher=(*mpiexec, "-n", 2)
    )
    (auc,) = re.findall(r"auc=(.*)", both.stdout)
    assert float(auc) == pytest.approx(auc_of(alone), abs=0.0005)
    shares = [figures_of(both, f"users on rank {rank}")["keys"] for rank in (0, 1)]
    assert min(shares) > 0 and sum(shares) == figures_of(alone, "users")["keys"]


def test_the_sequence_model_learns_from_histories():
    done = run("movie_ratings/sequence.py", *SMALL[:-1], 512)
    train, test = ratings.load(None, 8000, 8)
    assert figures_of(done, "movies")["keys"] == len(set(train["movie"]))
    assert figures_of(done, "movies")["swapped out"] > 0
    # With no history, a model could do little better than each movie's share of likes.
    seen = collections.Counter(train["movie"])
    liked = collections.Counter(train["movie"][train["liked"] == 1])
    shares = np.array([(liked[movie] + 1) / (seen[movie] + 2) for movie in test["movie"]])
    assert auc_of(done) > exact_auc(test["liked"], shares) + 0.03


def test_dlrm_learns_from_several_files():
    rows = list(criteo.synthetic(8000))
    lines = [[f"{n:g}" for n in (row.label, *row.numbers)] + row.categories for row in rows]
    Path("a.gz").write_bytes(gzip.compress("\n".join(map("\t".join, lines[:3000])).encode()))
    Path("b.csv").write_text("\n".join(map(",".join, [criteo.COLUMNS, *lines[3000:]])))
    done = run("dlrm/train.py", "--data", "a.gz", "b.csv", "--batch-size", 64, "--cache-rows", 2000)
    assert auc_of(done) > 0.75 and "synthetic" not in done.stdout
    keys = {pair for row in rows[:7200] for pair in enumerate(row.categories) if pair[1]}
    assert re.search(rf"^{len(keys)} keys, [1-9]\d* rows swapped out$", done.stdout, re.MULTILINE)


def test_a_bad_line_ends_an_example_with_a_message():
    Path("day").write_text("\n1\t2\n")
    done = run("dlrm/train.py", "--data", "day", status=1)
    assert done.stderr.splitlines()[-1].startswith("error: day:2: expected 40 cells")
    assert "Traceback" not in done.stderr

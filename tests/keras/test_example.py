import pytest

from tests.examples.processes import REAL_RATINGS, auc_of, figures_of, run


@pytest.mark.releases
@pytest.mark.skipif(not REAL_RATINGS.is_dir(), reason=f"MovieTweetings is not in {REAL_RATINGS}")
def test_the_saved_movie_model_reaches_its_auc():
    done = run("movie_ratings/with_keras.py", "--data", REAL_RATINGS, "--save", "movies.keras")
    assert auc_of(done) >= 0.76
    users = figures_of(done, "users")
    assert users["keys"] == 14178 and users["swapped out"] > 0

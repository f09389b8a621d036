import re

import pytest

from tests.examples.processes import REAL_RATINGS, ROOT, auc_of, figures_of, run


@pytest.mark.releases
def test_the_readme_s_program_learns():
    program, names = (
        re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1],
        {},
    )
    exec(program, names)
    items, clicks = names["items"], names["clicks"]
    assert names["model"].evaluate(items, clicks, batch_size=10_000, verbose=0) < 0.2
    assert names["table"].table.size() == len(set(items))


@pytest.mark.releases
@pytest.mark.skipif(not REAL_RATINGS.is_dir(), reason=f"MovieTweetings is not in {REAL_RATINGS}")
def test_the_saved_movie_model_reaches_its_auc():
    done = run("movie_ratings/with_keras.py", "--data", REAL_RATINGS, "--save", "movies.keras")
    assert auc_of(done) >= 0.76
    users = figures_of(done, "users")
    assert users["keys"] == 14178 and users["swapped out"] > 0

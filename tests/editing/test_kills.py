"""An edit that is killed at any step leaves all of its checkpoints old, or all of them new."""

import os
import subprocess
from pathlib import Path

import pytest

from mx_rec.compat import tf
from tests.checkpoint.helpers import Job, contents
from tests.editing.support import HISTORY, PEOPLE, STAYS, files_with, listed, without
from tests.serving.support import run_json
from tests.support import forks


def state_of(directory):
    return [contents(f"{directory}/model-{day}") for day in range(4)]


@pytest.mark.parametrize("is_for_all", [True, False])
def test_a_kill_at_each_step(days, capsys, is_for_all):
    words = ["--remove", f"items={listed(*PEOPLE)}", *["--all"] * is_for_all]
    old = state_of("run")
    new = [without(PEOPLE, *one) if is_for_all or one is old[-1] else one for one in old]
    script = str(Path(__file__).with_name("killed.py"))
    kills = int(subprocess.run([*forks.python(), script, *words], stdout=-1, check=True).stdout)

    job, outcomes = Job(history=HISTORY), []
    for directory in (f"killed{step}" for step in range(kills)):
        state = state_of(directory)
        assert state in (old, new), directory
        outcomes.append(state == new)
        job.restore(tf.train.latest_checkpoint(directory))
        assert job.rows([STAYS]).any() == (state == old)

        run_json(capsys, "checkpoint", "edit", directory, *words)
        assert state_of(directory) == new
        assert not any(path.is_symlink() for path in Path(directory).iterdir())
        assert not os.path.exists(f"{directory}/mx-rec-edit")
        assert not [p for p in files_with(STAYS, directory) if is_for_all or "model-3" in p]
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}

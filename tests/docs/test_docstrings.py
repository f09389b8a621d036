"""The examples in docstrings run, and print what they show."""

import doctest
import importlib
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "api.md"
ASSUMED = ("tf", "np", "create_table", "sparse_lookup", "GraphModifierHook", "small_model")

pytestmark = pytest.mark.one_release


def examples():
    files = sorted([*ROOT.glob("mx_rec/**/*.py"), *ROOT.glob("rec_sdk_common/**/*.py")])
    for file in files:
        if ">>> " in file.read_text("utf-8"):
            parts = file.relative_to(ROOT).with_suffix("").parts
            module = importlib.import_module(".".join(parts).replace(".__init__", ""))
            yield from (test for test in doctest.DocTestFinder().find(module) if test.examples)


@pytest.fixture(scope="module")
def opening(tmp_path_factory):
    """Runs the page's first example. Gives the names and the folder that the others assume."""
    names, folder = {}, tmp_path_factory.mktemp("opening")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], names)
    return {name: names[name] for name in ASSUMED}, folder


@pytest.mark.parametrize("example", list(examples()), ids=lambda example: example.name)
def test_example(example, opening, tmp_path):
    names, folder = opening
    for made in folder.iterdir():
        shutil.copytree(made, tmp_path / made.name)
    example.globs = {**names, **example.globs}
    report = []
    runner = doctest.DocTestRunner(None, False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    if runner.run(example, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)

"""Public calls document themselves: the examples run, and docs/api.md is built from the docstrings."""

import doctest
import importlib
import re
import shutil
from pathlib import Path

import pytest

from tools import api_page

ROOT = Path(__file__).parents[2]
PAGE = api_page.PAGE.read_text("utf-8")
CALLS = api_page.calls_on(PAGE)
ASSUMED = ("tf", "np", "create_table", "sparse_lookup", "GraphModifierHook", "small_model")


def examples():
    found = []
    for file in sorted([*ROOT.glob("mx_rec/**/*.py"), *ROOT.glob("rec_sdk_common/**/*.py")]):
        if ">>> " in file.read_text("utf-8"):
            parts = file.relative_to(ROOT).with_suffix("").parts
            module = importlib.import_module(".".join(parts).replace(".__init__", ""))
            found += [test for test in doctest.DocTestFinder().find(module) if test.examples]
    return found


def names_for(example):
    """What a reader can import beside a public call. An internal one's example has its module."""
    for call in CALLS:
        if any(each.value.__doc__ == example.docstring for each in (call, *call.members)):
            names = {call.name: call.value}
            exec(f"from {call.module} import *", names)
            return names
    return example.globs


@pytest.fixture(scope="module")
def first_program(tmp_path_factory):
    """Runs the page's first program. Gives the names and the folder that the examples assume."""
    names, folder = {}, tmp_path_factory.mktemp("first_program")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return {name: names[name] for name in ASSUMED}, folder


@pytest.mark.parametrize("example", examples(), ids=lambda example: example.name)
def test_an_example_prints_what_it_shows(example, first_program, tmp_path):
    names, folder = first_program
    for made in folder.iterdir():
        shutil.copytree(made, tmp_path / made.name)
    example.globs = {**names, **names_for(example)}
    report = []
    runner = doctest.DocTestRunner(None, False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    if runner.run(example, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)

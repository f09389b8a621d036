"""Public calls document themselves: the examples run, and docs/api.md is built from the docstrings."""

import doctest
import enum
import functools
import importlib
import inspect
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mx_rec.compat import tf
from tests.released import surface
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
    run = functools.partial(runner.run, example, out=report.append)
    with ThreadPoolExecutor(1) as eager:  # Another thread has no default graph.
        result = eager.submit(run).result() if example.name.startswith("mx_rec.keras") else run()
    if result.failed:
        pytest.fail("".join(report), pytrace=False)


def test_the_page_has_the_present_docstrings():
    is_current = api_page.rebuilt(PAGE) == PAGE
    assert is_current, "Rebuild docs/api.md with `python -m tools.api_page`."


def omissions(call, is_member=False):
    """What a docstring lacks. A member's example may be in its class's."""
    lacks = [] if call.summary.strip() else ["a summary"]
    named = [name for names, _ in call.entries("Args") for name in names]
    if sorted(named) != sorted(call.parameters()):
        lacks.append(f"Args that are {list(call.parameters())}, and not {named}")
    for section in ("Args", "Attributes", "Raises"):
        lacks += [f"a text for {names}" for names, text in call.entries(section) if not text]
    if call.is_callable and not is_member and ">>> " not in call.sections.get("Example", ""):
        lacks.append("an Example")
    if inspect.isroutine(call.value) and call.value.__annotations__["return"] not in (None, "None"):
        tells = {"Returns", "Yields"} & set(call.sections) or call.summary.startswith("Gives ")
        if not tells and call.parameters():
            lacks.append("Returns, or a summary that starts with 'Gives'")
    found = [f"{call.path} needs {each}" for each in lacks]
    return found + [each for member in call.members for each in omissions(member, True)]


def test_each_public_call_documents_itself():
    found = [each for call in CALLS for each in omissions(call)]
    assert not found, "\n".join(found)


def undocumented(given, *, forgotten=None) -> int:
    """
    Args:
        given, renamed: A text.
    """


def test_omissions_are_noticed():
    lacks = [each.split()[2:4] for each in omissions(api_page.Call(f"{__name__}:undocumented"))]
    assert lacks == [["a", "summary"], ["Args", "that"], ["an", "Example"], ["Returns,", "or"]]


def public_paths():
    """What was released, and what the modules of those calls and of the page's offer in `__all__`."""
    paths = set(json.loads((ROOT / "tests/released/b7fc3a1/calls.json").read_text()))
    modules = {path.split(":")[0] for path in paths} | {call.module for call in CALLS}
    for module in modules | {module.rpartition(".")[0] or module for module in modules}:
        offered = getattr(importlib.import_module(module), "__all__", ())
        paths.update(f"{module}:{name}" for name in offered)
    return sorted(paths)


def is_on_page(path):
    name, value = re.split(r"[:.]", path)[-1], surface.find(path)
    is_named = re.search(rf"`[\w.]*\b{name}\b", PAGE)
    if "." not in path.split(":")[1]:
        is_call = inspect.isfunction(value) or inspect.isclass(value)
        is_enum = isinstance(value, enum.EnumMeta)
        return is_named and (not is_call or is_enum or any(c.value is value for c in CALLS))
    if hasattr(tf.train.SessionRunHook, name) or hasattr(tf.train.Optimizer, name):
        return True
    owner = surface.find(path.rpartition(".")[0])
    return any(
        name in [member.name for member in call.members]
        or any(name in names for names, _ in call.entries("Attributes") + call.entries("Args"))
        for call in CALLS
        if call.value is owner
    )


def test_each_public_name_is_on_the_page():
    missing = [path for path in public_paths() if not is_on_page(path)]
    assert not missing, f"docs/api.md lacks {missing}"


@pytest.mark.parametrize(
    "path",
    ["mx_rec.config.arguments:integer", "mx_rec.optimizers.base:CustomizedOptimizer._get_name"],
)
def test_a_missing_name_is_noticed(path):
    assert not is_on_page(path)

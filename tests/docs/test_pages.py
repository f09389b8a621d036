"""The manual's examples print what the pages show, and its links lead somewhere.

A page's fenced blocks run from top to bottom, in an empty directory:

    python    Is typed into the page's Python session. If its first line is a comment such as
              `# train.py`, it is saved under that name instead.
    text      Is all that the Python block before it prints. With none, that block prints nothing.
    console   Has commands after `$ `, each followed by all that it prints. A command must succeed,
              unless it ends with a comment such as `# Exits with 1.`

In what is printed, `...` stands for any text. Blocks of other languages are not run, and neither is
one that follows a comment `<!-- Not run: the reason. -->`.
"""

import contextlib
import doctest
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

import mx_rec
from mx_rec.compat import tf
from tests.support import forks

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
NOT_RUN_HERE = {
    "README.md": "its program is examples/quickstart.py, which tests/install compares and runs",
    "docs/api.md": "it is built from the docstrings, whose examples have their own test",
    "docs/development.md": "its commands build the project and run these tests",
    "docs/performance.md": "its commands are benchmarks, which take minutes and an idle machine",
}
FENCE = re.compile(r"^(<!-- Not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
# A reader's Python session. It answers each piece of source with what that prints.
SESSION = """
import contextlib, io, json, sys
names = {"__name__": "__main__"}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(*json.loads(line), "exec"), names)
    print(json.dumps(output.getvalue()), flush=True)
"""


class Block(NamedTuple):
    language: str
    body: str
    line: int


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(text):
    return [
        Block(match[2], match[3], text.count("\n", 0, match.start(3)) + 1)
        for match in FENCE.finditer(text)
        if not match[1] and match[2] in ("python", "text", "console")
    ]


def check(shown, printed, where):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), (
        f"{where} shows:\n{shown}\nbut it prints:\n{printed}"
    )


@contextlib.contextmanager
def python_session(page):
    def type_in(block):
        source = "\n" * (block.line - 1) + block.body  # So a traceback has the page's line numbers.
        print(json.dumps([source, str(ROOT / page)]), file=python.stdin, flush=True)
        answer = python.stdout.readline()
        assert answer, f"{page}:{block.line} failed; its traceback is on stderr"
        return json.loads(answer)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*forks.python(), "-c", SESSION], **pipes) as python:
        try:
            yield type_in
        finally:
            python.kill()


def run_commands(block, where):
    assert block.body.startswith("$ "), f"{where} starts with no command"
    for entry in re.split(r"^\$ ", block.body, flags=re.MULTILINE)[1:]:
        line, shown = entry.split("\n", 1)
        status = re.search(r"# Exits with (\d+)\.$", line)
        with tempfile.TemporaryFile("w+") as output:
            done = subprocess.run(line, shell=True, stdout=output)
            output.seek(0)
            printed = output.read()
        assert done.returncode == (int(status[1]) if status else 0), (
            f"{where}, `{line}` exited with {done.returncode}"
        )
        check(shown, printed, f"{where}, `{line}`")


def follow(text, page):
    """Runs the blocks of a page, and checks what they print."""
    blocks = blocks_of(text)
    with python_session(page) as type_in:
        for before, block, after in zip([None, *blocks], blocks, [*blocks[1:], None]):
            where = f"{page}:{block.line}"
            shown = after.body if after and after.language == "text" else ""
            file = re.match(r"# (\w+\.py)\n", block.body)
            if block.language == "text":
                assert before and before.language == "python", f"{where} is the output of nothing"
            elif block.language == "console":
                run_commands(block, where)
            elif file:
                Path(file[1]).write_text(block.body, encoding="utf-8")
                check(shown, "", where)
            else:
                check(shown, type_in(block), where)


@pytest.fixture
def checkout(monkeypatch, tmp_path_factory):
    """As in a checkout whose environment is activated. Its Pythons are forks, which start quickly."""
    if not tf.__version__.startswith("2.15."):
        pytest.skip("the pages show what TensorFlow 2.15 prints")
    Path("examples").symlink_to(ROOT / "examples")
    commands = tmp_path_factory.mktemp("bin")
    for name, arguments in (("python", []), ("mx-rec", ["-m", "mx_rec.cli"])):
        words = " ".join(map(shlex.quote, [*forks.python(), *arguments]))
        (commands / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (commands / name).chmod(0o755)
    for folder in (Path(sys.executable).parent, commands):
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(mx_rec.__file__).parents[1]), prepend=os.pathsep)


@pytest.mark.cpu_backend
@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("page", [page for page in PAGES if page not in NOT_RUN_HERE])
def test_a_pages_examples_print_what_it_shows(page):
    text = read(page)
    shown = [block.line for block in blocks_of(text) if block.language != "python"]
    assert shown, f"{page} has no example with an output"
    assert "\n|" not in "\n".join(text.split("\n")[: shown[0]]), "an example goes before the tables"
    follow(text, page)


@pytest.mark.cpu_backend
@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    "text, message",
    [
        ("```python\nprint(2)\n```\n```text\n3\n```", r"but it prints:\s+2"),
        ("```python\nprint(2)\n```", r"but it prints:\s+2"),
        ("```python\n1 / 0\n```", "page:2 failed"),
        ("```console\n$ echo 2\n3\n```", r"but it prints:\s+2"),
        ("```console\n$ mx-rec checkpoint info nowhere\n```", "exited with 2"),
    ],
)
def test_a_wrong_example_is_noticed(text, message):
    with pytest.raises(AssertionError, match=message):
        follow(text, "page")


def prose_of(page):
    return FENCE.sub("", read(page))


def anchors_of(page):
    """As GitHub makes them of the headings. A repeated one gets a number."""
    anchors = set(re.findall(r'<a (?:id|name)="(.+?)"', prose_of(page)))
    names = []
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{name}-{names.count(name)}" if name in names else name)
        names.append(name)
    return anchors


def links_of(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in re.findall(r"\]\((?!\w+://)(\S+?)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    broken = [
        f"{os.path.relpath(path, ROOT)}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {path for path, _ in links_of("README.md")}

"""A program written against a release still finds its names, and may pass its old arguments."""

import json
from pathlib import Path

import pytest

from mx_rec.cli import main as cli
from mx_rec.native import library  # noqa: F401
from tests.released import surface

pytestmark = pytest.mark.smoke

RELEASE = Path(__file__).with_name("b7fc3a1")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def released(kind):
    return json.loads((RELEASE / f"{kind}.json").read_text())


def breaks(old, new):
    """The parameters for which a call that fitted `old` does not fit `new`, or means another thing."""
    now, names = {each[0]: each for each in new}, [each[0] for each in old]
    broken = [
        name
        for place, (name, kind, *default) in enumerate(old)
        if name not in now
        or (kind in POSITIONAL and new[place : place + 1] != [[name, kind, *now[name][2:]]])
        or (default and default != now[name][2:])
    ]
    required = [each[0] for each in new if len(each) == 2 and not each[1].startswith("VAR_")]
    return broken + [name for name in required if name not in names]


def test_calls_take_their_old_arguments():
    broken = {}
    for path, old in released("calls").items():
        found = surface.find(path)
        if old is not None and breaks(old, surface.parameters(found)):
            broken[path] = breaks(old, surface.parameters(found))
    # Left out, it now follows an Estimator's mode. Elsewhere it still means True.
    assert broken == {"mx_rec.core.feature_column:embedding_column": ["is_train"]}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, d=3, *, c=2, **more: 0, []),
        (lambda b, a=1, *, c=2: 0, ["a", "b"]),
        (lambda a, b=5, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b=1: 0, ["c"]),
        (lambda a, b=1, *, c=2, d: 0, ["d"]),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks(surface.parameters(lambda a, b=1, *, c=2: 0), surface.parameters(new)) == broken


def test_commands_take_their_old_flags():
    now = surface.flags(cli._parser())
    for command, old in released("commands").items():
        assert now[command]["positional"] == old["positional"], command
        for flag, choices in old["flags"].items():
            assert set(choices) <= set(now[command]["flags"][flag]), (command, flag)


def test_ops_keep_their_signatures():
    ops = released("ops")
    assert {name: surface.op_signature(name) for name in ops} == ops
